"""The CUDA paths, against the CPU's. They skip on a machine with no GPU."""

import numpy as np
import pytest
import torch

from dataset.batches import Sample
from model import LMConfig, Sampling, Transformer, generate, load_model
from model.hardware import has_flash_attention
from model.kernels.fast_attention import varlen_works
from tests.trainer.one_step import bare_run, flat_gradient
from trainer.config import TrainConfig
from trainer.loop import train_step
from trainer.speed.plan import Plan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = ["--device", "cuda", "--dtype", "auto"]


def samples(seed, count=12):
    draw = np.random.default_rng(seed)
    return [Sample(0, [(draw.integers(500, size=n), np.ones(n, bool))]) for n in draw.integers(2, 200, count)]


def run_for(model, device, dtype, plan):
    return bare_run(model, TrainConfig(grad_clip=0, balance_weight=0), plan, dtype=dtype, device=device)


def gradient(*setup):
    run = run_for(*setup)
    assert train_step(run, samples(0))
    return flat_gradient(run.model)


@pytest.mark.parametrize(
    ("dtype", "plan", "moe", "tolerance"),
    [
        (torch.float32, Plan(512), False, 1e-4),
        (torch.float32, Plan(512, "block"), True, 1e-4),
        (torch.float16, Plan(512), False, 5e-3),
        (torch.bfloat16, Plan(512), False, 3e-2),
        (torch.bfloat16, Plan(512, "ffn", compiled=True), False, 3e-2),
        (
            torch.bfloat16,
            Plan(512, "block", compiled=True),
            True,
            1e-1,
        ),  # rounding moves some tokens' experts
    ],
)
def test_gradients_equal_the_cpus(dtype, plan, moe, tolerance):
    torch.manual_seed(0)
    model = Transformer(LMConfig(500, 128, 2, 4, use_moe=moe))
    expected = gradient(model, "cpu", torch.float32, Plan(4096))
    assert (gradient(model, "cuda:0", dtype, plan) - expected).norm() / expected.norm() < tolerance


def test_flash_attention_passes_its_self_test():
    """Otherwise the tests above have passed on the slower path."""
    device = torch.device("cuda:0")
    if not has_flash_attention(device):
        pytest.skip("needs FlashAttention")
    assert varlen_works(device)


def test_no_micro_batch_waits_for_the_gpu_or_recompiles():
    torch._dynamo.reset()
    run = run_for(Transformer(LMConfig(500, 128, 2, 4)), "cuda:0", torch.bfloat16, Plan(1024, compiled=True))
    train_step(run, samples(0))
    waits = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        for seed in range(1, 6):
            with (
                torch.compiler.set_stance("fail_on_recompile"),
                pytest.warns(UserWarning, match="synchroniz") as said,
            ):
                assert 0 < train_step(run, samples(seed, count=4 * seed))["grad_norm"] < 100
            waits.append(len(said))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert waits == [2] * 5  # the loss and the gradient's norm, however many micro-batches there were


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_never_needs_the_math_or_cudnn_kernel(dtype):
    """An H100 would hide, behind cuDNN, a fallback that makes an RTX 3090 store every score."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    model = Transformer(LMConfig(500, 128, 2, 4, dropout=0.1))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert gradient(model, "cuda:0", dtype, Plan(512)).isfinite().all()


@pytest.mark.parametrize("stage", ["pretrain", "sft", "lora", "dpo", "distill"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_stage_follows_the_cpus_curve(train, stage, dtype):
    fast = ["--recipe", "fast", "--save_interval", 2]
    on_gpu = train(stage, "gpu", *fast, "--device", "cuda", "--dtype", dtype)
    assert on_gpu.losses == pytest.approx(train(stage, "cpu", *fast).losses, abs=0.03)
    assert all(tensor.device.type == "cpu" for tensor in on_gpu.weights.values())


def test_a_real_allocation_failure_is_survived(train):
    big = [*CUDA, "--d_model", 256, "--n_layers", 8, "--batch_size", 58, "--max_steps", 3]
    free = train("pretrain", "free", *big)
    torch.cuda.empty_cache()
    limit = 0.9 * free.lines[-1]["peak_memory_mb"] * 2**20
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        tight = train("pretrain", "tight", *big)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out_of_memory" in [event["kind"] for event in tight.events]
    assert tight.losses == pytest.approx(free.losses, abs=0.02)


def test_generation_equals_the_cpus(toy):
    prompts, greedy = ["the cat", "1 猫 狗 喜欢 看见"], Sampling(12, temperature=0)
    expected = generate(load_model(toy.base, device="cpu"), prompts, greedy)
    assert generate(load_model(toy.base, device="cuda", dtype="float32"), prompts, greedy) == expected
    assert all(generate(load_model(toy.base, device="cuda"), prompts, greedy))
