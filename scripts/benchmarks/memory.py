"""The planner's figures against the peaks that real runs measure, over a grid of settings."""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pocketmind.console import say
from pocketmind.model.chat import MINIMIND2
from pocketmind.model.config import PRESETS, LMConfig
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.texts import generate_replies
from pocketmind.model.loading import load_model
from pocketmind.model.store.weights import Weights
from pocketmind.model.transformer import Transformer
from pocketmind.scripts.benchmarks.harness import Bench, open_bench
from pocketmind.scripts.plan_memory import plan_memory
from pocketmind.trainer.cli.command import Parser
from pocketmind.trainer.config import MB
from pocketmind.trainer.speed.memory_meter import MemoryMeter

# stage, preset, samples in a batch on a CPU (eight times as many on a GPU), length, other flags
GRID = [
    ("pretrain", "tiny", 4, 512, ""),
    ("pretrain", "tiny", 2, 128, "--dtype float32"),
    ("pretrain", "tiny", 4, 512, "--use_checkpoint block"),
    ("pretrain", "tiny", 2, 512, "--dropout 0.1"),
    ("pretrain", "tiny", 4, 512, "--use_moe 1"),
    ("pretrain", "tiny", 4, 512, "--architecture plus"),
    ("pretrain", "small", 2, 512, ""),
    ("pretrain", "small", 2, 512, "--dtype float32"),
    ("pretrain", "small", 2, 512, "--use_compile 1"),
    ("pretrain", "small", 2, 512, "--use_checkpoint ffn"),
    ("pretrain", "small", 2, 512, "--use_checkpoint block"),
    ("pretrain", "small", 1, 128, "--optimizer muon"),
    ("pretrain", "small", 1, 2048, ""),
    ("pretrain", "base", 1, 512, ""),
    ("pretrain", "moe", 1, 512, ""),
    ("pretrain", "minimind3", 1, 512, ""),
    ("sft", "small", 2, 512, ""),
    ("lora", "small", 2, 512, ""),
    ("lora", "small", 2, 512, "--dtype float32 --lora_targets q_proj v_proj"),
    ("lora", "small", 2, 512, "--use_checkpoint block"),
    ("dpo", "small", 4, 256, ""),
    ("distill", "tiny", 2, 512, ""),
    ("inference", "small", 1, 512, "--dtype bfloat16"),
    ("inference", "base", 1, 512, "--dtype float32"),
]


def add_flags(parser: Parser) -> None:
    parser.add_argument("--presets", nargs="+", default=list(PRESETS), help="keep to these rows")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    rows = []
    with open_bench(args) as bench:
        for stage, preset, batch, length, other in (row for row in GRID if row[1] in args.presets):
            batch *= 8 if bench.device.type == "cuda" and stage != "inference" else 1
            flags = ["--batch_size", str(batch), "--max_seq_len", str(length), *other.split()]
            if stage == "distill":
                flags += ["--from_teacher_weight", str(random_weights(bench, "small"))]
            if stage == "inference":
                measured = inference_peak(bench, preset, other.split()[-1], length)
            else:
                flags += [
                    "--accumulation_steps",
                    "1",
                    "--max_steps",
                    "2" if bench.device.type == "cuda" else "1",
                ]
                measured = full_length_run(bench, stage, preset, length, flags)[-1]["peak_memory_mb"]
            common = ["--device", bench.device.type, "--dtype", bench.dtype_name, "--preset", preset]
            common += ["--stage", stage, "--vocab_size", str(bench.tokenizer.vocab_size)]
            planned = plan_memory(common + flags)[0]["peak_memory_mb"]
            setting = f"{stage} {preset} {batch}x{length} {other}"
            rows.append(
                {
                    "setting": setting,
                    "planned_mb": planned,
                    "measured_mb": measured,
                    "error": planned / measured - 1,
                }
            )
            say(str(rows[-1]))
        worst = max(abs(row["error"]) for row in rows)
    return {"rows": rows, "dtype": bench.dtype_name, "worst_error": worst}


def random_weights(bench: Bench, preset: str) -> Path:
    path = bench.folder / f"random-{preset}.pth"
    if not path.exists():
        model = Transformer(LMConfig(bench.tokenizer.vocab_size, **PRESETS[preset]))
        Weights(model.state_dict(), model.config, bench.tokenizer, MINIMIND2, is_chat=True).save(path)
    return path


def full_length_data(bench: Bench, stage: str, length: int) -> list[str]:
    """Flags for records that fill every position, which is the most that a setting can take."""
    draw = random.Random(0)

    def text() -> str:
        return " ".join(str(draw.randrange(10)) for _ in range(length))

    def chat() -> list[dict[str, str]]:
        return [{"role": "user", "content": "?"}, {"role": "assistant", "content": text()}]

    makers: dict[str, Callable[[], object]] = {
        "pretrain": lambda: {"text": text()},
        "dpo": lambda: {"chosen": chat(), "rejected": chat()},
    }
    make = makers.get(stage, lambda: {"conversations": chat()})
    path = bench.folder / "full.jsonl"
    path.write_text(
        "".join(
            json.dumps(make()) + "\n"
            for _ in range(4 if stage == "dpo" and bench.device.type == "cpu" else 64)
        )
    )
    return [
        "--data_path",
        str(path),
        "--val_fraction",
        "0",
        "--overlong",
        "truncate",
        "--max_seq_len",
        str(length),
    ]


def full_length_run(
    bench: Bench, stage: str, preset: str, length: int, flags: list[str]
) -> list[dict[str, Any]]:
    start = (
        ["--preset", preset] if stage == "pretrain" else ["--from_weight", str(random_weights(bench, preset))]
    )
    return bench.train(stage, "run", *start, *full_length_data(bench, stage, length), *flags)


def inference_peak(bench: Bench, preset: str, dtype: str, length: int) -> float:
    """In MB, for one stream that reads a prompt and answers up to `length` tokens in all."""
    torch.cuda.empty_cache()
    loaded = load_model(random_weights(bench, preset), device=str(bench.device), dtype=dtype)
    meter = MemoryMeter(bench.device, loaded.model.parameters)
    with meter.watch("inference"):
        generate_replies(loaded, [[3] * (length - 4)], Sampling(4))
    return round(meter.peak_bytes() / MB, 1)
