"""The speed table in one command, as Markdown, on text that it makes up: nothing is downloaded."""

import argparse
import json
import random
import string
import tempfile
from pathlib import Path
from typing import Any

from pocketmind.scripts.benchmarks import decoding, speed
from pocketmind.trainer.cli.command import Parser


def add_flags(parser: Parser) -> None:
    decoding.add_flags(parser)
    parser.set_defaults(rounds=3, sft_path=None)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        args.data_path, args.tokenizer_path = [str(_made_up_text(Path(folder) / "text.jsonl"))], None
        return speed.measure(args)


def _made_up_text(path: Path) -> Path:
    """Speed depends only on the texts' lengths. These average about 245 tokens, a word being about one."""
    draw = random.Random(0)
    words = [a + b + c for a in string.ascii_lowercase for b in string.ascii_lowercase for c in "aeiouytsn"]
    lengths = (min(510, max(8, int(draw.lognormvariate(5.4, 0.5)))) for _ in range(2048))
    lines = (json.dumps({"text": " ".join(draw.choices(words, k=length))}) + "\n" for length in lengths)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def show(result: dict[str, Any]) -> str:
    lines = [
        f"{result['machine']}; training in {result['dtype']}, decoding in {result['decoding_dtype']}",
        "",
    ]
    lines += ["| Contender | Tokens/s | Ours is |", "|---|--:|--:|"]
    for row in result["rows"]:
        lead = f"{row['ours_is']:.2f}x ({row['lowest']:.2f}-{row['highest']:.2f})" if "ours_is" in row else ""
        lines.append(f"| {row['contender']} | {row['tokens_per_s']:,.0f} | {lead} |")
    of_card = f", and {result['mfu']:.0%} of the card's stated peak" if "mfu" in result else ""
    limit = f"{result['share_of_peak']:.0%} of the measured matmul rate"
    return "\n".join([*lines, "", f"Ours trains at {result['tflops']:.3g} TFLOP/s: {limit}{of_card}."])
