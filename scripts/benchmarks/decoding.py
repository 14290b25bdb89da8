"""Tokens a second in decoding, against transformers, and against llama.cpp where it is installed."""

import argparse
import json
import os
import shutil
import subprocess
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any

import torch

from pocketmind.hardware import has_native_bfloat16, inference_dtype
from pocketmind.model.config import PRESETS
from pocketmind.model.generation.compiled import compile_for_decoding
from pocketmind.model.generation.generator import Generator
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.loading import LoadedModel, load_model
from pocketmind.scripts import convert_model
from pocketmind.scripts.benchmarks.contenders import llama
from pocketmind.scripts.benchmarks.harness import Bench, open_bench
from pocketmind.scripts.benchmarks.memory import random_weights
from pocketmind.scripts.benchmarks.turns import Work, lead_rows, take_turns
from pocketmind.trainer.cli.command import Parser

PROMPT = list(range(3, 35))
NEW_TOKENS = 96


def add_flags(parser: Parser) -> None:
    parser.add_argument("--preset", default="small", choices=list(PRESETS)[:3], help="the shape")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each contender")
    parser.add_switch("--use_compile", default=True, help="compile ours, and the peers that can be")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with open_bench(args) as bench:
        return compare(bench, args)


def compare(bench: Bench, args: argparse.Namespace) -> dict[str, Any]:
    dtype = inference_dtype(args.dtype, bench.device.type, has_native_bfloat16(bench.device))
    path, dtype_name = random_weights(bench, args.preset), str(dtype).removeprefix("torch.")
    usual = load_model(path, device=str(bench.device), dtype=dtype_name)
    contenders = {
        "decoding, ours": _ours(usual, 1),
        "decoding, transformers": _transformers(usual, bench.device, dtype),
        "decoding, ours x8": _ours(usual, 8),
    }
    on_cpu = bench.device.type == "cpu"
    for name, int8, theirs in [("16-bit", False, "f16"), ("int8", True, "q8_0")] if on_cpu else []:
        loaded = load_model(path, device="cpu", dtype="float32" if int8 else "bfloat16", int8=int8)
        contenders[f"decoding, ours {name}"] = _ours(loaded, 1)
        if args.use_compile and (step := compile_for_decoding(loaded.model, slots=1)):
            contenders[f"decoding, ours {name} compiled"] = _ours(replace(loaded, compiled=step), 1)
        if program := shutil.which("llama-bench", path=os.environ.get("LLAMA_CPP_BIN")):
            contenders[f"decoding, llama.cpp {theirs}"] = _llama_cpp(program, path, theirs)
    # Whole turns: one stream's speed depends on what the cache holds, which short turns would disturb.
    rates = take_turns(contenders, args.rounds, bench.device)
    result = {
        "rows": lead_rows(rates),
        "decoding_dtype": dtype_name,
        "decoding_over_transformers": (rates["decoding, ours"] / rates["decoding, transformers"]).median,
    }
    for name, theirs in [("16-bit", "f16"), ("int8", "q8_0")]:
        if peer := rates.get(f"decoding, llama.cpp {theirs}"):
            best = rates.get(f"decoding, ours {name} compiled") or rates[f"decoding, ours {name}"]
            result[f"decoding_over_llama_cpp_{theirs}"] = (best / peer).median
    return result


def _rate_is(tokens_per_s: float, started: float) -> float:
    """The amount of work that gives a turn this rate, for a contender that times only a part of it."""
    return tokens_per_s * (time.perf_counter() - started)


def _ours(loaded: LoadedModel, streams: int) -> Work:
    generator = Generator(loaded, streams, len(PROMPT) + NEW_TOKENS + 1)
    greedy = Sampling(NEW_TOKENS + 1, temperature=0, stop_loops=False)

    def run(_: int) -> float:
        started, replies = time.perf_counter(), generator.start_group(PROMPT, [greedy] * streams)
        prompt_read = time.perf_counter()
        while generator.active:
            generator.step()
        tokens = sum(len(reply.tokens) - 1 for reply in replies)
        return _rate_is(tokens / (time.perf_counter() - prompt_read), started)

    return run


def _transformers(ours: LoadedModel, device: torch.device, dtype: torch.dtype) -> Work:
    model, ids = llama(ours.model.config, device).to(dtype).eval(), torch.tensor([PROMPT], device=device)
    settings = {"max_new_tokens": NEW_TOKENS + 1, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}

    def run(_: int) -> float:
        started, times = time.perf_counter(), []

        def note_time(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            times.append(time.perf_counter())
            return torch.zeros(1, dtype=torch.bool, device=device)

        model.generate(ids, attention_mask=torch.ones_like(ids), stopping_criteria=[note_time], **settings)
        return _rate_is((len(times) - 1) / (times[-1] - times[0]), started)

    return run


def _llama_cpp(program: str, weights: Path, number_format: str) -> Work:
    """By its own clock, which leaves out loading, the prompt and sampling."""
    gguf = weights.parent / number_format / "model.gguf"
    with redirect_stderr(StringIO()), redirect_stdout(StringIO()):
        convert_model.main(
            ["--weight", str(weights), "--to", "gguf", "--quantize", number_format, "--output", str(gguf)]
        )
    line = [program, "-m", gguf, "-p", 0, "-d", len(PROMPT), "-n", NEW_TOKENS, "-r", 1, "-o", "json"]
    line += ["-ngl", 0, "-t", torch.get_num_threads()]

    def run(_: int) -> float:
        started = time.perf_counter()
        (result,) = json.loads(subprocess.run(list(map(str, line)), capture_output=True, check=True).stdout)
        return _rate_is(result["avg_ts"], started)

    return run
