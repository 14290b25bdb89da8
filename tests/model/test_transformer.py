import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.hardware import fits_varlen, inference_dtype, pick_device, training_dtype
from pocketmind.model import InputError, LMConfig, Transformer
from pocketmind.model.attention import Packed
from pocketmind.model.config import PRESETS
from pocketmind.model.kernels.fast_attention import varlen_attention, varlen_works
from pocketmind.model.kernels.fast_packed import FastPacked
from pocketmind.model.kernels.few_rows import few_rows
from pocketmind.model.kernels.grouped_attention import similar_lengths
from pocketmind.model.moe import MixtureOfExperts
from pocketmind.model.transformer import FeedForward
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.objectives import next_token_loss, with_balance_loss

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("preset", "count"),
    [
        ("small", 25_829_888),
        ("base", 104_030_976),
        ("moe", 145_029_760),
        ("minimind3", 63_912_192),
        ("minimind3-moe", 198_416_640),
    ],
)
def test_parameter_counts(preset, count):
    config = LMConfig(**PRESETS[preset])
    with torch.device("meta"):
        assert sum(p.numel() for p in Transformer(config).parameters()) == config.count_parameters() == count


@pytest.mark.parametrize(
    "shape", [{"d_model": 100}, {"kv_heads": 3}, {"d_model": 24}, {"dropout": 1}, {"n_layers": 0}]
)
def test_an_impossible_shape_names_the_setting(shape):
    with pytest.raises(InputError, match=next(iter(shape))):
        LMConfig(**shape)


def test_replace_works_out_again_the_sizes_that_were_worked_out():
    assert replace(LMConfig(), d_model=768) == LMConfig(d_model=768)
    assert replace(replace(LMConfig(), n_heads=4), d_model=256) == LMConfig(d_model=256, n_heads=4)
    chosen = replace(LMConfig(ffn_dim=1408, head_dim=32), d_model=768)
    assert (chosen.ffn_dim, chosen.head_dim) == (1408, 32)
    assert replace(LMConfig(), d_model=768, ffn_dim=1000).ffn_dim == 1000


@pytest.mark.parametrize("layout", [Packed, FastPacked])
def test_previous_never_reaches_into_another_sequence(layout):
    x = torch.arange(1.0, 7.0)[:, None]
    assert layout([3, 2, 1], CPU).previous(x).flatten().tolist() == [0, 1, 2, 0, 4, 0]


@pytest.mark.parametrize("layout", [Packed, FastPacked])
@pytest.mark.parametrize("lengths", [[9, 8, 7, 1], [90, 70, 130]], ids=str)
def test_packed_sequences_do_not_see_each_other(layout, lengths):
    model = Transformer(LMConfig(50, 32, 2, 4))
    sequences = [torch.randint(50, (n,)) for n in lengths]
    hidden = model.hidden_states(torch.cat(sequences), layout(lengths, CPU))
    alone = torch.cat([model(sequence[None])[0] for sequence in sequences])
    torch.testing.assert_close(model.logits(hidden), alone)


def by_the_formula(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / 4 + torch.full((len(q), len(q)), -torch.inf).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@pytest.mark.parametrize("kernel", ["formula", "blocks", "groups"])
@pytest.mark.parametrize(
    "lengths", [[1], [2], [9, 8, 7, 1], [77, 301, 1, 256], [512, 64], [30, 513]], ids=str
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_attention_and_its_gradient_equal_the_formula(kernel, lengths, dtype, tolerance):
    torch.manual_seed(0)
    exact = [torch.randn(sum(lengths), n, 16, dtype=torch.float64, requires_grad=True) for n in (6, 2, 2)]
    expected = torch.cat(list(map(by_the_formula, *(x.split(lengths) for x in exact))))
    layout, dropout = (
        (Packed if kernel == "formula" else FastPacked)(lengths, CPU),
        1e-12 * (kernel == "groups"),
    )
    found = layout.attend(*(x.to(dtype) for x in exact), LMConfig(), dropout).double()
    assert getattr(layout, "kernel", "formula") == kernel
    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, exact, upstream) for output in (found, expected)]
    for ours, theirs in [(found, expected), *zip(*gradients, strict=True)]:
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-6


@pytest.mark.parametrize("rows", [1, 2, 12, 40])
@pytest.mark.parametrize("width", [512, 515])
@pytest.mark.parametrize("on_intel", [False, True])
def test_the_matmul_for_few_rows_gives_the_same(rows, width, on_intel, monkeypatch):
    monkeypatch.setattr("pocketmind.model.kernels.few_rows._ON_INTEL", on_intel)
    weight, x, threads = 0.02 * torch.randn(width, 256), torch.randn(rows, 256), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.inference_mode():
            torch.testing.assert_close(few_rows(x, weight), x @ weight.T)
    finally:
        torch.set_num_threads(threads)


def moe_layer(active):
    torch.manual_seed(0)
    layer = MixtureOfExperts(
        LMConfig(d_model=16, n_heads=2, use_moe=True, active_experts=active), FeedForward
    )
    for parameter in layer.parameters():
        parameter.data.normal_(0, 0.3)
    return layer


@pytest.mark.parametrize("active", [1, 2])
def test_moe_equals_a_loop_over_tokens_and_its_router_learns(active):
    layer, x = moe_layer(active), torch.randn(30, 16)
    output = layer(x)
    for token, found in zip(x, output, strict=True):
        weights, chosen = layer.gate(token).softmax(-1).topk(active)
        routed = sum(
            w / weights.sum() * layer.experts[e](token) for w, e in zip(weights, chosen, strict=True)
        )
        torch.testing.assert_close(found, routed + layer.shared_experts[0](token), atol=1e-4, rtol=1e-4)
    output.square().sum().backward()
    assert layer.gate.weight.grad.norm() > 1


def test_filler_stays_out_of_the_balance_loss():
    model, seen = Transformer(LMConfig(50, 16, 1, 2, use_moe=True)), []
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    model.model.layers[0].mlp.gate.register_forward_hook(lambda _, given, scores: seen.append(scores))
    (batch,) = collate_fn([Sample(0, [(np.arange(254) % 50, np.ones(254, bool))])], 512)
    _, metrics = with_balance_loss(next_token_loss, lambda samples: 1)(model, batch, TrainConfig())
    probabilities = seen[0][:253].softmax(-1)
    share = np.bincount(probabilities.topk(2).indices.flatten(), minlength=4) / 506
    assert batch.filler == 3
    assert metrics["balance_loss"].item() == pytest.approx(4 * share @ probabilities.mean(0).detach().numpy())
    copy.deepcopy(model)


@pytest.mark.parametrize(
    ("asked", "device", "native", "expected", "warns"),
    [
        ("auto", "cuda", True, torch.bfloat16, False),
        ("auto", "cuda", False, torch.float16, False),
        ("bfloat16", "cuda", False, torch.float16, True),
        ("auto", "cpu", True, torch.bfloat16, False),
        ("auto", "cpu", False, torch.float32, False),
        ("bfloat16", "cpu", False, torch.float32, True),
        ("float16", "cpu", True, torch.float32, True),
        ("auto", "mps", False, torch.float32, False),
        ("float32", "cuda", True, torch.float32, False),
    ],
)
def test_training_dtype(asked, device, native, expected, warns):
    dtype, warning = training_dtype(asked, device, native)
    assert (dtype, bool(warning)) == (expected, warns)


def test_inference_dtype():
    assert inference_dtype("auto", "cpu", True) == torch.float32
    assert inference_dtype("auto", "cuda", False) == torch.float16
    assert inference_dtype("bfloat16", "cpu", False) == torch.bfloat16


@pytest.mark.parametrize(
    ("capability", "built_in", "usable"),
    [((8, 6), True, True), ((7, 5), True, False), ((8, 6), False, False)],
)
def test_the_varlen_kernel_is_used_only_where_it_exists(monkeypatch, capability, built_in, usable):
    cuda = torch.device("cuda", 90 + capability[0] + 2 * built_in)  # what is known of a device is cached
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: built_in)
    assert fits_varlen(cuda, torch.bfloat16, 64, 0.0) == usable
    for unfit in [(torch.float32, 64, 0), (torch.bfloat16, 64, 0.1), (torch.bfloat16, 12, 0)]:
        assert not fits_varlen(cuda, *unfit)


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:x"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(InputError, match="--device"):
        pick_device(name)


def test_the_varlen_call_is_well_formed():
    """It has no CPU kernel, but on meta tensors torch still checks the call, forward and backward."""
    q, k, v = (
        torch.empty(12, n, 16, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (4, 2, 2)
    )
    varlen_attention(q, k, v, FastPacked([5, 7], torch.device("meta")).starts, 7).sum().backward()
    assert (q.grad.shape, k.grad.shape) == (q.shape, k.shape)


def stand_in_for_flash(fault):
    """What torch documents for varlen_attn, as one masked softmax; or that with a fault."""

    def kernel(q, k, v, starts, _, *longest, window_size, enable_gqa=False):
        kernel.calls += 1
        if fault == "raises":
            raise RuntimeError("no kernel image is available")
        if fault == "equal lengths":
            starts = torch.linspace(0, len(q), len(starts)).int()
        index = torch.arange(len(q))
        sequence = torch.bucketize(index, starts, right=True)
        allowed = (sequence[:, None] == sequence) | (fault == "crosses samples")
        allowed &= (index[:, None] + window_size[1] >= index) | (fault == "looks ahead")
        if fault == "wrong gradient":
            k = 2 * k - k.detach()
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed, -torch.inf).softmax(-1), v)

    kernel.calls = 0
    return kernel


@pytest.mark.parametrize(
    "fault", [None, "raises", "looks ahead", "crosses samples", "equal lengths", "wrong gradient"]
)
def test_a_varlen_kernel_that_fails_its_self_test_is_not_used(monkeypatch, recwarn, request, fault):
    q, k, v = (torch.randn(20, heads, 16) for heads in (4, 2, 2))
    layout, kernel = FastPacked([9, 5, 3, 3], CPU, places=9), stand_in_for_flash(fault)
    expected = layout.attend(q, k, v, LMConfig(), 0.0)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    request.addfinalizer(varlen_works.cache_clear)
    random_state = torch.get_rng_state()
    for _ in range(2):
        assert varlen_works(CPU) == (not fault)
    assert kernel.calls == 1
    if not fault:
        torch.testing.assert_close(varlen_attention(q, k, v, layout.starts, 9), expected)
    assert sum("self-test" in str(warning.message) for warning in recwarn) == bool(fault)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_one_long_sequence_does_not_pad_many_short_ones():
    assert similar_lengths([500, 480, 100, 90, 9, 8, 8], "cuda") == [[500, 480], [100, 90], [9, 8, 8]]
    assert similar_lengths([500, 480, 9, 8, 8], "cpu") == [[500], [480], [9, 8, 8]]
