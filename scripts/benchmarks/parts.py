"""What each speed-up contributes: our step against the same step with one thing changed."""

import argparse
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from model.config import PRESETS, LMConfig
from model.console import say
from scripts.benchmarks.contenders import Ours, on_steps
from scripts.benchmarks.harness import Bench, choose, open_bench, with_patches
from scripts.benchmarks.turns import Work, take_short_turns
from trainer.cli.command import Parser
from trainer.config import TrainConfig
from trainer.speed.plan import fastest_plan


@dataclass
class Variant:
    patches: dict[str, Any] = field(default_factory=dict)  # a dotted name -> what stands in for it
    compiled: bool = True
    micro_batch: float = 1  # times the default
    optimizer: str = "adamw"
    shape: dict[str, Any] = field(default_factory=dict)  # changes to the preset
    cpu_only: bool = False


def _one_by_one(x: Any, *layers: Any) -> list[Any]:
    return [layer(x) for layer in layers]


_MOE = LMConfig(**PRESETS["moe"])
_ACTIVE_FFN = _MOE.ffn_dim * (_MOE.active_experts + _MOE.shared_experts)
VARIANTS = {
    "default": Variant(),
    "not compiled": Variant(compiled=False),
    "separate QKV and gate/up": Variant(
        {"model.layers.apply_together": _one_by_one, "model.attention.apply_together": _one_by_one}
    ),
    "whole logits": Variant({"trainer.speed.plan.Plan.loss_rows": lambda plan, *_: plan.token_budget}),
    "torch's fused attention": Variant({"model.kernels.fast_attention.LONGEST_IN_BLOCKS": 0}, cpu_only=True),
    "default allocator": Variant({"trainer.speed.compiling.keep_freed_memory": lambda: None}, cpu_only=True),
    "micro-batch / 2": Variant(micro_batch=0.5),
    "micro-batch x 2": Variant(micro_batch=2),
    "Muon": Variant(optimizer="muon"),
    "MoE": Variant(shape=PRESETS["moe"]),
    "dense twin": Variant(shape={**PRESETS["moe"], "use_moe": False, "ffn_dim": _ACTIVE_FFN}),
}
# Each variant, and what it is compared with.
PAIRS = {name: "default" for name in VARIANTS if name not in ("default", "dense twin")}
PAIRS["MoE"] = "dense twin"


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="timed turns for each side of a pair")
    add("--only", nargs="+", default=[""], help="measure the variants whose names hold one of these")
    add("--preset", default="small", choices=list(PRESETS)[:3], help="the shape")
    parser.add_switch("--use_compile", default=True, help="compile the variants")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    names, rows = choose(list(PAIRS), args.only), []
    with open_bench(args) as bench:
        bench.samples(args.data_path)  # tokenized once, here
        for name in names:
            if bench.device.type == "cpu" or not VARIANTS[name].cpu_only:
                rows.append(_compare(name, PAIRS[name], bench, args))
                say(str(rows[-1]))
    return {"rows": rows, "dtype": bench.dtype_name}


def _compare(name: str, against: str, bench: Bench, args: argparse.Namespace) -> dict[str, Any]:
    makers = {side: partial(_make, side, bench, args) for side in (name, against)}
    rates = take_short_turns(makers, args.rounds, bench.device)
    torch.compiler.reset()  # which allows only a few versions of one function
    ratio = rates[name] / rates[against]
    return {
        "variant": name,
        "against": against,
        "tokens_per_s": rates[name].median,
        "ratio": ratio.median,
        "lowest": min(ratio.values),
        "highest": max(ratio.values),
    }


def _make(name: str, bench: Bench, args: argparse.Namespace) -> Work:
    variant = VARIANTS[name]
    shape = LMConfig(bench.tokenizer.vocab_size, **(variant.shape or PRESETS[args.preset]))
    config = TrainConfig(use_compile=args.use_compile and variant.compiled)
    plan = fastest_plan(config, bench.device.type, 512, 0)
    plan = replace(plan, token_budget=int(plan.token_budget * variant.micro_batch))
    trainer = with_patches(variant.patches, Ours)(bench, shape, plan, variant.optimizer)
    return with_patches(variant.patches, on_steps(trainer, bench.samples(args.data_path), bench.device))
