"""What keeps a run alive when its loss blows up: skip a lone bad step, and roll back after several."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pocketmind.dataset.batches import Sample
from pocketmind.errors import RunError
from pocketmind.trainer.run.checkpoints import restore_tensors, wait_for_writer
from pocketmind.trainer.run.state import Diverged, Run
from pocketmind.trainer.run.stored import read_progress
from pocketmind.trainer.speed.processes import Metrics

SKIPS_THAT_MEAN_DIVERGENCE = 3  # within SKIP_WINDOW steps
SKIP_WINDOW = 20
MOST_ROLLBACKS = 3


class DivergedForGood(RunError):
    """Rolling back has not helped."""


def is_finite(metrics: Metrics) -> bool:
    return math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])


def is_spike(run: Run, loss: float, samples: Sequence[Sample]) -> bool:
    """Whether the loss is further above the usual than any choice of samples could explain.

    A mean's noise falls with the root of its size. One sample gets 26 nats of room, and 256 get 3.5.
    """
    usual = run.progress.usual_loss
    if usual is None:
        return not math.isfinite(loss)
    weights = [sample.n_targets if run.stage.per_token else 1 for sample in samples]
    size = sum(weights) ** 2 / max(1, sum(w * w for w in weights))  # a long sample outweighs the rest
    if run.config.curriculum:  # sorted, a step's samples may all be alike, and all unlike those before
        size = 1
    return not loss <= usual + run.stage.loss_noise * (2 + 24 / math.sqrt(max(1, size)))  # a NaN is one too


def is_sound(run: Run, metrics: Metrics, samples: Sequence[Sample]) -> bool:
    return is_finite(metrics) and not is_spike(run, metrics["loss"], samples)


def check_step(run: Run, metrics: Metrics, samples: list[Sample]) -> bool:
    """Whether the step was sound, and so updated the weights. Too many that were not raise Diverged."""
    progress, step, loss = run.progress, run.progress.step, metrics["loss"]
    usual = progress.usual_loss
    if is_sound(run, metrics, samples):
        # It cannot climb past the loss of guessing, so a slow blow-up does not come to seem usual.
        mean = loss if usual is None else min(0.9 * usual + 0.1 * loss, max(usual, _loss_of_guessing(run)))
        progress.usual_loss, run.last_learned = mean, samples
        return True
    progress.skipped += 1
    progress.recent_skips = [earlier for earlier in progress.recent_skips if step - earlier < SKIP_WINDOW]
    progress.recent_skips.append(step)
    fault = (
        f"had a loss of {loss:,.1f}, where {usual:.2f} is usual" if is_finite(metrics) else "was not finite"
    )
    message = f"Step {step} {fault}, and was skipped ({progress.skipped} so far). The weights are untouched."
    run.reporter.event(step, "skipped", message)
    if len(progress.recent_skips) >= min(SKIPS_THAT_MEAN_DIVERGENCE, run.total_steps):
        raise Diverged
    return False


def roll_back(run: Run) -> None:
    """Return to the last checkpoint, and go on at half the learning rate."""
    now = run.progress
    wait_for_writer(run)
    # Weights can be finite and still ruined. If the newest did not help, try the one before.
    stored = run.processes.from_main(lambda: run.folder.load(older=now.rollbacks_unsaved > 0))
    assert stored is not None  # every run saves at step 0
    if now.rollbacks_unsaved >= MOST_ROLLBACKS:
        assert run.config.learning_rate is not None
        raise DivergedForGood(
            f"Training diverged at step {now.step}, again after {MOST_ROLLBACKS} rollbacks to lower learning "
            f"rates. The checkpoint of step {now.furthest_saved} is intact. Try a --learning_rate far below "
            f"{run.config.learning_rate:g}, or leave that flag out, or try --dtype float32; with a new "
            "--save_weight or with --restart."
        )
    restore_tensors(run, stored)
    run.last_learned = []
    run.progress = replace(
        read_progress(stored["progress"]),
        finished=False,  # the checkpoint may be from before --extend
        extended=now.extended,
        elapsed=now.elapsed,
        first_val_loss=now.first_val_loss,
        skipped=now.skipped,
        recent_skips=[],
        furthest_saved=now.furthest_saved,
        rollbacks=now.rollbacks + 1,
        rollbacks_unsaved=now.rollbacks_unsaved + 1,
    )
    run.reporter.forget_after(run.progress.step)
    message = (
        f"Training diverged at step {now.step}. Rolled back to step {run.progress.step}, with the learning "
        f"rate at {0.5**run.progress.rollbacks:g} of its setting."
    )
    run.reporter.event(now.step, "rollback", message)


def _loss_of_guessing(run: Run) -> float:
    return math.log(run.model.config.vocab_size)
