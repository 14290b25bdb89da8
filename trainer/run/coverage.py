"""How much of its data a run sees, in words."""

import math

from pocketmind.dataset.mixing import Mixture
from pocketmind.trainer.config import MOST_PASSES
from pocketmind.trainer.run.state import Run


def data_to_be_seen(run: Run, token_limit: float) -> str:
    """`token_limit` is about what --max_minutes leaves time for."""
    planned = run.total_steps / run.files.steps_per_epoch
    in_time = token_limit / int(run.files.train.lengths.sum())
    if isinstance(run.files.train, Mixture):
        return "\n".join(describe_mixture(run.files.train, min(planned, in_time)))
    if in_time < planned:
        return f"In its time it should see about {_in_words(in_time)}."
    unknown = run.config.max_minutes and token_limit == math.inf
    return f"It will see {'at most ' if unknown else ''}{_in_words(planned)}."


def describe_mixture(mixture: Mixture, epochs: float) -> list[str]:
    rows = list(zip(mixture.names, mixture.parts, mixture.shares, mixture.passes(epochs), strict=True))
    lines = [
        f"Source {name}: {part.token_count():,} tokens, a share of {share:.1%}, {passes:.3g} passes"
        for name, part, share, passes in rows
    ]
    return lines + [
        f"WARNING: {name} will be seen {passes:.3g} times, and past {MOST_PASSES} passes a model mostly "
        "memorises. Lower its weight, add to it, or train for less."
        for name, _, _, passes in rows
        if passes > MOST_PASSES + 0.05
    ]


def data_seen(run: Run) -> str:
    progress, minutes = run.progress, run.config.max_minutes
    epochs, train = progress.step / run.files.steps_per_epoch, run.files.train
    seen = _in_words(epochs)
    if isinstance(train, Mixture):
        seen = f"its sources {', '.join(f'{passes:.3g}' for passes in train.passes(epochs))} times"
    said = f"It saw {seen}, {progress.tokens:,} tokens in all."
    fills_its_time = minutes and not run.config.given & {"epochs", "max_steps"}
    if fills_its_time and progress.step == run.total_steps and run.time_used < 0.95:
        said += (
            f" It ended after {progress.elapsed / 60:.1f} of its {minutes:g} minutes, since past "
            f"{MOST_PASSES} passes a model mostly memorises. Add data, or give --epochs."
        )
    return said


def _in_words(passes: float) -> str:
    if passes < 0.995:
        return f"{100 * passes:.2g}% of the data"
    return "all of the data once" if passes < 1.005 else f"the data {passes:.3g} times"
