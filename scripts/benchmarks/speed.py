"""Real (non-padding) tokens a second, in training and decoding, against transformers."""

import argparse
import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pocketmind.allocator import keep_freed_memory
from pocketmind.dataset.batches import Batch, Sample, collate_fn
from pocketmind.dataset.encoding import CONVERSATIONS, DOCUMENTS, Encoder
from pocketmind.dataset.prepare.fitting import FittedCorpus
from pocketmind.model.config import PRESETS, LMConfig
from pocketmind.scripts.benchmarks import decoding
from pocketmind.scripts.benchmarks.contenders import Ours, Peer, Trainer, on_steps
from pocketmind.scripts.benchmarks.harness import Bench, open_bench
from pocketmind.scripts.benchmarks.turns import Rounds, Work, lead_rows, take_short_turns
from pocketmind.trainer.cli.command import Parser
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.distributed.processes import Processes
from pocketmind.trainer.speed.flops import device_peak_tflops, sequence_flops
from pocketmind.trainer.speed.plan import Plan, fastest_plan
from pocketmind.trainer.speed.planner import choose_int8


def add_flags(parser: Parser) -> None:
    parser.add_argument("--sft_path", nargs="+", help="conversations, to measure SFT too")
    decoding.add_flags(parser)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    parts = [_pretraining, _sft] if args.sft_path else [_pretraining]
    result: dict[str, Any] = {"rows": []}
    with open_bench(args) as bench:
        shape = LMConfig(bench.tokenizer.vocab_size, **PRESETS[args.preset])
        for part in [*parts, None]:
            found = part(bench, shape, args) if part else decoding.compare(bench, args)
            result = {**result, **found, "rows": result["rows"] + found["rows"]}
            gc.collect()
    return result


def _pretraining(bench: Bench, shape: LMConfig, args: argparse.Namespace) -> dict[str, Any]:
    text, plan = bench.samples(args.data_path), _plan(bench, args)
    rows = _peer_rows(bench)
    trainers: dict[str, Callable[[], Trainer]] = {
        "ours": _ours(bench, args),
        "padded": partial(Peer, bench, shape, "padded", rows),
        "padded to 340, compiled": partial(
            Peer, bench, replace(shape, max_seq_len=340), "padded", rows, compiled=args.use_compile
        ),
        "peer, grouped": partial(Peer, bench, shape, "grouped", rows if bench.device.type == "cuda" else 2),
        "peer, packed": partial(Peer, bench, shape, "packed", rows, compiled=args.use_compile),
    }
    if choose_int8(TrainConfig(int8=True), shape, per_token=True, processes=Processes(bench.device)):
        trainers["ours, int8"] = _ours(bench, args, "--int8")
    makers = {
        name: partial(_on_file, make, bench, args.data_path, DOCUMENTS) for name, make in trainers.items()
    }
    limits = {name: partial(_matmuls, bench, name, shape.d_model) for name in ("square", "wide")}
    rates = take_short_turns(makers | limits, args.rounds, bench.device)

    def fastest(*names: str) -> Rounds:
        return max((rates[name] for name in names), key=lambda found: found.median)

    ours, peak = rates["ours"], fastest(*limits)
    tflops, card = (
        ours.median * _useful_flops(shape, text) / 1e12,
        device_peak_tflops(bench.device, bench.dtype),
    )
    current = rates["padded to 340, compiled"]
    with_int8 = (
        {"int8_over_ours": ours, "int8_over_current_minimind": current} if "ours, int8" in rates else {}
    )
    return {
        "rows": lead_rows({name: rates[name] for name in trainers}),
        "dtype": bench.dtype_name,
        "ours_over_padded": (ours / rates["padded"]).median,
        "ours_over_current_minimind": (ours / current).median,
        **{name: (rates["ours, int8"] / other).median for name, other in with_int8.items()},
        "tflops": tflops,
        **({"mfu": tflops / card} if card else {}),
        "ours_over_best_peer": (ours / fastest("peer, grouped", "peer, packed")).median,
        "matrix_product_gflops": peak.median / 1e9,
        "share_of_peak": (ours / peak).median * _useful_flops(shape, text),
        "padding": _padding(text, plan, bench.device),
    }


def _sft(bench: Bench, shape: LMConfig, args: argparse.Namespace) -> dict[str, Any]:
    trainers: dict[str, Callable[[], Trainer]] = {
        "SFT, ours": _ours(bench, args),
        "SFT, padded": partial(Peer, bench, shape, "padded", _peer_rows(bench)),
    }
    makers = {
        name: partial(_on_file, make, bench, args.sft_path, CONVERSATIONS) for name, make in trainers.items()
    }
    rates = take_short_turns(makers, args.rounds, bench.device)
    return {"rows": lead_rows(rates), "sft_over_padded": (rates["SFT, ours"] / rates["SFT, padded"]).median}


def _ours(bench: Bench, args: argparse.Namespace, *flags: str) -> Callable[[], Trainer]:
    return partial(Ours, bench, "--preset", args.preset, "--use_compile", args.use_compile, *flags)


def _plan(bench: Bench, args: argparse.Namespace) -> Plan:
    return fastest_plan(TrainConfig(use_compile=args.use_compile), bench.device.type, 512, 0)


def _peer_rows(bench: Bench) -> int:
    return 32 if bench.device.type == "cuda" else 4  # MiniMind's batch; a CPU is faster with a small one


def _on_file(make: Callable[[], Trainer], bench: Bench, paths: list[str], encoder: Encoder) -> Work:
    return on_steps(make(), bench.samples(paths, encoder), bench.device)


def _padding(samples: FittedCorpus, plan: Plan, device: torch.device) -> float:
    """The fraction of our positions that are filler, over the first round."""
    batches: list[Batch] = []

    def collect(step: Sequence[Sample]) -> int:
        batches.extend(collate_fn(step, plan.token_budget))
        return 0

    on_steps(collect, samples, device)(1)
    return sum(batch.filler for batch in batches) / sum(len(batch.tokens) for batch in batches)


def _useful_flops(shape: LMConfig, samples: FittedCorpus) -> float:
    """For one token, on average."""
    lengths = samples.lengths[:10_000].tolist()
    return sum(sequence_flops(shape, length, length) for length in lengths) / sum(lengths)


def _matmuls(bench: Bench, kind: str, width: int) -> Work:
    """The limit: large matmuls and nothing else. The faster of two shapes counts."""
    on_gpu = bench.device.type == "cuda"
    rows = 8192 if on_gpu else 2048
    inner, columns = (rows, rows) if kind == "square" else (512, 2816)
    if not on_gpu:
        keep_freed_memory()
    a, b = (torch.randn(n, inner, device=bench.device).to(bench.dtype) for n in (rows, columns))
    out = a @ b.T
    flops = 2 * inner * out.numel()
    # About as long as a trainer's round.
    repeats = math.ceil((4e13 if on_gpu else 1e12 / bench.dtype.itemsize) * (width / 512) ** 2 / flops)
    return lambda _: sum(2 * inner * torch.mm(a, b.T, out=out).numel() for _ in range(repeats))
