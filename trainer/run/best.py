"""The best held-out loss so far: its weights in best.pth, and --patience."""

import math
from contextlib import suppress

from pocketmind.errors import InputError
from pocketmind.model.weights import read_description
from pocketmind.storage import load_tensors
from pocketmind.trainer.run.checkpoints import save_weights_as
from pocketmind.trainer.run.folder import RunFolder
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.stage import Score


def read_best(folder: RunFolder, score: Score) -> tuple[float, int]:
    """The loss and the step of best.pth. After a kill it may be newer than the checkpoint."""
    with suppress(InputError):
        about = read_description(load_tensors(folder.best_path), folder.best_path)
        if about and (figure := about["origin"].get(f"val_{score.name}")) is not None:
            return score.sign * figure, about["origin"]["step"]
    return math.inf, 0


def note_validation(run: Run, loss: float) -> None:
    progress, patience = run.progress, run.config.patience
    progress.val_loss, progress.val_step = loss, progress.step
    if not progress.step:
        progress.first_val_loss = loss
    if progress.best_val_loss is None or loss < progress.best_val_loss:
        progress.best_val_loss, progress.validations_without_gain = loss, 0
    else:
        progress.validations_without_gain += 1
    if patience and progress.validations_without_gain >= patience and not progress.ending:
        progress.ending = "patience"
        message = f"Ending at step {progress.step}: {patience} validations brought no gain (--patience)."
        run.reporter.event(progress.step, "patience", message)
    if progress.step or run.config.has_base:  # random weights are not worth keeping
        keep_if_best(run, loss)


def keep_if_best(run: Run, loss: float) -> None:
    if loss <= run.saver.best[0]:
        run.saver.best = loss, run.progress.step
        if not run.progress.ending:
            save_weights_as(run, run.folder.best_path)


def end_with_best(run: Run) -> None:
    """As the run finishes: best.pth stays only if the last weights are not the best."""
    (best, step), last, first = run.saver.best, run.progress.val_loss, run.progress.first_val_loss
    if last is None:
        return
    run.saver.wait()
    if last <= best and run.processes.is_main:
        run.folder.best_path.unlink(missing_ok=True)
    score, sign = run.stage.score, run.stage.score.sign
    if run.config.patience and last > best and run.folder.best_path.exists():
        run.reporter.say(
            f"The weights are those of step {step}, the best: held-out {score.name} {sign * best:.3f}."
        )
        last = best
    if last > best + score.margin(best):
        run.reporter.say(
            f"Warning: the held-out {score.name} ended at {sign * last:.3f}, well "
            f"{'above' if sign > 0 else 'below'} its best of {sign * best:.3f} at step {step}. Those weights "
            f"are in {run.folder.best_path}. The usual cause is {score.usual_cause}."
        )
    if first is not None and last >= first:
        figures = f"{sign * first:.3f}, and now {sign * last:.3f}"
        run.reporter.say(f"Warning: on held-out data the model did not beat its start ({figures}).")
