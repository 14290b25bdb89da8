"""The 26M model's step through Inductor and Triton, on the pretend RTX 3090."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from torch._inductor import metrics

from pocketmind.dataset.batches import Sample
from pocketmind.model import LMConfig, Transformer
from pocketmind.model.kernels.fast_attention import varlen_works
from pocketmind.trainer.run.recovery import BadStep
from pocketmind.trainer.speed import compiling
from pocketmind.trainer.speed.plan import Plan
from tests.pretend_gpu import compiler
from tests.pretend_gpu.kernels import counting
from tests.test_gpu import run_for
from tests.trainer.one_step import one_step

CUDA = torch.device("cuda:0")
assert varlen_works(CUDA)  # while there are still values to test
compiler.install()
compiling.check_gradients = compiling.trial_pass  # there are no values to compare


def attempt(run, samples):
    with suppress(BadStep):  # the kernels are compiled and counted, but never run
        one_step(run, samples)


def step_of(lengths, alike=False):
    """Samples that are alike share their prefixes, and take another layout."""
    return [
        Sample(i, [(np.full(n + 1, 0 if alike else i), np.ones(n + 1, bool))]) for i, n in enumerate(lengths)
    ]


@pytest.mark.parametrize(("int8", "most_launches"), [(False, 520), (True, 800)])
def test_no_size_of_micro_batch_recompiles(int8, most_launches):
    run = run_for(Transformer(LMConfig()), CUDA, torch.bfloat16, Plan(16384, compiled=True, int8=int8))
    typical = np.random.default_rng(0).lognormal(5.4, 0.5, 100).clip(8, 512).astype(int).tolist()
    with torch.compiler.set_stance("fail_on_recompile"):
        # A full one and one under 10,240 tokens; a loss chunk of one row; and the smallest there can be.
        for lengths in (typical, [512] * 16 + [1], [300], [37], [2], [1]):
            attempt(run, step_of(lengths))
        attempt(run, step_of([300, 280, 250], alike=True))
        with counting() as counts:
            attempt(run, step_of([512] * 32))
    assert (
        len(counts.waits) == 2 and counts.launches["triton"] > 100 and counts.launches.total() < most_launches
    )
    assert counts.launches["_int_mm"] == 8 * 4 * 3 * int8
    assert metrics.generated_kernel_count and not metrics.codegen_mix_order_reduction
    assert all(b"sm_86" in kernel.asm["cubin"] for kernel in compiler.BINARIES.values())
