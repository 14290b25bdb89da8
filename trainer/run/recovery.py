"""What the loop does between steps to keep a run alive: signals, memory checks and rollbacks."""

import signal
import threading
from dataclasses import replace
from types import FrameType
from typing import Any

from model.errors import RunError
from trainer.config import parse_memory
from trainer.run.state import Progress, Run
from trainer.speed.memory_meter import release_memory
from trainer.step import Stepper

MEMORY_CHECK_INTERVAL = 100
SKIPS_THAT_MEAN_DIVERGENCE = 3  # within SKIP_WINDOW steps
SKIP_WINDOW = 20
MOST_ROLLBACKS = 3


class StopRequest:
    """Inside `with`, SIGTERM, SIGHUP and Ctrl-C only take note, so that the step can finish and be saved."""

    def __init__(self) -> None:
        self.signal = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        for name in (
            ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
        ):
            number = getattr(signal, name, None)
            if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C will not wait; the last checkpoint stands
        self.signal = number


def check_memory(run: Run, stepper: Stepper) -> None:
    """Shrink the micro-batch if memory is tight, or let it grow back to where it started."""
    config, plan, step = run.config, run.engine.plan, run.progress.step
    used = run.engine.meter.used_share()
    if config.max_memory and run.engine.meter.recent_peak > parse_memory(config.max_memory):
        used = 2.0  # the estimate was wrong; the measurement decides
    run.engine.meter.recent_peak = 0
    used = max(run.processes.gather(used))
    if used > 1:
        run.record["first_budget"] = plan.token_budget * 4 // 5  # and it must not grow back
    adjusted = plan.after_memory_check(
        used, config.memory_threshold, config.max_seq_len, run.record["first_budget"]
    )
    if adjusted != plan:
        why = "over --max_memory" if used > 1 else f"at {used:.0%}"
        message = f"Memory is {why}: micro-batches now hold up to {adjusted.token_budget} tokens."
        if adjusted.shortened < plan.shortened:
            message = f"Memory is {why}: sequences are whole again."
        stepper.reporter.event(step, "memory", message)
        run.engine.follow(adjusted)
        run.engine.meter.forget_sizes()
        release_memory(run.engine.device)


def note_skipped_step(run: Run, stepper: Stepper) -> bool:
    """Count a step that was not finite, and say whether there have been too many."""
    progress, step = run.progress, run.progress.step
    progress.skipped += 1
    progress.recent_skips = [
        *(earlier for earlier in progress.recent_skips if step - earlier < SKIP_WINDOW),
        step,
    ]
    message = (
        f"Step {step} was not finite, and was skipped ({progress.skipped} so far). The weights are untouched."
    )
    stepper.reporter.event(step, "skipped", message)
    return len(progress.recent_skips) >= min(SKIPS_THAT_MEAN_DIVERGENCE, run.total_steps)


def roll_back(run: Run, stepper: Stepper) -> None:
    """Return to the last checkpoint, and go on at half the learning rate."""
    now = run.progress
    run.wait_for_writer()
    # Weights can be finite and still overflow every pass. If the newest did not help, try the one before.
    stored = run.processes.from_first(lambda: run.folder.load(older=now.rollbacks_unsaved > 0))
    assert stored is not None  # every run saves at step 0
    then = Progress(**stored["progress"])
    if now.rollbacks_unsaved >= MOST_ROLLBACKS:
        raise RunError(
            f"Training diverged at step {now.step}, again after {MOST_ROLLBACKS} rollbacks to lower rates. "
            f"The checkpoint of step {now.furthest_saved} is intact. Try a lower --learning_rate or "
            "--dtype float32, with a new --save_weight or with --restart."
        )
    run.engine.load(stored)
    run.progress = replace(
        then,
        elapsed=now.elapsed,
        skipped=now.skipped,
        recent_skips=[],
        furthest_saved=now.furthest_saved,
        rollbacks=now.rollbacks + 1,
        rollbacks_unsaved=now.rollbacks_unsaved + 1,
    )
    stepper.reporter.forget_after(then.step)
    message = (
        f"Training diverged at step {now.step}. Rolled back to step {then.step}, with the learning rate "
        f"at {0.5**run.progress.rollbacks:g} of its setting."
    )
    stepper.reporter.event(now.step, "rollback", message)
