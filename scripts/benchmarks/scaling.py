"""The runs behind --preset auto, and the constants of trainer/scaling.py that fit them best."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from typing import Any

import torch

from pocketmind.console import say
from pocketmind.scripts.benchmarks.harness import open_bench
from pocketmind.scripts.benchmarks.trials import Trial, add_trial_flags, common_flags, worker_pool
from pocketmind.trainer.cli.command import Parser
from pocketmind.trainer.scaling import SHAPES, ScalingLaw

Point = tuple[int, float, float]  # a run's width, tokens and held-out loss


def add_flags(parser: Parser) -> None:
    parser.add_argument("--tokens", type=float, nargs="+", default=[2.5e5, 1e6, 3e6], help="of each run")
    add_trial_flags(parser)
    parser.set_defaults(widths=[32, 64, 128, 256])


def measure(args: argparse.Namespace) -> dict[str, Any]:
    points: list[Point] = []
    flags = (*common_flags(args), "--recipe", "fast")
    sizes = sorted(product(args.widths, args.tokens), key=lambda size: -size[0] * size[1])  # long ones first
    with open_bench(args) as bench, worker_pool(args.workers) as pool:
        bench.samples(args.data_path)  # tokenized once, here
        jobs = []
        for width, tokens in sizes:
            shape = [word for name, value in SHAPES.get(width, {}).items() for word in (f"--{name}", value)]
            jobs.append(pool.submit(Trial(tuple(args.data_path), width, tokens, (*flags, *shape)).run, bench))
        for (width, tokens), job in zip(sizes, jobs, strict=True):
            points.append((width, tokens, job.result()[0]))
            say(str(points[-1]))
    law = fit(points)
    rows = [
        {"width": w, "tokens": t, "loss": loss, "fitted": law.loss(w, t)} for w, t, loss in sorted(points)
    ]
    return {"rows": rows, **asdict(law), "worst_miss": max(abs(r["loss"] - r["fitted"]) for r in rows)}


def fit(points: Sequence[Point]) -> ScalingLaw:
    """Least squares. It works on the constants' logarithms, which keeps them above zero."""
    logs = torch.tensor([1.5, -2.0, 0.0, -2.0], dtype=torch.float64, requires_grad=True)
    highest = torch.tensor([3.0, 3.0, 1.0, 1.0])  # on points that the law does not suit, the search overflows
    optimizer = torch.optim.LBFGS(
        [logs], max_iter=1000, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def squared_error() -> Any:
        optimizer.zero_grad()
        constants: list[Any] = list(logs.minimum(highest).exp())
        error: Any = sum((ScalingLaw(*constants).loss(w, tokens) - loss) ** 2 for w, tokens, loss in points)
        error.backward()
        return error

    optimizer.step(squared_error)
    return ScalingLaw(*logs.minimum(highest).exp().tolist())
