"""Short training runs that are compared by held-out loss, several at a time if asked."""

import argparse
import multiprocessing
import secrets
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from pocketmind.model.config import LMConfig
from pocketmind.scripts.benchmarks.harness import Bench
from pocketmind.trainer import recipes
from pocketmind.trainer.cli.command import Parser
from pocketmind.trainer.cli.flags import read_flags
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.stage import stages

TUNING_FRACTION = 0.006  # of the training file: what settings are chosen on, and never reported on


@dataclass(frozen=True)
class Trial:
    paths: tuple[str, ...]
    width: int
    tokens: float
    flags: tuple[object, ...]
    batch: int | None = None  # None: the size that the fast recipe derives for these tokens
    stage: str = "pretrain"
    batch_scale: float = 1  # times that size

    def command(self, bench: Bench) -> list[object]:
        samples = bench.samples(self.paths, stages()[self.stage].encoder)
        mean_length = float(samples.lengths.mean())
        batch = self.batch or max(
            1, round(self.batch_scale * recipes.best_step_tokens(self.tokens) / mean_length)
        )
        layers = 8 if self.width >= 512 else 4
        settings = {
            "--d_model": self.width,
            "--n_layers": layers,
            "--n_heads": layers,
            "--batch_size": batch,
            "--accumulation_steps": 1,
            "--max_steps": max(1, round(self.tokens / (batch * mean_length))),
            "--val_fraction": TUNING_FRACTION,
            "--eval_interval": 10**9,
        }
        return ["--data_path", *self.paths, *(x for pair in settings.items() for x in pair), *self.flags]

    def derived(self, bench: Bench) -> TrainConfig:
        """The settings that the run would take."""
        stage = stages()[self.stage]
        config = read_flags(stage, None, bench.flags("trial", *self.command(bench)))
        lengths = bench.samples(self.paths, stage.encoder).lengths
        return recipes.derive_settings(config, stage, LMConfig(d_model=self.width, n_heads=2), lengths, 1)

    def run(self, bench: Bench) -> tuple[float, Path]:
        """The loss on the tuning split, and the weights."""
        name = f"trial{secrets.token_hex(4)}"
        last = bench.train(self.stage, name, *self.command(bench))[-1]
        return last["val_loss"], bench.folder / f"{name}_{self.width}.pth"


def add_trial_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--widths", type=int, nargs="+", default=[128], help="the depth is 4, or 8 from width 512")
    add("--seed", type=int, default=1, help="of every run")
    add("--workers", type=int, default=1, help="runs at once, each on its part of the cores")
    parser.add_switch("--use_compile", default=True, help="compile the runs")


def common_flags(args: argparse.Namespace) -> tuple[object, ...]:
    return "--seed", args.seed, "--use_compile", int(args.use_compile)


@contextmanager
def worker_pool(workers: int) -> Iterator[ProcessPoolExecutor]:
    threads = max(1, torch.get_num_threads() // workers)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _use_threads, (threads,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # after an error, do not go on through the queue


def _use_threads(count: int) -> None:
    torch.set_num_threads(count)
