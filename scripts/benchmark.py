"""Speed and memory beside the baselines. Contenders take turns within one run, so read the ratios.

  headline  the speed table as Markdown, with no data needed: on a GPU, start here
  speed     training and decoding against transformers, and against the device's matmul rate
  decoding  decoding alone, also against llama.cpp if llama-bench is on PATH or in LLAMA_CPP_BIN
  rl        a GRPO step against TRL's
  race      time to the same held-out loss as MiniMind's way, on a scale model of its run
  memory    the planner against measured peaks;  budgets: the memory table
  context   loss by position past the trained length, with and without YaRN
  kills     kill a run at random moments, and compare its weights with an undisturbed run's
  data      tokenizing large files;  serving: the server under load

`--suite NAME --help` lists a suite's own flags.
"""

import json
import platform
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.dataset.standard_files import PRETRAIN_FILE, default_file
from pocketmind.errors import InputError
from pocketmind.trainer.cli.command import DTYPES, Parser, home, run_command

SUITES = (
    "headline",
    "speed",
    "decoding",
    "rl",
    "race",
    "memory",
    "budgets",
    "context",
    "kills",
    "data",
    "serving",
)


def main() -> None:
    chooser = Parser(add_help=False)
    chooser.add_argument("--suite", choices=SUITES)
    name = chooser.parse_known_args()[0].suite
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--suite", default="speed", choices=SUITES, metavar="NAME", help="what to measure")
    standard = default_file(home() / "dataset", PRETRAIN_FILE)
    add("--data_path", nargs="+", default=[str(standard)], help="pretraining text")
    add("--tokenizer_path", type=Path, help="without it, one is trained on the text")
    add("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    add("--dtype", default="auto", choices=DTYPES, help="the same for every contender")
    add("--output", type=Path, help="also write the JSON to this file")
    parser.add_switch("--json", help="print JSON instead of a table")
    if name is None and {"-h", "--help"} & set(sys.argv):
        parser.parse_args(["--help"])
    suite = import_module(f"pocketmind.scripts.benchmarks.{name or 'speed'}")
    suite.add_flags(parser)
    args = parser.parse_args()
    if args.output and not args.output.parent.is_dir():
        raise InputError(f"The folder of --output {args.output} does not exist. Make it first.")

    result = {"suite": args.suite, "machine": _machine(args.device), **suite.measure(args)}
    if args.output:
        args.output.write_text(json.dumps(result, indent=1), encoding="utf-8")
    print(json.dumps(result) if args.json else getattr(suite, "show", _table)(result))


def _machine(device_name: str) -> str:
    import torch

    from pocketmind.hardware import pick_device

    device = pick_device(device_name)
    cpu = f"{platform.machine()} {device.type}, {torch.get_num_threads()} threads"
    return (
        f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else cpu}, torch {torch.__version__}"
    )


def _table(result: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        return (
            (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}")
            if isinstance(value, float)
            else str(value)
        )

    columns = list(dict.fromkeys(name for row in result["rows"] for name in row))
    cells = [columns, *([show(row.get(name, "")) for name in columns] for row in result["rows"])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]
    figures = [
        f"{name}: {show(value)}" for name, value in result.items() if not isinstance(value, list | dict)
    ]
    return "\n".join([*lines, "", *figures])


if __name__ == "__main__":
    run_command(main)
