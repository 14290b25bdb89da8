"""Time from the command to the end of its first step, once the token cache exists."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pocketmind.scripts.benchmarks.harness import open_bench
from pocketmind.scripts.benchmarks.turns import take_turns
from pocketmind.trainer.cli.command import ROOT, Parser


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--out_dir", type=Path, help="a folder whose cache/ to use; each --data_path is a corpus"
    )
    parser.add_argument("--rounds", type=int, default=3, help="timed starts for each corpus")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with open_bench(args) as bench:
        command = [
            sys.executable,
            str(ROOT / "trainer/train_pretrain.py"),
            "--restart",
            "--save_weight",
            "startup",
        ]
        command += ["--out_dir", str(args.out_dir or bench.folder), "--tokenizer_path", str(bench.folder)]
        # The smallest step, and no compiling, so that neither hides a cost that grows with the corpus.
        command += [
            "--preset",
            "tiny",
            "--batch_size",
            "2",
            "--accumulation_steps",
            "1",
            "--val_fraction",
            "1e-9",
            "--use_compile",
            "0",
        ]

        def start(corpus: str) -> Callable[[int], float]:
            def until_step_1(_: int) -> float:
                flags = ["--device", args.device, "--data_path", corpus]
                with subprocess.Popen(command + flags, stderr=subprocess.PIPE) as run:
                    assert run.stderr is not None
                    stepped = any(line.startswith(b"step 1/") for line in run.stderr)
                    run.kill()
                if not stepped:
                    raise RuntimeError(f"Training did not start: {command + flags}")
                return 1

            return until_step_1

        found = take_turns({corpus: start(corpus) for corpus in args.data_path}, args.rounds, bench.device)
    rows = [
        {"corpus_mb": Path(corpus).stat().st_size / 1e6, "seconds": 1 / f.median, "spread": f.spread}
        for corpus, f in found.items()
    ]
    return {"rows": rows, "last_over_first": rows[-1]["seconds"] / rows[0]["seconds"]}
