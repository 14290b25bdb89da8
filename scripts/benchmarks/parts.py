"""What each speed-up contributes: our step against the same step with one thing changed."""

import argparse
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pocketmind.console import say
from pocketmind.model.config import PRESETS, LMConfig
from pocketmind.scripts.benchmarks.contenders import Ours, on_steps
from pocketmind.scripts.benchmarks.harness import Bench, choose, open_bench
from pocketmind.scripts.benchmarks.turns import Work, take_short_turns
from pocketmind.trainer.cli.command import Parser
from pocketmind.trainer.run.state import Run


@dataclass
class Variant:
    flags: tuple[object, ...] = ()
    change: Callable[[Run], None] | None = None  # made to the run once it is ready
    environment: dict[str, str] = field(default_factory=dict)
    attention: SDPBackend | None = None
    cpu_only: bool = False


def _plain_linears(run: Run) -> None:
    """Only our own Linear layers are joined into one matmul."""
    for name, ours in run.model.hidden_linears().items():
        plain = nn.Linear(ours.in_features, ours.out_features, bias=False)
        plain.weight = ours.weight
        run.model.set_submodule(name, plain)


def _whole_logits(run: Run) -> None:
    run.model.lm_head.chunk_rows = run.execution.plan.token_budget


def _scale_micro_batch(factor: float, run: Run) -> None:
    run.execution.follow(
        replace(run.execution.plan, token_budget=int(run.execution.plan.token_budget * factor))
    )


_MOE = LMConfig(**PRESETS["moe"])
_ACTIVE_FFN = _MOE.ffn_dim * (_MOE.active_experts + _MOE.shared_experts)
VARIANTS = {
    "default": Variant(),
    "not compiled": Variant(("--use_compile", 0)),
    "separate QKV and gate/up": Variant(change=_plain_linears),
    "whole logits": Variant(change=_whole_logits),
    "torch's fused attention": Variant(attention=SDPBackend.FLASH_ATTENTION, cpu_only=True),
    "default allocator": Variant(environment={"GLIBC_TUNABLES": ""}, cpu_only=True),
    "micro-batch / 2": Variant(change=partial(_scale_micro_batch, 0.5)),
    "micro-batch x 2": Variant(change=partial(_scale_micro_batch, 2)),
    "Muon": Variant(("--optimizer", "muon")),
    "MoE": Variant(("--preset", "moe")),
    "dense twin": Variant(("--preset", "moe", "--use_moe", 0, "--ffn_dim", _ACTIVE_FFN)),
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
    os.environ.update(variant.environment)  # on a CPU, each variant has a process of its own
    ours = Ours(bench, "--preset", args.preset, "--use_compile", args.use_compile, *variant.flags)
    if variant.change:
        variant.change(ours.run)
    steps = on_steps(ours, bench.samples(args.data_path), bench.device)

    def work(index: int) -> float:
        with sdpa_kernel(variant.attention) if variant.attention else nullcontext():
            return steps(index)

    return work
