"""What each part of the fast recipe contributes, and whether the settings that it derives are the best."""

import argparse
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from pocketmind.console import say
from pocketmind.scripts.benchmarks.harness import Bench, choose, open_bench
from pocketmind.scripts.benchmarks.trials import Trial, add_trial_flags, common_flags, worker_pool
from pocketmind.trainer.cli.command import Parser


@dataclass(frozen=True)
class Variant:
    """More flags, and multiples of what the recipe derives."""

    flags: tuple[object, ...] = ()
    lr: float = 1
    adamw_lr: float = 1
    batch: float = 1


VARIANTS = {
    "as derived": Variant(),
    "another seed": Variant(("--seed", 1000)),
    "AdamW alone": Variant(("--optimizer", "adamw")),
    "cosine schedule": Variant(("--schedule", "cosine")),
    "normal initial weights": Variant(("--zero_init", 0)),
    "final gains at 1": Variant(("--final_gain", 0)),
    "AdamW's beta1 at 0.9": Variant(("--adam_beta1", 0.9)),
    "rates / 2": Variant(lr=0.5, adamw_lr=0.5),
    "rates x 2": Variant(lr=2, adamw_lr=2),
    "Muon's alone x 2": Variant(lr=2),
    "batch / 2": Variant(batch=0.5),
    "batch x 2": Variant(batch=2),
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
    variant = VARIANTS[name]
    trial = replace(trial, flags=(*trial.flags, *variant.flags), batch_scale=variant.batch)
    derived = trial.derived(bench)
    assert derived.learning_rate is not None
    rates: list[object] = ["--learning_rate", derived.learning_rate * variant.lr]
    if derived.adamw_learning_rate:
        rates += ["--adamw_learning_rate", derived.adamw_learning_rate * variant.adamw_lr]
    return replace(trial, flags=(*trial.flags, *rates)).run(bench)[0]
