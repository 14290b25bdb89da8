"""The CUDA paths, against the CPU's. With no GPU they skip here, and test_pretend_gpu.py runs them."""

import gc
import os

import numpy as np
import pytest
import torch

from pocketmind.allocator import within_the_card
from pocketmind.dataset.batches import Sample
from pocketmind.hardware import has_flash_attention, has_native_bfloat16, training_dtype
from pocketmind.model import LMConfig, Sampling, Transformer, generate, load_model
from pocketmind.model.checks import check_model
from pocketmind.model.config import PRESETS
from pocketmind.model.generation.generator import Generator
from pocketmind.model.generation.texts import generate_replies
from pocketmind.model.kernels.fast_attention import varlen_works
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.speed.compiling import compile_model
from pocketmind.trainer.speed.plan import MOST_TOKENS, Plan
from tests.trainer.interference import stop_at
from tests.trainer.one_step import bare_run, flat_gradient, one_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
real_only = pytest.mark.skipif("PRETEND_GPU" in os.environ, reason="the pretend card cannot show this")
CUDA = ["--device", "cuda", "--dtype", "auto"]


def samples(seed, count=12):
    draw = np.random.default_rng(seed)
    return [Sample(0, [(draw.integers(500, size=n), np.ones(n, bool))]) for n in draw.integers(2, 200, count)]


def run_for(model, device, dtype, plan):
    return bare_run(model, TrainConfig(grad_clip=0, balance_weight=0), plan, dtype=dtype, device=device)


def gradient(*setup):
    run = run_for(*setup)
    assert one_step(run, samples(0))
    return flat_gradient(run.model)


@pytest.mark.parametrize(
    ("dtype", "plan", "moe", "tolerance"),
    [
        (torch.float32, Plan(512), False, 1e-4),
        (torch.float32, Plan(512, "block"), True, 1e-4),
        (torch.float16, Plan(512), False, 5e-3),
        (torch.bfloat16, Plan(512), False, 3e-2),
        (torch.bfloat16, Plan(512, "block"), False, 3e-2),
        (torch.float16, Plan(512, int8=True), False, 5e-2),
        pytest.param(torch.bfloat16, Plan(512, "ffn", compiled=True), False, 3e-2, marks=real_only),
        pytest.param(torch.bfloat16, Plan(512, compiled=True, int8=True), False, 6e-2, marks=real_only),
        # Rounding moves some tokens to other experts.
        pytest.param(torch.bfloat16, Plan(512, "block", compiled=True), True, 1e-1, marks=real_only),
    ],
)
def test_gradients_equal_the_cpus(dtype, plan, moe, tolerance):
    torch.manual_seed(0)
    model = Transformer(LMConfig(500, 128, 2, 4, use_moe=moe))
    expected = gradient(model, "cpu", torch.float32, Plan(4096))
    assert (gradient(model, "cuda:0", dtype, plan) - expected).norm() / expected.norm() < tolerance


@real_only
@pytest.mark.parametrize("int8", [False, True])
def test_the_26m_models_compiled_gradients_pass_their_self_test(int8):
    torch._dynamo.reset()
    model, plan = Transformer(LMConfig()).cuda(), Plan(MOST_TOKENS["cuda"] // 2, compiled=True, int8=int8)
    plan.apply(model)
    dtype = training_dtype("auto", "cuda", has_native_bfloat16(torch.device("cuda:0")))[0]
    assert compile_model(model, dtype, plan) is None


@real_only
def test_tf32_does_not_make_a_sound_model_fail_its_check(capsys):
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    try:
        assert not check_model(Transformer(LMConfig(**PRESETS["base"])).cuda(), 512)
        assert torch.backends.cuda.matmul.allow_tf32 and not capsys.readouterr().err
    finally:
        torch.set_float32_matmul_precision("highest")


def test_flash_attention_passes_its_self_test():
    """Otherwise the tests above have passed on the slower path."""
    device = torch.device("cuda:0")
    if not has_flash_attention(device):
        pytest.skip("needs FlashAttention")
    assert varlen_works(device)


@real_only
def test_no_micro_batch_waits_for_the_gpu_or_recompiles():
    torch._dynamo.reset()
    run = run_for(Transformer(LMConfig(500, 128, 2, 4)), "cuda:0", torch.bfloat16, Plan(1024, compiled=True))
    one_step(run, samples(0))
    waits = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        for seed in range(1, 6):
            with (
                torch.compiler.set_stance("fail_on_recompile"),
                pytest.warns(UserWarning, match="synchroniz") as said,
            ):
                assert 0 < one_step(run, samples(seed, count=4 * seed))["grad_norm"] < 100
            waits.append(len(said))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert waits == [2] * 5  # the loss and the gradient's norm, however many micro-batches there were


@real_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_never_needs_the_math_or_cudnn_kernel(dtype):
    """An H100 would hide, behind cuDNN, a fallback that makes an RTX 3090 store every score."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    model = Transformer(LMConfig(500, 128, 2, 4, dropout=0.1))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert gradient(model, "cuda:0", dtype, Plan(512)).isfinite().all()


@pytest.mark.parametrize("stage", ["pretrain", "sft", "lora", "dpo", "distill"])
@pytest.mark.parametrize("dtype", ["auto", pytest.param("float16", marks=real_only)])  # the pretend T4 has it
def test_every_stage_follows_the_cpus_curve(train, stage, dtype):
    fast = ["--recipe", "fast", "--save_interval", 2, "--max_steps", 4]
    on_gpu = train(stage, "gpu", *fast, "--device", "cuda", "--dtype", dtype)
    assert on_gpu.losses == pytest.approx(train(stage, "cpu", *fast).losses, abs=0.03)
    assert "tflops" in on_gpu.lines[0] and all(0 < line.get("mfu", 0.5) < 1 for line in on_gpu.lines)
    assert all(tensor.device.type == "cpu" for tensor in on_gpu.weights.values())
    # Here the files are written in the background, and the run must wait for them.
    assert (on_gpu.status["state"], on_gpu.status["step"]) == ("finished", 4)
    assert "<b>Finished</b> <span>at step 4 of 4" in (on_gpu.folder / "report.html").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize(
    ("stage", "flags"),
    [("grpo", ["--lora_rank", 2, "--learning_rate", 0.15]), ("ppo", ["--learning_rate", 0.03])],
)
def test_rl_writes_its_replies_from_the_latest_weights(train, stage, flags):
    """A graph that kept old weights would leave the replies' log-probabilities far from the policy's."""
    flags = [*flags, "--max_steps", 3, "--update_iters", 1, "--max_gen_len", 5]
    lines = train(stage, "gpu", *flags, "--batch_size", 2, "--device", "cuda", "--dtype", "auto").lines
    assert max(line["approx_kl"] for line in lines) < 1e-3 < lines[-1]["kl"] / 10


@pytest.mark.parametrize(("stage", "flags"), [("pretrain", ["--use_moe", "--use_checkpoint"]), ("lora", [])])
def test_int8_follows_the_cpus_curve_and_can_be_switched_at_a_resume(train, capsys, stage, flags):
    if torch.cuda.get_device_capability() < (7, 5):
        pytest.skip("needs int8 tensor cores")
    flags = [*flags, "--val_fraction", 0, "--max_steps", 4]
    expected, int8 = train(stage, "cpu", *flags).losses, ["--int8", "--use_compile", 0]
    train(stage, "gpu", *flags, *CUDA, expect=143, before_step=stop_at(1))
    train(stage, "gpu", *flags, *CUDA, *int8, expect=143, before_step=stop_at(3))
    run = train(stage, "gpu", *flags, *CUDA)
    assert (
        run.losses == pytest.approx(expected, abs=0.03) and capsys.readouterr().err.count("int8 matmuls") == 1
    )
    assert all(tensor.dtype == torch.float32 for tensor in run.weights.values())


def test_a_real_allocation_failure_is_survived(train):
    big = [*CUDA, "--batch_size", 58, "--max_steps", 3, "--val_fraction", 0]
    big += (
        [] if "PRETEND_GPU" in os.environ else ["--d_model", 256, "--n_layers", 8]
    )  # to outweigh cuBLAS's own
    gc.collect()
    left_by_others = torch.cuda.memory_allocated()
    free = train("pretrain", "free", *big)
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 0.85 * (free.lines[-1]["peak_memory_mb"] * 2**20 - left_by_others)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        tight = train("pretrain", "tight", *big)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out_of_memory" in [event["kind"] for event in tight.events]
    assert tight.losses == pytest.approx(free.losses, abs=0.02)


def test_the_allocator_is_capped_during_a_run_and_not_after_it(train):
    caps = []
    watch = {1: lambda run: caps.append(torch.cuda.get_per_process_memory_fraction())}
    train("pretrain", "a", *CUDA, "--max_steps", 1, before_step=watch)
    assert 0 < caps[0] <= 0.95 and torch.cuda.get_per_process_memory_fraction() == 1


@real_only
def test_blocks_of_many_sizes_neither_fill_the_card_nor_spill_out_of_it():
    device, (free, total) = torch.device("cuda:0"), torch.cuda.mem_get_info()
    with within_the_card(device):
        for percent in range(20, 60, 3):  # none fits in a block that was freed before it
            torch.empty(free * percent // 100, dtype=torch.uint8, device=device)
            assert torch.cuda.memory_reserved() <= 0.95 * total
        with pytest.raises(torch.OutOfMemoryError):  # Windows would hand out system RAM
            torch.empty(total, dtype=torch.uint8, device=device)
    torch.cuda.empty_cache()


def test_a_generator_outlives_another(toy, capsys):
    loaded, greedy = load_model(toy.base, device="cuda"), Sampling(9, temperature=0)
    first, second = Generator(loaded, 1, 64), Generator(loaded, 1, 64)
    expected, reply = first.start([1, 60, 70], greedy), second.start([1, 60, 70], greedy)
    while first.active:
        first.step()
    second.step()
    del first
    gc.collect()
    torch.cuda.empty_cache()
    while second.active:
        second.step()
    assert reply.tokens == expected.tokens and len(reply.tokens) > 2 and not capsys.readouterr().err


def test_generation_equals_the_cpus(toy):
    prompts, greedy = ["the cat", "1 猫 狗 喜欢 看见"], Sampling(12, temperature=0)
    expected = generate(load_model(toy.base, device="cpu"), prompts, greedy)
    assert generate(load_model(toy.base, device="cuda", dtype="float32"), prompts, greedy) == expected
    assert all(generate(load_model(toy.base, device="cuda"), prompts, greedy))
    assert "int8" not in load_model(toy.base, device="cuda", int8=True).runs_as


def test_graphs_of_every_size_give_a_whole_passs_log_probs(toy, capsys):
    loaded = load_model(toy.base, device="cuda", dtype="float32")
    prompts = [[1, *range(60, 60 + length)] for length in (250, 3, 9, 1, 30)]  # one passes 256 on its way
    samplings = [Sampling(3 + 3 * i, temperature=1, seed=i) for i in (4, 3, 2, 1, 0)]
    for reply in generate_replies(loaded, prompts, samplings):
        ids = torch.tensor(reply.prompt + reply.tokens, device="cuda")
        each = loaded.model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert reply.log_probs == pytest.approx(each[len(reply.prompt) - 1 :].tolist(), abs=1e-3)
    assert "Warning" not in capsys.readouterr().err
