"""What keeps a run alive when memory runs out, or float16 overflows."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from pocketmind.dataset.batches import Batch
from pocketmind.errors import RunError
from pocketmind.trainer.config import parse_memory
from pocketmind.trainer.run.divergence import is_finite
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.speed.allocator import is_out_of_memory, release_memory
from pocketmind.trainer.speed.processes import Metrics

MEMORY_CHECK_INTERVAL = 100


class OutOfMemoryGuard:
    """Ends a `with` block quietly if memory runs out in it. An exception would hold on to its tensors."""

    ran_out = False

    def __enter__(self) -> "OutOfMemoryGuard":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.ran_out = is_out_of_memory(error)
        return self.ran_out


def largest_failure(run: Run, guard: OutOfMemoryGuard, batches: Sequence[Batch]) -> int | None:
    """Compare notes. None if memory held on every process.

    Otherwise the size of the largest micro-batch that could still be divided, or 0 if each is one sample.
    """
    _stop_if_sharded(run, guard)
    divisible = max((len(batch.tokens) for batch in batches if len(batch.sample_ids) > 1), default=0)
    sizes = run.processes.gather(divisible if guard.ran_out else None)
    return max((size for size in sizes if size is not None), default=None)


def shrink_if_out_of_memory(run: Run, guard: OutOfMemoryGuard, batches: Sequence[Batch]) -> bool:
    """If any process ran out of memory, all of them move to a smaller plan, and must redo the step."""
    largest = largest_failure(run, guard, batches)
    if largest is None:
        return False
    # Extras, such as DPO's reference, describe whole sequences.
    may_shorten = run.stage.per_token and not any(run.processes.gather(any(b.extras for b in batches)))
    smaller = run.plan.after_out_of_memory(largest, may_shorten)
    if smaller is None:
        raise RunError(
            f"Out of memory at step {run.step}, even with one sample at a time and activation checkpointing. "
            "The last checkpoint is intact. Free some memory and run the same command again."
        )
    plan, story = smaller
    kind = "shortened" if plan.shortened > run.plan.shortened else "out_of_memory"
    run.reporter.event(run.step, kind, f"Out of memory at step {run.step}: {story}. Redoing the step.")
    run.follow(plan)
    return True


def finish_update(run: Run, guard: OutOfMemoryGuard) -> None:
    """If the optimizer ran out of memory. Smaller micro-batches would not help; a pause may."""
    for pause in range(3):
        if not guard.ran_out:
            return
        _stop_if_sharded(run, guard)
        message = f"Out of memory in step {run.step}'s update. Trying again."
        run.reporter.event(run.step, "out_of_memory", message)
        release_memory(run.device)
        time.sleep(pause)
        with guard:
            run.optimizer.step()
    if guard.ran_out:
        raise RunError(
            f"Out of memory in the optimizer at step {run.step}. The last checkpoint is intact. Free some "
            "memory and run the same command again."
        )


def _stop_if_sharded(run: Run, guard: OutOfMemoryGuard) -> None:
    if guard.ran_out and run.parallel.sharded:  # the others are inside a collective; our exit releases them
        raise RunError(
            "Out of memory under FSDP. The last checkpoint is intact: run the same command again with "
            "a lower --max_memory, or with --use_checkpoint."
        )


def check_memory(run: Run) -> None:
    """Now and then: shrink the micro-batch if memory is tight, or go back towards the first plan."""
    config, plan, step = run.config, run.plan, run.progress.step
    if step % MEMORY_CHECK_INTERVAL:
        return
    used = run.meter.used_fraction()
    if config.max_memory and run.meter.recent_peak > parse_memory(config.max_memory):
        used = 2.0  # the estimate was wrong; the measurement decides
    run.meter.recent_peak = 0
    used = max(run.processes.gather(used))
    if used > 1:  # and it must not grow back
        run.first_plan = replace(plan, token_budget=plan.token_budget * 4 // 5, shortened=0)
    adjusted = plan.after_memory_check(used, config.memory_threshold, config.max_seq_len, run.first_plan)
    if adjusted != plan:
        change = f"micro-batches now hold up to {adjusted.token_budget} tokens"
        if adjusted.shortened != plan.shortened:
            change = "sequences are whole again"
        elif adjusted.checkpointing != plan.checkpointing:
            change = f"activation checkpointing is {adjusted.checkpointing} again"
        why = "over --max_memory" if used > 1 else f"at {used:.0%}"
        run.reporter.event(step, "memory", f"Memory is {why}: {change}.")
        run.follow(adjusted)
        release_memory(run.device)


def adjust_loss_scale(run: Run, metrics: Metrics) -> bool:
    """In float16, say whether only the loss scale was too high. It is then halved, for another attempt."""
    scaler = run.scaler
    if not scaler.is_enabled():
        return False
    scale = scaler.get_scale()
    first_scale, run.scale_before_retry = run.scale_before_retry or scale, None
    scaler.update()
    if is_finite(metrics):
        return False
    if math.isfinite(metrics["loss"]) and scale > 1:
        run.scale_before_retry = first_scale
        return True
    scaler.load_state_dict({**scaler.state_dict(), "scale": first_scale})  # the scale was not to blame
    return False
