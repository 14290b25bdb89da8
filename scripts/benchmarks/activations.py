"""What activation checkpointing saves and costs, on the 26M model at three lengths."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dataset.collate import collate_fn
from dataset.steps import Sample
from model.config import LMConfig
from scripts.benchmarks.contenders import Ours
from scripts.benchmarks.harness import open_bench
from scripts.benchmarks.turns import take_turns
from trainer.cli.command import Parser
from trainer.config import TrainConfig
from trainer.speed.memory_estimate import MB
from trainer.speed.memory_meter import MemoryMeter
from trainer.speed.plan import fastest_plan

GRAINS = ("off", "ffn", "block", "2")


def add_flags(parser: Parser) -> None:
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 1024, 2048], help="sample lengths")
    parser.add_argument("--rounds", type=int, default=3, help="timed turns for each grain")
    parser.add_switch("--use_compile", help="compile the model")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    rows = []
    with open_bench(args) as bench:
        device = bench.device
        plan = fastest_plan(TrainConfig(use_compile=args.use_compile), device.type, 512, 0)
        engine = Ours(bench, LMConfig(), plan).engine

        def one_batch(grain: str, length: int) -> Callable[[int], float]:
            sample = Sample(
                0, [(np.random.default_rng(0).integers(6400, size=length + 1), np.ones(length + 1, bool))]
            )
            batches = collate_fn([sample] * max(1, plan.token_budget // length), plan.token_budget)
            batches *= 10 if device.type == "cuda" else 1

            def run(_: int) -> float:
                engine.follow(replace(plan, checkpointing=grain))
                engine.accumulate(batches, length, length)
                return 1

            return run

        for length in args.lengths:
            passes = {grain: one_batch(grain, length) for grain in GRAINS}
            speed = take_turns(passes, args.rounds, device)
            memory = {}  # all that a pass adds to the weights, gradients and optimizer state
            for grain, run in passes.items():
                before = torch.cuda.memory_allocated() if device.type == "cuda" else 0
                engine.meter = MemoryMeter(device, list)
                run(0)
                memory[grain] = engine.meter.peak_bytes() - before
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
