"""What share of the tokens the fast recipe needs, for the loss of the best classic setting.

The classic rate and batch size are tuned on a split of the training data; `fast` takes what it derives.
Both are then reported on --val_path.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from itertools import product
from pathlib import Path
from typing import Any

import torch

from pocketmind.console import say
from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.hardware import mixed_precision
from pocketmind.model.loading import load_model
from pocketmind.scripts.benchmarks.harness import Bench, open_bench
from pocketmind.scripts.benchmarks.trials import Trial, add_trial_flags, common_flags, worker_pool
from pocketmind.trainer.cli.command import Parser
from pocketmind.trainer.objectives import log_probs

Setting = tuple[float, int]  # a rate and a batch size


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--val_path", required=True, help="held-out text to report on")
    add("--tokens", type=float, nargs="+", default=[1e6], help="training tokens of the classic runs")
    add("--rate", type=float, default=1e-3, help="where the search for the best classic rate starts")
    add("--batch", type=int, default=2, help="and for the best classic batch size")
    add_trial_flags(parser)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with open_bench(args) as bench, worker_pool(args.workers) as pool:
        bench.samples(args.data_path)  # tokenized once, here
        found = [_compare(bench, pool, args, *size) for size in product(args.widths, args.tokens)]
    return {"rows": [row for row, _ in found], "runs": [run for _, runs in found for run in runs]}


def _compare(
    bench: Bench, pool: Executor, args: argparse.Namespace, width: int, tokens: float
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    size, paths, flags = {"width": width, "tokens": tokens}, tuple(args.data_path), common_flags(args)
    runs: list[dict[str, Any]] = []
    weights: dict[Setting, Path] = {}

    def note(loss: float, **run: Any) -> float:
        runs.append({**size, **run, "loss": loss})
        say(str(runs[-1]))
        return loss

    def classic(settings: Sequence[Setting]) -> list[float]:
        trials = [Trial(paths, width, tokens, (*flags, "--learning_rate", r), b) for r, b in settings]
        losses = []
        for setting, job in zip(settings, [pool.submit(trial.run, bench) for trial in trials], strict=True):
            loss, weights[setting] = job.result()
            losses.append(note(loss, recipe="classic", rate=setting[0], batch=setting[1], split="tuning"))
        return losses

    def fast(share: float) -> float:
        trial = Trial(paths, width, share * tokens, (*flags, "--recipe", "fast"))
        loss = held_out_loss(bench, pool.submit(trial.run, bench).result()[1], args.val_path)
        return note(loss, recipe="fast", share=share, split="held out")

    best = climb(classic, (args.rate, args.batch))
    target, at_a_third = held_out_loss(bench, weights[best], args.val_path), fast(1 / 3)
    row = {
        **size,
        "classic_rate": best[0],
        "classic_batch": best[1],
        "classic_loss": target,
        "fast_on_a_third": at_a_third,
        "share_needed": share_needed(fast, target, 1 / 3, at_a_third),
    }
    say(str(row))
    return row, runs


def climb(losses_of: Callable[[Sequence[Setting]], list[float]], start: Setting) -> Setting:
    """Halve and double the rate and the batch until none of the four helps. A grid could stop short."""
    tried: dict[Setting, float] = {}
    best = start
    while True:
        rate, batch = best
        around = [best, (rate / 2, batch), (rate * 2, batch), (rate, batch // 2), (rate, batch * 2)]
        new = [setting for setting in around if setting[1] and setting not in tried]
        if not new:
            return best
        tried.update(zip(new, losses_of(new), strict=True))
        best = min(tried, key=tried.__getitem__)


def share_needed(loss_at: Callable[[float], float], target: float, share: float, loss: float) -> float | str:
    """Halve or double the share until two runs lie either side of the target, then interpolate."""
    factor = 0.5 if loss <= target else 2.0
    for _ in range(3):
        next_loss = loss_at(share * factor)
        if (next_loss <= target) != (loss <= target):  # loss is about linear in the logarithm of the tokens
            return share * math.pow(factor, (target - loss) / (next_loss - loss))
        share, loss = share * factor, next_loss
    return f"{'under' if factor < 1 else 'over'} {share:.2f}"


def held_out_loss(bench: Bench, weights: Path, val_path: str) -> float:
    model = load_model(weights, device=str(bench.device), dtype="float32").model
    text = bench.samples([val_path])
    batches = collate_fn([Sample(i, text[i]) for i in range(len(text))], 4096)
    with torch.no_grad(), mixed_precision(bench.device, bench.dtype):
        nats = -sum(float(log_probs(model, batch.to(bench.device)).sum()) for batch in batches)
    return nats / sum(len(batch.targets) for batch in batches)
