"""--extend: the same run, to a larger total.

A step's samples follow from its number, so it goes on with those that it has not seen. The learning
rate warms up again, from where it was to where the longer schedule has it.
"""

import math
from dataclasses import replace
from typing import Any

from pocketmind.errors import InputError
from pocketmind.trainer.config import LENGTH_SETTINGS, TrainConfig
from pocketmind.trainer.optimizers import Optimizer, lr_schedule
from pocketmind.trainer.run.progress import Progress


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


def extended(
    progress: Progress, config: TrainConfig, identity: dict[str, Any], steps_per_epoch: int
) -> Progress:
    """A checkpoint's progress, ready to go on. `identity` has the length that the run had."""
    before = with_length_of(config, identity)
    time_used = progress.elapsed / (60 * (before.max_minutes or math.inf))
    fraction = lr_schedule(before, progress.step, _total_steps(before, steps_per_epoch), time_used)
    fraction = min(fraction, progress.lr_ceiling(config.warmup_steps))
    goes_on = replace(progress, ending=None, finished=False, validations_without_gain=0)
    return replace(goes_on, extended=(progress.step, fraction))


def spare_the_embeddings(optimizer: Optimizer, config: TrainConfig, progress: Progress) -> None:
    """Beside Muon, AdamW's learning rate is high, to move new embeddings fast. It would scatter those that
    a decay has settled, so it returns to only 0.6 of itself after a whole decay, and to more after a part."""
    if progress.extended is None or config.optimizer != "muon":
        return
    step, fraction = progress.extended
    if step >= (config.warmup_steps or 0):  # before that, it was low with nothing settled
        for group in optimizer.param_groups:
            if group["optimizer"] != "Muon":
                group["peak_lr"] *= 1 - 0.4 * (1 - fraction)
