"""What activation checkpointing saves and costs, on the 26M model at three lengths."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.hardware import mixed_precision
from pocketmind.scripts.benchmarks.contenders import Ours
from pocketmind.scripts.benchmarks.harness import open_bench
from pocketmind.scripts.benchmarks.turns import take_turns
from pocketmind.trainer.cli.command import Parser
from pocketmind.trainer.config import MB
from pocketmind.trainer.objectives import next_token_loss
from pocketmind.trainer.speed.memory_meter import MemoryMeter

GRAINS = ("off", "ffn", "block", "2")


def add_flags(parser: Parser) -> None:
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 1024, 2048], help="sample lengths")
    parser.add_argument("--rounds", type=int, default=3, help="timed turns for each grain")
    parser.add_switch("--use_compile", help="compile the model")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    rows = []
    with open_bench(args) as bench:
        device = bench.device
        run = Ours(bench, "--use_compile", args.use_compile).run
        plan, vocab_size = run.execution.plan, run.model.config.vocab_size
        run.optimizer.zero_grad()

        def one_batch(grain: str, length: int) -> Callable[[int], float]:
            ids = np.random.default_rng(0).integers(vocab_size, size=length + 1)
            sample = Sample(0, [(ids, np.ones(length + 1, bool))])
            batches = collate_fn([sample] * max(1, plan.token_budget // length), plan.token_budget)
            batches *= 10 if device.type == "cuda" else 1

            def forward_and_backward(_: int) -> float:
                run.execution.follow(replace(plan, checkpointing=grain))
                for batch in batches:
                    with mixed_precision(device, bench.dtype):
                        loss, _metrics = next_token_loss(run.model.train(), batch.to(device), run.config)
                    loss.backward()
                return 1

            return forward_and_backward

        for length in args.lengths:
            passes = {grain: one_batch(grain, length) for grain in GRAINS}
            speed = take_turns(passes, args.rounds, device)
            memory = {}  # all that a pass adds to the weights, gradients and optimizer state
            for grain, one_pass in passes.items():
                before = torch.cuda.memory_allocated() if device.type == "cuda" else 0
                meter = MemoryMeter(device, list)
                with meter.watch("pass"):
                    one_pass(0)
                memory[grain] = meter.peak_bytes() - before
            rows += [
                {
                    "length": length,
                    "grain": grain,
                    "activations_mb": memory[grain] / MB,
                    "memory_saved": 1 - memory[grain] / memory["off"],
                    "time_added": speed["off"].median / speed[grain].median - 1,
                }
                for grain in GRAINS
            ]
    return {"rows": rows, "dtype": bench.dtype_name, "tokens": plan.token_budget}
