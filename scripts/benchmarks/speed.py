"""Real (non-padding) tokens a second, in training and decoding, against transformers."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from dataset.encoding import CONVERSATIONS
from dataset.samples import Samples
from model.chat import MINIMIND2
from model.config import PRESETS, LMConfig
from model.generation import Generator
from model.hardware import has_native_bfloat16, inference_dtype
from model.loading import LoadedModel
from model.sampling import Sampling
from model.transformer import Transformer
from scripts.benchmarks.contenders import Ours, Peer, Trainer, llama, on_steps
from scripts.benchmarks.harness import Bench, open_bench, take_turns
from trainer.command import Parser
from trainer.config import TrainConfig
from trainer.plan import fastest_plan, flops_per_token

NEW_TOKENS = 96


def add_flags(parser: Parser) -> None:
    parser.add_argument("--sft_path", nargs="+", help="conversations, to measure SFT too")
    parser.add_argument("--preset", default="small", choices=list(PRESETS)[:3], help="the shape")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each contender")
    parser.add_switch("--use_compile", default=True, help="compile ours and the packed peer")
    parser.add_switch("--decoding_only", help="skip training")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with open_bench(args) as bench:
        shape = LMConfig(bench.tokenizer.vocab_size, **PRESETS[args.preset])
        result = {"rows": []} if args.decoding_only else _training(bench, shape, args)
        decoding = _decoding(bench, shape, args)
        return {**result, **decoding, "rows": result["rows"] + decoding["rows"]}


def _training(bench: Bench, shape: LMConfig, args: argparse.Namespace) -> dict[str, Any]:
    text, device = bench.samples(args.data_path), bench.device
    rows = 32 if device.type == "cuda" else 4  # MiniMind's batch; a CPU is faster with a small one
    ours = Ours(bench, shape, fastest_plan(TrainConfig(use_compile=args.use_compile), device.type, 512, 0))
    padded = Peer(bench, shape, "padded", rows)
    trainers: dict[str, Trainer] = {"ours": ours, "padded": padded}
    trainers["peer, grouped"] = Peer(bench, shape, "grouped", rows if device.type == "cuda" else 2)
    trainers["peer, packed"] = Peer(bench, shape, "packed", rows, compiled=args.use_compile)
    contenders = {name: on_steps(trainer, text, device) for name, trainer in trainers.items()}
    if args.sft_path:
        chats = bench.samples(args.sft_path, CONVERSATIONS)
        contenders |= {
            "SFT, ours": on_steps(ours, chats, device),
            "SFT, padded": on_steps(padded, chats, device),
        }
    limits = _products(bench)
    found = take_turns(contenders | limits, args.rounds, device)

    rate = {name: figures["median"] for name, figures in found.items()}
    peak = max(rate[name] for name in limits)
    result = {
        "rows": _rows({name: found[name] for name in contenders}),
        "dtype": bench.dtype_name,
        "ours_over_padded": rate["ours"] / rate["padded"],
        "ours_over_best_peer": rate["ours"] / max(rate["peer, grouped"], rate["peer, packed"]),
        "matrix_product_gflops": peak / 1e9,
        "share_of_peak": rate["ours"] * _useful_flops(shape, text) / peak,
        "padding": ours.filler / ours.positions,
    }
    return result | ({"sft_over_padded": rate["SFT, ours"] / rate["SFT, padded"]} if args.sft_path else {})


def _useful_flops(shape: LMConfig, samples: Samples) -> float:
    """For one token. Attention counts only the pairs that are causal and inside one sample."""
    lengths = samples.lengths.astype(float)
    return flops_per_token(shape) + 6 * shape.n_layers * shape.d_model * float(
        lengths @ lengths / lengths.sum()
    )


def _products(bench: Bench) -> dict[str, Callable[[int], float]]:
    """The limit: large matrix products and nothing else. The faster of two shapes counts."""

    def product(rows: int, inner: int, columns: int, repeats: int) -> Callable[[int], float]:
        a, b = (torch.randn(n, inner, device=bench.device).to(bench.dtype) for n in (rows, columns))
        out = a @ b.T
        return lambda _: sum(2 * inner * torch.mm(a, b.T, out=out).numel() for _ in range(repeats))

    size, repeats = (8192, 40) if bench.device.type == "cuda" else (2048, 6)
    return {"square": product(size, size, size, repeats), "wide": product(size, 512, 2816, 3 * repeats)}


def _decoding(bench: Bench, shape: LMConfig, args: argparse.Namespace) -> dict[str, Any]:
    device, prompt = bench.device, list(range(3, 35))
    dtype = inference_dtype(args.dtype, device.type, has_native_bfloat16(device))
    theirs = llama(shape, device).to(dtype).eval()
    loaded = LoadedModel(Transformer(shape).to(device, dtype).eval(), bench.tokenizer, MINIMIND2)
    greedy = Sampling(NEW_TOKENS, temperature=0, stop_loops=False)

    def ours(streams: int) -> Callable[[int], float]:
        generator = Generator(loaded, streams, len(prompt) + NEW_TOKENS)

        def run(_: int) -> float:
            replies = [generator.start(prompt, greedy) for _ in range(streams)]
            while generator.active:
                generator.step()
            return sum(len(reply.tokens) for reply in replies)

        return run

    def transformers(_: int) -> float:
        ids = torch.tensor([prompt], device=device)
        settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return int(theirs.generate(ids, attention_mask=torch.ones_like(ids), **settings).shape[1]) - len(
            prompt
        )

    contenders = {
        "decoding, ours": ours(1),
        "decoding, transformers": transformers,
        "decoding, ours x8": ours(8),
    }
    found = take_turns(contenders, args.rounds, device)
    return {
        "rows": _rows(found),
        "decoding_dtype": str(dtype).removeprefix("torch."),
        "decoding_over_transformers": found["decoding, ours"]["median"]
        / found["decoding, transformers"]["median"],
    }


def _rows(found: dict[str, dict[str, float]]) -> list[dict[str, Any]]:
    return [
        {"contender": name, "tokens_per_s": f["median"], "spread": f["spread"]} for name, f in found.items()
    ]
