"""The best held-out loss so far: its weights in best.pth, and --patience."""

import math
from contextlib import suppress

from pocketmind.errors import InputError
from pocketmind.model.weights import read_description
from pocketmind.storage import load_tensors
from pocketmind.trainer.run.checkpoints import save_weights_as, wait_for_writer
from pocketmind.trainer.run.folder import RunFolder
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.start import inputs

_WELL_ABOVE = 0.02  # of the best loss
_WELL_BELOW_REWARD = 0.1


def read_best(folder: RunFolder) -> tuple[float, int]:
    """The loss and the step of best.pth. After a kill it may be newer than the checkpoint."""
    with suppress(InputError):
        about = read_description(load_tensors(folder.best_path), folder.best_path)
        if about and "val_reward" in about["origin"]:
            return -about["origin"]["val_reward"], about["origin"]["step"]
        if about and about["origin"].get("val_loss") is not None:
            return about["origin"]["val_loss"], about["origin"]["step"]
    return math.inf, 0


def note_validation(run: Run, loss: float) -> None:
    progress, patience = run.progress, run.config.patience
    progress.val_loss = loss
    if not progress.step:
        progress.first_val_loss = loss
    if progress.best_val_loss is None or loss < progress.best_val_loss:
        progress.best_val_loss, progress.validations_without_gain = loss, 0
    else:
        progress.validations_without_gain += 1
    if patience and progress.validations_without_gain >= patience and not progress.finished:
        progress.finished = True
        message = f"Ending at step {progress.step}: {patience} validations brought no gain (--patience)."
        run.reporter.event(progress.step, "patience", message)
    if progress.step or inputs.has_base(run.config):  # random weights are not worth keeping
        keep_if_best(run, loss)


def keep_if_best(run: Run, loss: float) -> None:
    if loss <= run.best[0]:
        run.best = loss, run.progress.step
        if not run.progress.finished:
            save_weights_as(run, run.folder.best_path)


def end_with_best(run: Run) -> None:
    """As the run finishes: best.pth stays only if the last weights are not the best."""
    (best, step), last, first = run.best, run.progress.val_loss, run.progress.first_val_loss
    if last is None:
        return
    wait_for_writer(run)
    if last <= best and run.processes.is_main:
        run.folder.best_path.unlink(missing_ok=True)
    sign = -1 if run.stage.is_rl else 1
    if last > best + (_WELL_BELOW_REWARD if run.stage.is_rl else _WELL_ABOVE * best):
        figure, side = ("reward", "below") if run.stage.is_rl else ("loss", "above")
        cause = "too many passes over too little data: use fewer --epochs, or --patience"
        cause = "too high a --learning_rate, or too small a --batch_size" if run.stage.is_rl else cause
        run.reporter.say(
            f"Warning: the held-out {figure} ended at {sign * last:.3f}, well {side} its best of "
            f"{sign * best:.3f} at step {step}. Those weights are in {run.folder.best_path}. The usual cause "
            f"is {cause}."
        )
    if first is not None and last >= first:
        figures = f"{sign * first:.3f}, and now {sign * last:.3f}"
        run.reporter.say(f"Warning: on held-out data the model did not beat its start ({figures}).")
