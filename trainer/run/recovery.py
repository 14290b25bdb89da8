"""What keeps a run alive when memory runs out, or float16 overflows."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from pocketmind.dataset.batches import Sample
from pocketmind.errors import RunError
from pocketmind.trainer.config import parse_memory
from pocketmind.trainer.run.divergence import BadStep
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.speed.allocator import is_out_of_memory, release_memory, unless_out_of_memory
from pocketmind.trainer.speed.parallel import OutOfMemory
from pocketmind.trainer.speed.processes import Metrics

MEMORY_CHECK_INTERVAL = 100
Step = Callable[[Run, list[Sample]], Metrics]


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
    meter, before = run.execution.meter, run.last_update.metrics
    try:
        with meter.watch_update(run.optimizer):
            return train_step(run, samples)
    except (RuntimeError, MemoryError) as error:
        reached_optimizer = run.last_update.metrics is not before
        if not (is_out_of_memory(error) and reached_optimizer):
            raise
    _finish_update(run)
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


def _finish_update(run: Run) -> None:
    """The optimizer ran out of memory half-way. Smaller micro-batches would not help; a pause may."""
    run.execution.parallel.stop_if_sharded()
    for pause in range(3):
        message = f"Out of memory in step {run.step}'s update. Trying again."
        run.reporter.event(run.step, "out_of_memory", message)
        release_memory(run.device)
        time.sleep(pause)
        with unless_out_of_memory():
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
