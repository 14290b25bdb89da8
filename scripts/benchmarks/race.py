"""Wall-clock time to the padded baseline's final held-out bits per byte.

The baseline is transformers' Llama, padded to 512, with the classic recipe at the rate and batch size
that `--suite recipes` found best. Ours is `--recipe fast` on a share of the tokens. Held-out scoring
is outside both clocks.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch

from pocketmind.console import say
from pocketmind.dataset.batches import FileSource
from pocketmind.dataset.fitting import FittedCorpus
from pocketmind.errors import import_extra
from pocketmind.model.config import LMConfig
from pocketmind.scripts.benchmarks.contenders import Peer
from pocketmind.scripts.benchmarks.harness import Bench, open_bench
from pocketmind.scripts.benchmarks.turns import now
from pocketmind.trainer.cli.command import Parser
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.optimizers import lr_schedule
from pocketmind.trainer.recipes import best_step_tokens
from pocketmind.trainer.speed.allocator import tune_cpu_memory

WIDTH = 128


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--val_path", required=True, help="held-out text to report on")
    add("--tokens", type=float, default=1e6, help="real tokens that the baseline trains on")
    add("--rate", type=float, default=1e-3, help="the baseline's")
    add("--batch", type=int, default=1, help="the baseline's")
    add("--share", type=float, default=0.33, help="of those tokens, for ours")
    add("--seeds", type=int, nargs="+", default=[1, 2], help="one race each")
    add("--plot", type=Path, help="draw training loss against time into this picture")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    rows, curves = [], {}
    with open_bench(args) as bench:
        tune_cpu_memory()  # as in a real run; once the baseline has run, it would come too late
        text, held_out = bench.samples(args.data_path), bench.samples([args.val_path])
        tokens, mean_length = args.share * args.tokens, float(text.lengths.mean())
        batch = max(1, round(best_step_tokens(tokens) / mean_length))  # as the recipe derives it
        command = ["--data_path", *args.data_path, "--val_path", args.val_path, "--preset", "tiny"]
        command += ["--recipe", "fast", "--batch_size", batch, "--accumulation_steps", 1, "--use_compile", 0]
        command += ["--max_steps", max(1, round(tokens / (batch * mean_length)))]
        command += ["--log_interval", 1, "--eval_interval", 10**9]
        for seed in args.seeds:
            curves["padded, classic"], their_bpb = _baseline(bench, text, held_out, args, seed)
            *lines, last = bench.train("pretrain", "ours", *command, "--seed", seed)
            curves["PocketMind, fast"] = [(line["elapsed_s"], line["loss"]) for line in lines]
            theirs, ours = (curve[-1][0] for curve in curves.values())
            reached = last["val_bpb"] <= their_bpb
            rows.append(
                {
                    "seed": seed,
                    "padded_s": theirs,
                    "padded_bpb": their_bpb,
                    "ours_s": ours,
                    "ours_bpb": last["val_bpb"],
                    "times_sooner": theirs / ours if reached else "not reached: raise --share",
                }
            )
            say(str(rows[-1]))
    if args.plot:
        _plot(curves, args.plot)
    return {"rows": rows, "dtype": bench.dtype_name}


def _baseline(
    bench: Bench, text: FittedCorpus, held_out: FittedCorpus, args: argparse.Namespace, seed: int
) -> tuple[list[tuple[float, float]], float]:
    torch.manual_seed(seed)
    peer = Peer(bench, LMConfig(bench.tokenizer.vocab_size, WIDTH, 4, 4), "padded", args.batch)
    source = FileSource(text, held_out, args.batch, seed)
    total = round(args.tokens / args.batch / text.lengths.mean())
    classic = TrainConfig(warmup_steps=min(100, total // 10))
    start, curve = now(bench.device), []
    for step in range(1, total + 1):
        peer.optimizer.param_groups[0]["lr"] = args.rate * lr_schedule(classic, step, total)
        peer(source.samples(step))
        curve.append((now(bench.device) - start, float(peer.last_loss)))

    samples, sizes = source.held_out(), bench.tokenizer.token_bytes()
    peer.layout = "grouped"  # the same figure, sooner
    with torch.no_grad():
        batches = (
            [torch.from_numpy(part).to(bench.device) for part in batch] for batch in peer.batches(samples)
        )
        nats = sum(float(peer.summed_loss(*batch)) for batch in batches)
    text_bytes = sum(int(sizes[ids[flags]].sum()) for sample in samples for ids, flags in sample.sequences)
    return curve, nats / math.log(2) / text_bytes


def _plot(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    figure = import_extra("matplotlib.figure", "--plot").Figure(figsize=(7, 3.6), layout="tight")
    axes = figure.subplots()
    for name, curve in curves.items():
        means = torch.stack([part.mean(0) for part in torch.tensor(curve).tensor_split(min(20, len(curve)))])
        axes.plot(*means.T, marker=".", label=name)
    axes.set(xlabel="wall-clock seconds", ylabel="training loss (mean of each 5% of a run)", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)
