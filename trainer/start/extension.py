"""--extend: the same run, to a larger total.

A step's samples follow from its number, so it goes on with those that it has not seen. The learning
rate warms up again, from where it was to where the longer schedule has it.
"""

import math
from dataclasses import replace
from typing import Any

from pocketmind.errors import InputError
from pocketmind.trainer.config import LENGTH_SETTINGS, TrainConfig
from pocketmind.trainer.optimizers import lr_schedule
from pocketmind.trainer.run.best import keep_if_best
from pocketmind.trainer.run.state import Run


def with_length_of(config: TrainConfig, identity: dict[str, Any]) -> TrainConfig:
    return replace(config, **{name: identity[name] for name in LENGTH_SETTINGS})


def _total_steps(config: TrainConfig, steps_per_epoch: int) -> int:
    return config.max_steps or config.epochs * steps_per_epoch


def check_longer(config: TrainConfig, stored: dict[str, Any], steps_per_epoch: int) -> None:
    before, progress = with_length_of(config, stored["identity"]), stored["progress"]
    old_steps, steps = (_total_steps(c, steps_per_epoch) for c in (before, config))
    old_minutes, minutes = (c.max_minutes or math.inf for c in (before, config))
    has_room = steps > progress["step"] and 60 * minutes > progress["elapsed"]
    if not has_room or not (
        steps > old_steps or minutes > old_minutes or before.max_minutes and minutes == math.inf
    ):
        planned = f"{old_steps:,} steps" + (f" or {old_minutes:g} minutes" if before.max_minutes else "")
        raise InputError(
            f"--extend needs a larger total. This run was planned for {planned}, and has taken "
            f"{progress['step']:,} steps in {progress['elapsed'] / 60:.1f} minutes. Give --max_steps, "
            "--epochs or --max_minutes as the new total, which counts what is already done."
        )


def extend(run: Run, before: TrainConfig) -> None:
    """`run` has the new length, and the old checkpoint's progress."""
    progress, was_finished = run.progress, run.progress.finished
    time_used = progress.elapsed / (60 * (before.max_minutes or math.inf))
    lr = lr_schedule(before, progress.step, _total_steps(before, run.files.steps_per_epoch), time_used)
    progress.extended = progress.step, min(lr, run.lr_ceiling)
    progress.finished, progress.validations_without_gain = False, 0
    if was_finished and progress.val_loss is not None:  # the loss will rise before it falls
        keep_if_best(run, progress.val_loss)


def spare_the_embeddings(run: Run) -> None:
    """Beside Muon, AdamW's rate is high, to move new embeddings fast. It would scatter those that a decay
    has settled, so it comes back to only 0.6 of itself after a whole decay, and to more after a part."""
    if run.progress.extended is None or run.config.optimizer != "muon":
        return
    step, fraction = run.progress.extended
    if step >= (run.config.warmup_steps or 0):  # before that, the rate was low with nothing settled
        *models, critics = run.optimizer.adamw_peak_lrs
        run.optimizer.adamw_peak_lrs = [lr * (1 - 0.4 * (1 - fraction)) for lr in models] + [critics]
