"""The 26M model's step through Inductor and Triton, on the pretend RTX 3090."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import metrics

from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.hardware import mixed_precision
from pocketmind.model import LMConfig, Transformer
from pocketmind.model.kernels.fast_attention import varlen_works
from pocketmind.trainer.objectives import next_token_loss
from pocketmind.trainer.run.recovery import BadStep
from pocketmind.trainer.speed import compiling
from pocketmind.trainer.speed.plan import Plan
from tests.pretend_gpu import compiler
from tests.pretend_gpu.kernels import Graph, counting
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
    """Samples that are alike share their prefixes."""
    return [
        Sample(i, [(np.full(n + 1, 0 if alike else i), np.ones(n + 1, bool))]) for i, n in enumerate(lengths)
    ]


@pytest.mark.parametrize(("int8", "most_launches"), [(False, 590), (True, 950)])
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
    assert counts.launches["_int_mm"] == 8 * 7 * 3 * int8
    assert not counters["graph_break"]
    batch = collate_fn(step_of([512, 300]), 16384)[0].to(CUDA)
    assert batch.layout.starts.is_cuda
    with torch.cuda.graph(Graph()), mixed_precision(CUDA, torch.bfloat16):  # which refuses any wait
        next_token_loss(run.model, batch, run.config)[0].backward()
    assert metrics.generated_kernel_count and not metrics.codegen_mix_order_reduction
    assert all(b"sm_86" in kernel.asm["cubin"] for kernel in compiler.BINARIES.values())
