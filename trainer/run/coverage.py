"""How much of its data a run sees, in words."""

import math

from trainer.config import MOST_PASSES
from trainer.run.state import Run


def data_to_be_seen(run: Run, token_limit: float) -> str:
    """`token_limit` is about what --max_minutes leaves time for."""
    planned = run.total_steps / run.files.steps_per_epoch
    in_time = token_limit / int(run.files.train.lengths.sum())
    if in_time < planned:
        return f"In its time it should see about {_in_words(in_time)}."
    unknown = run.config.max_minutes and token_limit == math.inf
    return f"It will see {'at most ' if unknown else ''}{_in_words(planned)}."


def data_seen(run: Run) -> str:
    progress, minutes = run.progress, run.config.max_minutes
    said = (
        f"It saw {_in_words(progress.step / run.files.steps_per_epoch)}, {progress.tokens:,} tokens in all."
    )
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
