"""How many tokens the fast recipe needs for the loss of the best classic setting.

The classic rate and batch size are tuned on a split of the training data; `fast` is not tuned at all.
Both are then reported on --val_path.
"""

import argparse
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import Any

import numpy as np
import torch

from scripts.benchmarks.harness import Bench, open_bench
from trainer.command import Parser, say
from trainer.recipes import best_step_tokens


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--val_path", required=True, help="held-out text to report on")
    add(
        "--widths",
        type=int,
        nargs="+",
        default=[128],
        help="model widths; the depth is 4, or 8 from width 512",
    )
    add("--tokens", type=float, nargs="+", default=[1e6], help="training tokens of the classic run")
    add("--rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3, 4e-3], help="classic rates to try")
    add("--batches", type=int, nargs="+", default=[1, 2, 4], help="classic batch sizes to try")
    add("--shares", type=float, nargs="+", default=[0.25, 0.5, 1], help="of those tokens, for fast")
    add("--seeds", type=int, nargs="+", default=[1, 2], help="averaged in the report")
    add("--workers", type=int, default=1, help="runs at once; small models leave a GPU mostly idle")


def shape_flags(width: int) -> list[object]:
    return ["--d_model", width, "--n_layers", 8 if width >= 512 else 4, "--n_heads", 8 if width >= 512 else 4]


def length_flags(tokens: float, mean_length: float, batch: int | None = None) -> list[object]:
    """A run of about this many tokens. Without `batch`, at the size that the fast recipe derives for them."""
    batch = batch or max(1, round(best_step_tokens(tokens) / mean_length))
    return [
        "--batch_size",
        batch,
        "--accumulation_steps",
        1,
        "--max_steps",
        round(tokens / (batch * mean_length)),
    ]


def _final_loss(bench: Bench, flags: Sequence[object]) -> float:
    if bench.device.type == "cuda":
        torch.set_num_threads(1)
    name = multiprocessing.current_process().name
    return float(
        bench.train("pretrain", name, *flags, "--eval_interval", 10**9, "--use_compile", 0)[-1]["val_loss"]
    )


def measure(args: argparse.Namespace) -> dict[str, Any]:
    rows, tuning, shares = [], [], sorted(args.shares)
    spawn = multiprocessing.get_context("spawn")
    with open_bench(args) as bench, ProcessPoolExecutor(args.workers, spawn) as pool:
        mean_length = float(bench.samples(args.data_path).lengths.mean())
        for width, tokens in product(args.widths, args.tokens):
            common = ["--data_path", *args.data_path, *shape_flags(width)]
            reported = [[*common, "--val_path", args.val_path, "--seed", seed] for seed in args.seeds]
            grid = {
                (rate, batch): ["--learning_rate", rate, *length_flags(tokens, mean_length, batch)]
                for batch, rate in product(args.batches, args.rates)
            }
            tried = {
                setting: pool.submit(_final_loss, bench, common + flags) for setting, flags in grid.items()
            }
            fast = [
                [
                    pool.submit(
                        _final_loss,
                        bench,
                        [*run, "--recipe", "fast", *length_flags(share * tokens, mean_length)],
                    )
                    for run in reported
                ]
                for share in shares
            ]
            best = min(tried, key=lambda setting: tried[setting].result())
            classic = np.mean(
                list(pool.map(_final_loss, [bench] * len(reported), [run + grid[best] for run in reported]))
            )
            losses = [float(np.mean([run.result() for run in runs])) for runs in fast]
            # Between the measured shares, loss is about linear in the logarithm of the tokens.
            needed = np.exp(np.interp(classic, losses[::-1], np.log(shares)[::-1], left=np.nan))
            size = {"width": width, "tokens": tokens}
            tuning += [{**size, "rate": r, "batch": b, "loss": run.result()} for (r, b), run in tried.items()]
            rows.append(
                {
                    **size,
                    "classic_rate": best[0],
                    "classic_batch": best[1],
                    "classic_loss": float(classic),
                    **{f"fast_at_{share:.2f}": loss for share, loss in zip(shares, losses, strict=True)},
                    "share_needed_at_most": float(needed) if np.isfinite(needed) else f"over {shares[-1]}",
                }
            )
            say(str(rows[-1]))
    return {"rows": rows, "tuning": tuning}
