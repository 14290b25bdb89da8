"""MiniMind's other ways to choose weights, which its chat script and its server share."""

import argparse

from pocketmind.errors import InputError
from pocketmind.trainer.cli.command import Parser

MODEL_MODES = ("pretrain", "full_sft", "rlhf", "reason", "ppo_actor", "grpo")  # MiniMind2's --model_mode


def add_minimind_flags(parser: Parser) -> None:
    add, modes = parser.add_argument, ", ".join(MODEL_MODES)
    add("--model_mode", type=int, choices=range(len(MODEL_MODES)), help=f"--weight by number: {modes}")
    add("--load", type=int, choices=(0, 1), help="1 is --weight MiniMind2, a transformers folder")
    add("--load_from", help="a transformers folder; `model` means --weight")


def apply_minimind_flags(args: argparse.Namespace) -> None:
    """Set `args.weight` to what those flags ask for."""
    if args.load_from and args.load_from.replace("\\", "/").strip("./") != "model":
        args.weight = args.load_from
    elif args.load == 1:
        args.weight = "MiniMind2"
    elif args.model_mode is not None:
        if args.weight not in ("full_sft", MODEL_MODES[args.model_mode]):  # the first is the default
            raise InputError("--model_mode and --weight both choose the weights. Give one of them.")
        args.weight = MODEL_MODES[args.model_mode]
        if args.weight == "rlhf" and not any(args.out_dir.glob("rlhf_*.pth")):
            args.weight = "dpo"  # our name for that stage
