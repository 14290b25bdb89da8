"""The memory table: each cell's measured peak under --max_memory, and its speed beside no budget."""

import argparse
import statistics
from typing import Any

from pocketmind.console import say
from pocketmind.scripts.benchmarks.harness import open_bench
from pocketmind.scripts.benchmarks.memory import full_length_run, inference_peak
from pocketmind.trainer.cli.command import Parser

STAGES = ("pretrain", "sft", "lora", "inference")
# preset -> the batch size, and the budget in GB of each stage
TABLE = {
    "small": (32, (0.8, 0.6, 0.3, 0.1)),
    "base": (16, (2.4, 1.8, 0.9, 0.3)),
    "moe": (8, (3.2, 2.5, 1.2, 0.5)),
}


def add_flags(parser: Parser) -> None:
    parser.add_argument("--presets", nargs="+", default=list(TABLE), choices=list(TABLE), help="the rows")
    parser.add_argument("--batch_size", type=int, help="instead of each row's; a CPU runs 4 at once at most")
    parser.add_argument("--steps", type=int, default=4, help="of each run; with 1, only memory is measured")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    rows = []
    with open_bench(args) as bench:
        for preset in args.presets:
            batch, budgets = TABLE[preset]
            batch = args.batch_size or batch
            flags = f"--batch_size {batch} --accumulation_steps 1 --max_steps {args.steps}".split()
            flags += ["--use_compile", "0", "--log_interval", "1"]
            for stage, budget in zip(STAGES, budgets, strict=True):
                row: dict[str, Any] = {"preset": preset, "stage": stage, "budget_mb": 1024 * budget}
                if stage == "inference":
                    row["peak_mb"] = inference_peak(bench, preset, "bfloat16", 512)
                else:
                    fitted = full_length_run(
                        bench, stage, preset, 512, [*flags, "--max_memory", f"{budget}GB"]
                    )
                    row["peak_mb"] = fitted[-1]["peak_memory_mb"]
                    if args.steps > 1:
                        free = full_length_run(bench, stage, preset, 512, flags)
                        row["unlimited_peak_mb"] = free[-1]["peak_memory_mb"]
                        row["speed_over_unlimited"] = _speed(fitted) / _speed(free)
                rows.append(row)
                say(str(row))
    return {
        "rows": rows,
        "dtype": bench.dtype_name,
        "all_fit": all(r["peak_mb"] <= r["budget_mb"] for r in rows),
    }


def _speed(lines: list[dict[str, Any]]) -> float:
    return float(statistics.median(line["tokens_per_s"] for line in lines[1:]))  # the first step warms up
