"""What is decided from a GPU's memory. A Mac is played by the three calls that we use."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pocketmind.allocator import may_expand_segments
from pocketmind.model import LMConfig, Transformer
from pocketmind.scripts.plan_memory import plan_memory
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.speed.compiling import trial_pass
from pocketmind.trainer.speed.memory_estimate import Workload, estimate_training
from pocketmind.trainer.speed.memory_meter import MemoryMeter
from pocketmind.trainer.speed.plan import Plan
from pocketmind.trainer.speed.planner import _plan_for

GB, MPS = 2**30, torch.device("mps")


@pytest.fixture
def mac(monkeypatch):
    """One with 8 GB. Like the real allocator, it keeps a buffer for each size until it is emptied."""
    mac = SimpleNamespace(weights=GB // 2, buffers=set())
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 16 * GB // 3)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: mac.weights + sum(mac.buffers))
    monkeypatch.setattr(torch.mps, "empty_cache", mac.buffers.clear)
    return mac


@pytest.mark.parametrize(("device", "tokens"), [("mps", 4096), ("cuda", 32768)])
def test_a_large_step_is_cut_even_where_it_would_fit(device, tokens):
    assert plan_memory(["--device", device, "--batch_size", "128"])[0]["token_budget"] == tokens


def test_a_larger_model_is_fitted_to_a_small_mac(mac):
    def planned(shape):
        work = Workload(shape, TrainConfig(batch_size=128), "mps", 4)
        plan = _plan_for(work, 512, 0, MPS)
        return plan, sum(estimate_training(work, plan).values()) / torch.mps.recommended_max_memory()

    assert planned(LMConfig())[0] == Plan(4096)
    plan, fraction = planned(LMConfig(6400, 768, 16))
    assert plan != Plan(4096) and 0.4 < fraction < 0.8


def test_the_estimate_for_a_mac_counts_attention_without_a_fused_kernel():
    """MPS trains by torch's formula, which a CPU can be made to run."""
    model, plan = Transformer(LMConfig(500, 128, 8, 4)), Plan(1024)
    plan.apply(model)
    meter = MemoryMeter(torch.device("cpu"), list)
    with sdpa_kernel(SDPBackend.MATH), meter.watch("micro-batch"):
        trial_pass(model, torch.float32, 1024)
    parts = estimate_training(Workload(model.config, TrainConfig(max_seq_len=256), "mps", 4), plan)
    assert 0.95 < (parts["activations"] + parts["loss"]) / meter.peak < 1.25


def test_a_macs_freed_buffers_are_released_and_do_not_count_as_used(mac):
    meter, fullest = MemoryMeter(MPS, list), 0
    for tokens in range(4096, 3900, -1):
        with meter.watch("micro-batch", tokens):
            mac.buffers.add(tokens * GB // 4096)
        fullest = max(fullest, torch.mps.driver_allocated_memory())
    assert fullest < 4 * GB and meter.peak_bytes() == 1.5 * GB
    assert meter.used_fraction() == pytest.approx(1.5 * 3 / 16)
    meter.forget_sizes()
    with meter.watch("micro-batch", 2048):
        mac.buffers.add(GB // 2)
    assert meter.used_fraction() == pytest.approx(3 / 16)


@pytest.mark.parametrize(
    ("system", "variables", "expected"),
    [
        ("Linux-6.8.0-45-generic-x86_64-with-glibc2.39", ["PATH"], True),
        ("Linux-6.8.0-45-generic-x86_64-with-glibc2.39", ["PYTORCH_CUDA_ALLOC_CONF"], False),
        ("Linux-6.8.0-45-generic-x86_64-with-glibc2.39", ["PYTORCH_ALLOC_CONF"], False),
        ("Linux-5.15.167.4-microsoft-standard-WSL2-x86_64-with-glibc2.35", [], False),
        ("Windows-11-10.0.26100-SP0", [], False),
    ],
)
def test_where_segments_may_expand(system, variables, expected):
    assert may_expand_segments(system, variables) == expected
