"""Mistakes in a changed model, made here with hooks and subclasses."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from pocketmind.model import InputError, LMConfig, Transformer
from pocketmind.model.checks import check_model
from pocketmind.model.config import PRESETS
from pocketmind.model.generation.kv_cache import Decode
from pocketmind.model.transformer import FeedForward, Linear
from pocketmind.trainer.speed.compiling import compile_model
from pocketmind.trainer.speed.plan import Plan


def with_layer(layer):
    """A model that adds layer(x, layout) after its first block, through a gain that starts at zero."""
    model = Transformer(LMConfig(50, 32, 2, 4))
    model.gain = torch.nn.Parameter(torch.zeros(32))
    model.model.layers[0].register_forward_hook(lambda _, given, x: x + model.gain * layer(x, given[2]))
    return model


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_passes_and_is_left_as_it_was(preset, capsys):
    model = Transformer(LMConfig(**{**PRESETS[preset], "vocab_size": 50, "d_model": 32, "n_layers": 2}))
    model.zero_output_projections()
    before, random_state = [p.clone() for p in model.parameters()], torch.get_rng_state()
    assert check_model(model, 40) is None
    assert all(map(torch.equal, model.parameters(), before)) and not capsys.readouterr().err
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda x, layout: F.pad(x, (0, 0, 2, -2)), "its neighbours"),
        (lambda x, layout: F.pad(x, (0, 0, 30, -30)) if len(x) > 30 else 0 * x, "its neighbours"),
        (lambda x, layout: x.mean(0), "its neighbours"),
        (lambda x, layout: x.roll(-1, 0) * (layout.positions.roll(-1) > 0)[:, None], "later tokens"),
    ],
    ids=["a causal convolution", "a long one", "a mean over the row", "a look ahead"],
)
def test_a_leak_is_refused_even_if_it_starts_at_zero(layer, words):
    with pytest.raises(InputError, match=words):
        check_model(with_layer(layer), 40)


def test_a_model_that_magnifies_rounding_passes_and_its_leak_is_still_refused(monkeypatch):
    def in_8_bits(self, x):
        step = x.abs().amax(-1, keepdim=True).clamp(min=1e-5) / 127
        return self.matmul((x / step).round() * step, self.weight)

    monkeypatch.setattr(Linear, "forward", in_8_bits)
    torch.manual_seed(0)
    assert not check_model(Transformer(LMConfig(50, 128, 4, 4)), 512)
    with pytest.raises(InputError, match="its neighbours"):
        check_model(with_layer(lambda x, layout: F.pad(x, (0, 0, 2, -2))), 512)


def test_a_layer_that_asks_the_layout_passes_and_one_that_cannot_decode_is_pointed_out():
    assert not check_model(with_layer(lambda x, layout: layout.previous(layout.previous(x))), 40)
    late = with_layer(lambda x, layout: x * (layout.positions[:, None] > 30) * isinstance(layout, Decode))
    assert "one token at a time" in check_model(late, 40)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("cap", [15, 50])
def test_a_change_that_training_would_not_see_is_refused_though_new_logits_are_too_small_to_show_it(
    cap, tied
):
    class Capped(Transformer):
        def forward(self, input_ids):
            return cap * torch.tanh(super().forward(input_ids) / cap)

    with pytest.raises(InputError, match="Move the change into Transformer.logits"):
        check_model(Capped(LMConfig(50, 32, 2, 4, tie_embeddings=tied)), 12)


def test_tf32_is_off_during_a_check_and_on_again_after_it():
    def precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision

    seen = set()
    torch.set_float32_matmul_precision("medium")
    try:
        check_model(with_layer(lambda x, layout: seen.add(precisions()) or x), 12)
        assert seen == {("ieee", "ieee")} and precisions() == ("tf32", "bf16")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("factor", [1, 0, 2, torch.nan])
def test_a_compiler_that_gets_one_small_gradient_wrong_is_not_used(monkeypatch, factor):
    """Its fault shows only on large inputs, and in a layer that a zero projection would hide."""
    model = Transformer(LMConfig(50, 32, 2, 4))
    model.zero_output_projections()
    before, sizes = [p.clone() for p in model.parameters()], []
    model.model.norm.register_forward_hook(lambda _, given, x: sizes.append(len(x)))
    for block in model.model.layers:
        block.input_layernorm.weight.register_hook(lambda right: right * (factor if sizes[-1] > 512 else 1))
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    failure = compile_model(model, torch.float32, Plan(2048))
    assert failure is None if factor == 1 else "gradient for model.layers.N.input_layernorm" in failure
    assert all(map(torch.equal, model.parameters(), before))
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_bug_in_the_model_is_not_blamed_on_the_compiler():
    class Mistaken(FeedForward):
        def forward(self, x):
            return x @ self.up_proj.weight

    model = Transformer(LMConfig(50, 32, 1, 4))
    model.model.layers[0].mlp = Mistaken(model.config)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compile_model(model, torch.float32, Plan(64))
