"""Real (non-padding) tokens a second, in training and decoding, against transformers."""

import argparse
import gc
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from dataset.batches import Batch, Sample, collate_fn
from dataset.encoding import CONVERSATIONS, DOCUMENTS, Encoder
from dataset.fitting import FittedCorpus
from model.chat import MINIMIND2
from model.config import PRESETS, LMConfig
from model.generation.generator import Generator
from model.generation.sampling import Sampling
from model.hardware import has_native_bfloat16, inference_dtype
from model.loading import LoadedModel
from model.transformer import Transformer
from scripts.benchmarks.contenders import Ours, Peer, Trainer, llama, on_steps
from scripts.benchmarks.harness import Bench, open_bench
from scripts.benchmarks.turns import Rounds, Work, take_short_turns, take_turns
from trainer.cli.command import Parser
from trainer.config import TrainConfig
from trainer.speed.allocator import keep_freed_memory
from trainer.speed.plan import Plan, fastest_plan, flops_per_token

PROMPT = list(range(3, 35))
NEW_TOKENS = 96


def add_flags(parser: Parser) -> None:
    parser.add_argument("--sft_path", nargs="+", help="conversations, to measure SFT too")
    parser.add_argument("--preset", default="small", choices=list(PRESETS)[:3], help="the shape")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each contender")
    parser.add_switch("--use_compile", default=True, help="compile ours and the packed peer")
    parser.add_switch("--decoding_only", help="skip training")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    parts = [] if args.decoding_only else [_pretraining, _sft] if args.sft_path else [_pretraining]
    result: dict[str, Any] = {"rows": []}
    with open_bench(args) as bench:
        shape = LMConfig(bench.tokenizer.vocab_size, **PRESETS[args.preset])
        for part in [*parts, _decoding]:
            found = part(bench, shape, args)
            result = {**result, **found, "rows": result["rows"] + found["rows"]}
            gc.collect()
    return result


def _pretraining(bench: Bench, shape: LMConfig, args: argparse.Namespace) -> dict[str, Any]:
    text, plan = bench.samples(args.data_path), _plan(bench, args)
    rows = _peer_rows(bench)
    trainers: dict[str, Callable[[], Trainer]] = {
        "ours": _ours(bench, args),
        "padded": partial(Peer, bench, shape, "padded", rows),
        "peer, grouped": partial(Peer, bench, shape, "grouped", rows if bench.device.type == "cuda" else 2),
        "peer, packed": partial(Peer, bench, shape, "packed", rows, compiled=args.use_compile),
    }
    makers = {
        name: partial(_on_file, make, bench, args.data_path, DOCUMENTS) for name, make in trainers.items()
    }
    limits = {name: partial(_matmuls, bench, name) for name in ("square", "wide")}
    rates = take_short_turns(makers | limits, args.rounds, bench.device)

    def fastest(*names: str) -> Rounds:
        return max((rates[name] for name in names), key=lambda found: found.median)

    ours, peak = rates["ours"], fastest(*limits)
    return {
        "rows": _rows({name: rates[name] for name in trainers}),
        "dtype": bench.dtype_name,
        "ours_over_padded": (ours / rates["padded"]).median,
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
    return {"rows": _rows(rates), "sft_over_padded": (rates["SFT, ours"] / rates["SFT, padded"]).median}


def _ours(bench: Bench, args: argparse.Namespace) -> Callable[[], Trainer]:
    return partial(Ours, bench, "--preset", args.preset, "--use_compile", args.use_compile)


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
    """For one token. Attention counts only the pairs that are causal and inside one sample."""
    lengths = samples.lengths.astype(float)
    return flops_per_token(shape) + 6 * shape.n_layers * shape.d_model * float(
        lengths @ lengths / lengths.sum()
    )


def _matmuls(bench: Bench, kind: str) -> Work:
    """The limit: large matmuls and nothing else. The faster of two shapes counts."""
    on_gpu = bench.device.type == "cuda"
    rows = 8192 if on_gpu else 2048
    inner, columns = (rows, rows) if kind == "square" else (512, 2816)
    if not on_gpu:
        keep_freed_memory()
    a, b = (torch.randn(n, inner, device=bench.device).to(bench.dtype) for n in (rows, columns))
    out = a @ b.T
    flops = 2 * inner * out.numel()
    repeats = math.ceil((4e13 if on_gpu else 1e12 / bench.dtype.itemsize) / flops)  # a second or two
    return lambda _: sum(2 * inner * torch.mm(a, b.T, out=out).numel() for _ in range(repeats))


def _decoding(bench: Bench, shape: LMConfig, args: argparse.Namespace) -> dict[str, Any]:
    dtype = inference_dtype(args.dtype, bench.device.type, has_native_bfloat16(bench.device))
    contenders = {
        "decoding, ours": _our_decoding(bench, shape, dtype, 1),
        "decoding, transformers": _their_decoding(bench, shape, dtype),
        "decoding, ours x8": _our_decoding(bench, shape, dtype, 8),
    }
    # Whole turns: one stream's speed depends on what the cache holds, which short turns would disturb.
    rates = take_turns(contenders, args.rounds, bench.device)
    return {
        "rows": _rows(rates),
        "decoding_dtype": str(dtype).removeprefix("torch."),
        "decoding_over_transformers": (rates["decoding, ours"] / rates["decoding, transformers"]).median,
    }


def _our_decoding(bench: Bench, shape: LMConfig, dtype: torch.dtype, streams: int) -> Work:
    loaded = LoadedModel(Transformer(shape).to(bench.device, dtype).eval(), bench.tokenizer, MINIMIND2)
    generator = Generator(loaded, streams, len(PROMPT) + NEW_TOKENS)
    greedy = Sampling(NEW_TOKENS, temperature=0, stop_loops=False)

    def run(_: int) -> float:
        replies = [generator.start(PROMPT, greedy) for _ in range(streams)]
        while generator.active:
            generator.step()
        return sum(len(reply.tokens) for reply in replies)

    return run


def _their_decoding(bench: Bench, shape: LMConfig, dtype: torch.dtype) -> Work:
    model, ids = llama(shape, bench.device).to(dtype).eval(), torch.tensor([PROMPT], device=bench.device)
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return lambda _: (
        model.generate(ids, attention_mask=torch.ones_like(ids), **settings).shape[1] - len(PROMPT)
    )


def _rows(rates: dict[str, Rounds]) -> list[dict[str, Any]]:
    """The first contender is ours. `lowest` and `highest` are the range of its lead over the rounds."""
    ours, rows = next(iter(rates.values())), []
    for name, found in rates.items():
        lead = ours / found
        rows.append({"contender": name, "tokens_per_s": found.median, "spread": found.spread})
        if found is not ours and lead.values:  # on short samples, the packed peer may never fill a batch
            rows[-1] |= {"ours_is": lead.median, "lowest": min(lead.values), "highest": max(lead.values)}
    return rows
