"""What each speed-up contributes: our step, with one thing changed at a time."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from dataset.steps import Sample
from model.config import PRESETS, LMConfig
from scripts.benchmarks.contenders import Ours, Trainer, on_steps
from scripts.benchmarks.harness import open_bench, take_turns
from trainer.command import Parser
from trainer.config import TrainConfig
from trainer.plan import fastest_plan


def add_flags(parser: Parser) -> None:
    parser.add_argument("--rounds", type=int, default=3, help="timed turns for each variant")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="measure the variants whose names hold one of these"
    )
    parser.add_switch("--use_compile", default=True, help="compile the variants")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with open_bench(args) as bench, torch._dynamo.config.patch(recompile_limit=64):
        shape, device = LMConfig(bench.tokenizer.vocab_size), bench.device
        plan = fastest_plan(TrainConfig(use_compile=args.use_compile), device.type, 512, 0)
        moe = LMConfig(shape.vocab_size, **PRESETS["moe"])
        active = moe.ffn_dim * (moe.active_experts + moe.shared_experts)

        def changed(**changes: Any) -> Ours:
            return Ours(bench, shape, replace(plan, **changes))

        def whole_logits() -> Ours:
            trainer = changed()
            trainer.engine.loss_rows = plan.token_budget
            return trainer

        def separate_products() -> Trainer:
            def apart() -> Any:
                return patch("model.layers.JOIN_PRODUCTS", False)

            with apart():
                trainer = changed()

            def step(samples: Sequence[Sample]) -> int:
                with apart():
                    return trainer(samples)

            return step

        variants: dict[str, Callable[[], Trainer]] = {
            "not compiled": lambda: changed(compiled=False),
            "separate QKV and gate/up": separate_products,
            "whole logits": whole_logits,
            "micro-batch / 2": lambda: changed(token_budget=plan.token_budget // 2),
            "micro-batch x 2": lambda: changed(token_budget=plan.token_budget * 2),
            "Muon": lambda: Ours(bench, shape, plan, "muon"),
            "MoE, 145M": lambda: Ours(bench, moe, plan),
            "dense, as large as the MoE's active part": lambda: Ours(
                bench, replace(moe, use_moe=False, ffn_dim=active), plan
            ),
        }
        chosen = {name: make() for name, make in variants.items() if any(word in name for word in args.only)}
        chosen = {"default": changed(), **chosen}
        text = bench.samples(args.data_path)
        contenders = {name: on_steps(trainer, text, device) for name, trainer in chosen.items()}
        found = take_turns(contenders, args.rounds, device)
    default = found["default"]["median"]
    rows = [
        {
            "variant": name,
            "tokens_per_s": f["median"],
            "spread": f["spread"],
            "over_default": f["median"] / default,
        }
        for name, f in found.items()
    ]
    return {"rows": rows, "dtype": bench.dtype_name}
