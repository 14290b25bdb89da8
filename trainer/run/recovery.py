"""What keeps a run alive when memory runs out, float16 overflows, or the loss blows up.

A step is tried again in less memory, or at a lower loss scale. A lone bad step is skipped. After several,
the run is rolled back.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from torch import Tensor

from pocketmind.allocator import release_memory, unless_out_of_memory
from pocketmind.dataset.batches import Sample
from pocketmind.errors import RunError, is_out_of_memory
from pocketmind.trainer.config import parse_memory
from pocketmind.trainer.distributed.parallel import OutOfMemory
from pocketmind.trainer.distributed.processes import Metrics
from pocketmind.trainer.run.checkpoints import restore_tensors
from pocketmind.trainer.run.state import Diverged as Diverged
from pocketmind.trainer.run.state import Run

MEMORY_CHECK_INTERVAL = 100
Step = Callable[[Run, list[Sample]], Metrics]
SKIPS_THAT_MEAN_DIVERGENCE = 3  # within SKIP_WINDOW steps
SKIP_WINDOW = 20
MOST_ROLLBACKS = 3


def with_recovery(train_step: Step, run: Run, samples: list[Sample]) -> Metrics:
    """Try until the weights are updated. Raises BadStep if the fault is in the loss itself."""
    scaler = run.execution.scaler
    scaler_before: dict[str, float] = {}
    while True:
        try:
            metrics = _attempt(train_step, run, run.execution.plan.fit(samples, run.config.max_seq_len))
        except OutOfMemory as failure:
            _shrink_plan(run, failure.largest, samples)
        except BadStep as fault:
            scaler_before, scale = scaler_before or scaler.state_dict(), scaler.get_scale()
            scaler.update()  # in float16, it halves the loss scale if a gradient has overflowed
            if math.isfinite(fault.grad_norm) or not math.isfinite(fault.loss) or scale <= 1:
                scaler.load_state_dict(scaler_before)  # the scale was not to blame
                raise
        else:
            scaler.update()
            return metrics
        release_memory(run.device)


def _attempt(train_step: Step, run: Run, samples: list[Sample]) -> Metrics:
    meter, before, updated = run.execution.meter, run.last_update.metrics, list[Tensor]()
    with ExitStack() as hooks:
        for part in run.optimizer.parts.values():  # which takes one group at a time
            hook = part.register_step_post_hook(
                lambda part, *_: updated.extend(part.param_groups[0]["params"])
            )
            hooks.enter_context(hook)
        try:
            with meter.watch_update(run.optimizer):
                return train_step(run, samples)
        except (RuntimeError, MemoryError) as error:
            reached_optimizer = run.last_update.metrics is not before
            if not (is_out_of_memory(error) and reached_optimizer):
                raise
        _finish_update(run, updated)
    return run.last_update.metrics


def _shrink_plan(run: Run, largest: int, samples: list[Sample]) -> None:
    # Extras, such as DPO's reference, describe whole sequences.
    before, may_shorten = run.execution.plan, run.stage.per_token and not samples[0].extras
    smaller = before.after_out_of_memory(largest, may_shorten)
    if smaller is None:
        raise RunError(
            f"Out of memory at step {run.step}, even with one sample at a time and activation checkpointing. "
            "The last checkpoint is intact. Free some memory and run the same command again."
        ) from None
    plan, story = smaller
    kind = "shortened" if plan.shortened > before.shortened else "out_of_memory"
    run.reporter.event(run.step, kind, f"Out of memory at step {run.step}: {story}. Redoing the step.")
    run.execution.follow(plan)


def _finish_update(run: Run, updated: list[Tensor]) -> None:
    """The optimizer ran out of memory half-way. Smaller micro-batches would not help; a pause may."""
    run.execution.parallel.stop_if_sharded()
    for pause in range(3):
        message = f"Out of memory in step {run.step}'s update. Trying again."
        run.reporter.event(run.step, "out_of_memory", message)
        release_memory(run.device)
        time.sleep(pause)
        with unless_out_of_memory(), ExitStack() as undo:
            for weight in updated:  # with no gradient, it is not updated twice
                undo.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            run.optimizer.step()
            return
    raise RunError(
        f"Out of memory in the optimizer at step {run.step}. The last checkpoint is intact. Free some "
        "memory and run the same command again."
    )


def check_memory(run: Run) -> None:
    """Now and then: shrink the micro-batch if memory is tight, or go back towards the first plan."""
    config, execution, plan, step = run.config, run.execution, run.execution.plan, run.progress.step
    if step % MEMORY_CHECK_INTERVAL:
        return
    used = execution.meter.used_fraction()
    if config.max_memory and execution.meter.recent_peak > parse_memory(config.max_memory):
        used = 2.0  # the estimate was wrong; the measurement decides
    execution.meter.recent_peak = 0
    used = max(run.processes.gather(used))
    if used > 1:  # and it must not grow back
        execution.first_plan = replace(plan, token_budget=plan.token_budget * 4 // 5, shortened=0)
    adjusted = plan.after_memory_check(
        used, config.memory_threshold, config.max_seq_len, execution.first_plan
    )
    if adjusted != plan:
        change = f"micro-batches now hold up to {adjusted.token_budget} tokens"
        if adjusted.shortened != plan.shortened:
            change = "sequences are whole again"
        elif adjusted.checkpointing != plan.checkpointing:
            change = f"activation checkpointing is {adjusted.checkpointing} again"
        why = "over --max_memory" if used > 1 else f"at {used:.0%}"
        run.reporter.event(step, "memory", f"Memory is {why}: {change}.")
        execution.follow(adjusted)
        release_memory(run.device)


class DivergedForGood(RunError):
    """Rolling back has not helped."""


class BadStep(Exception):
    """Its loss is a spike, or it or the gradient is not finite. The optimizer has not seen it."""

    def __init__(self, loss: float, grad_norm: float) -> None:
        self.loss, self.grad_norm = loss, grad_norm


def raise_if_unhealthy(run: Run, metrics: Metrics, samples: list[Sample]) -> None:
    # Activations that overflow inside a norm come out as zeros. That leaves a guess's loss, and no gradient.
    if metrics["grad_norm"] == 0 and math.isclose(
        metrics["loss"], math.log(run.model.config.vocab_size), rel_tol=1e-5
    ):
        raise BadStep(math.nan, math.nan)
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
