"""Kill a run at random moments, start it again each time, and compare with an undisturbed run."""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from pocketmind.console import say
from pocketmind.errors import RunError
from pocketmind.model.loading import read_weights
from pocketmind.scripts.benchmarks.harness import open_bench
from pocketmind.trainer.cli.command import ROOT, Parser


def add_flags(parser: Parser) -> None:
    parser.add_argument("--kills", type=int, default=50, help="how many times to send SIGKILL")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with open_bench(args) as bench:
        command = [sys.executable, str(ROOT / "trainer/train_pretrain.py"), "--out_dir", str(bench.folder)]
        command += ["--data_path", *args.data_path, "--device", "cpu", "--recipe", "fast", "--dropout", "0.1"]
        command += ["--d_model", "64", "--n_layers", "2", "--batch_size", "2", "--max_seq_len", "64"]
        # A save at every step, so that many kills land inside a write.
        command += ["--max_steps", str(12 * args.kills), "--save_interval", "1", "--log_interval", "1"]
        subprocess.run([*command, "--save_weight", "calm"], check=True, capture_output=True)

        draw, rows = random.Random(0), []
        for kill in range(args.kills):
            with subprocess.Popen([*command, "--save_weight", "killed"], stderr=subprocess.PIPE) as run:
                assert run.stderr is not None
                # One in five while it starts up or resumes; the others a few steps in.
                lines = (line for line in run.stderr if line.startswith(b"step " if kill % 5 else b"Device"))
                began, pause = time.perf_counter(), 0.3
                for _ in zip(range(draw.randint(2, 4) if kill % 5 else 1), lines, strict=False):
                    began, pause = time.perf_counter(), min(time.perf_counter() - began, 0.3)
                time.sleep(draw.uniform(0, pause))
                if run.poll() is not None:
                    raise RunError(f"The run ended by itself with {run.returncode}: {run.stderr.read()!r}")
                run.kill()
            rows.append({"kill": kill + 1, "in_a_write": _has_partial_file(bench.folder)})
            say(str(rows[-1]))
        subprocess.run([*command, "--save_weight", "killed"], check=True, capture_output=True)
        calm, killed = (read_weights(bench.folder / f"{name}_64.pth").identity for name in ("calm", "killed"))
    if calm != killed:
        raise RunError(f"The killed run's weights ({killed}) differ from the undisturbed run's ({calm}).")
    return {
        "rows": [
            {"kills": len(rows), "in_a_write": sum(row["in_a_write"] for row in rows), "weights": calm[:16]}
        ],
        "identical": calm == killed,
    }


def _has_partial_file(folder: Path) -> bool:
    return any(folder.rglob(".*.partial"))
