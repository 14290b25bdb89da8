"""What each part of the fast recipe contributes, and whether the settings that it derives are the best."""

import argparse
from dataclasses import replace
from itertools import product
from typing import Any

from model.console import say
from scripts.benchmarks.harness import Bench, choose, open_bench, with_patches
from scripts.benchmarks.trials import Trial, add_trial_flags, common_flags, worker_pool
from trainer.cli.command import Parser
from trainer.recipes import ADAMW_OVER_MUON, MUON_RATE, STEP_SCALE

# name -> (more flags, and what to patch)
VARIANTS: dict[str, tuple[tuple[object, ...], dict[str, Any]]] = {
    "as derived": ((), {}),
    "another seed": (("--seed", 1000), {}),
    "AdamW alone": (("--optimizer", "adamw"), {}),
    "cosine schedule": (("--schedule", "cosine"), {}),
    "normal initial weights": ((), {"trainer.run.inputs.start_as_identity": lambda model: None}),
    "rates / 2": ((), {"trainer.recipes.MUON_RATE": MUON_RATE / 2}),
    "rates x 2": ((), {"trainer.recipes.MUON_RATE": MUON_RATE * 2}),
    "Muon's alone x 2": (
        (),
        {"trainer.recipes.MUON_RATE": MUON_RATE * 2, "trainer.recipes.ADAMW_OVER_MUON": ADAMW_OVER_MUON / 2},
    ),
    "batch / 2": ((), {"trainer.recipes.STEP_SCALE": STEP_SCALE / 2}),
    "batch x 2": ((), {"trainer.recipes.STEP_SCALE": STEP_SCALE * 2}),
}


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--tokens", type=float, nargs="+", default=[3.3e5], help="training tokens of each run")
    add("--only", nargs="+", default=[""], help="run the variants whose names hold one of these")
    add("--from_weight", help="vary SFT instead: from these weights, on the conversations in --data_path")
    add_trial_flags(parser)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    names = ["as derived", *choose(list(VARIANTS)[1:], args.only)]
    stage, base = ("sft", ("--from_weight", args.from_weight)) if args.from_weight else ("pretrain", ())
    flags, rows, jobs = (*common_flags(args), *base, "--recipe", "fast"), [], {}
    with open_bench(args) as bench, worker_pool(args.workers) as pool:
        for width, tokens in product(args.widths, args.tokens):
            trial = Trial(tuple(args.data_path), width, tokens, flags, stage=stage)
            trial.command(bench)  # tokenizes once, here
            jobs[width, tokens] = {name: pool.submit(_loss, name, trial, bench) for name in names}
        for (width, tokens), losses in jobs.items():
            for name, job in losses.items():
                change = job.result() - losses["as derived"].result()
                size = {"width": width, "tokens": tokens}
                rows.append({**size, "variant": name, "loss": job.result(), "change": change})
                say(str(rows[-1]))
    return {"rows": rows, "dtype": bench.dtype_name}


def _loss(name: str, trial: Trial, bench: Bench) -> float:
    flags, patches = VARIANTS[name]
    return with_patches(patches, replace(trial, flags=(*trial.flags, *flags)).run)(bench)[0]
