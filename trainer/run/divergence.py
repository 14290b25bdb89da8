"""What keeps a run alive when its loss blows up: skip a lone bad step, and roll back after several."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pocketmind.dataset.batches import Sample
from pocketmind.errors import RunError
from pocketmind.trainer.run.checkpoints import restore_tensors
from pocketmind.trainer.run.state import Diverged, Run
from pocketmind.trainer.speed.processes import Metrics

SKIPS_THAT_MEAN_DIVERGENCE = 3  # within SKIP_WINDOW steps
SKIP_WINDOW = 20
MOST_ROLLBACKS = 3


class DivergedForGood(RunError):
    """Rolling back has not helped."""


class BadStep(Exception):
    """Its loss is a spike, or it or the gradient is not finite. The optimizer has not seen it."""

    def __init__(self, loss: float, grad_norm: float) -> None:
        self.loss, self.grad_norm = loss, grad_norm


def raise_if_unhealthy(run: Run, metrics: Metrics, samples: list[Sample]) -> None:
    if not math.isfinite(metrics["loss"] + metrics["grad_norm"]) or is_spike(run, metrics["loss"], samples):
        raise BadStep(metrics["loss"], metrics["grad_norm"])
    run.last_update.samples, run.last_update.metrics = samples, metrics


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


def skip_step(run: Run, bad: BadStep) -> None:
    """Too many of them raise Diverged."""
    progress, step = run.progress, run.progress.step
    progress.skipped += 1
    progress.recent_skips = [earlier for earlier in progress.recent_skips if step - earlier < SKIP_WINDOW]
    progress.recent_skips.append(step)
    fault = "was not finite"
    if math.isfinite(bad.loss + bad.grad_norm):
        fault = f"had a loss of {bad.loss:,.1f}, where {progress.usual_loss:.2f} is usual"
    message = f"Step {step} {fault}, and was skipped ({progress.skipped} so far). The weights are untouched."
    run.reporter.event(step, "skipped", message)
    if len(progress.recent_skips) >= min(SKIPS_THAT_MEAN_DIVERGENCE, run.total_steps):
        raise Diverged


def roll_back(run: Run) -> None:
    """Return to the last checkpoint, and go on at half the learning rate."""
    now = replace(run.progress)
    run.saver.wait()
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
    run.last_update.samples = []
    vars(run.progress).update(
        stored["progress"],
        ending=None,  # the checkpoint may be from before --extend
        finished=False,
        extended=now.extended,
        elapsed=now.elapsed,
        first_val_loss=now.first_val_loss,
        skipped=now.skipped,
        recent_skips=[],
        furthest_saved=now.furthest_saved,
        rollbacks=now.rollbacks + 1,
        rollbacks_unsaved=now.rollbacks_unsaved + 1,
    )
    run.clock.forget_speed(run.progress)
    run.reporter.forget_after(run.progress.step)
    message = (
        f"Training diverged at step {now.step}. Rolled back to step {run.progress.step}, with the learning "
        f"rate at {0.5**run.progress.rollbacks:g} of its setting."
    )
    run.reporter.event(now.step, "rollback", message)
