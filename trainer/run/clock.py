"""Time in a run: the ETA, the speed, the budget of --max_minutes, and where the seconds went."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from pocketmind.trainer.run.progress import Progress

_PAUSE_S = 2.0


class Clock:
    """The run's training time, over all its sittings. Inside `with`, a pause does not count."""

    def __init__(self) -> None:
        self._awake_at: float | None = None
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self.start(Progress(), None)

    def __enter__(self) -> None:
        self._awake_at = time.monotonic()
        self._heartbeat.start()

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._heartbeat.join()
        self._awake_at = None

    def _beat(self) -> None:
        while not self._closed.wait(_PAUSE_S / 8):
            self.now()

    def start(self, progress: Progress, max_minutes: float | None) -> None:
        self.budget = 60 * (max_minutes or math.inf)
        self._zero = time.perf_counter() - progress.elapsed
        self._step_seconds = 0.0  # a running mean
        self._first_step = progress.step
        self.forget_speed(progress)
        self._sampled_at = -math.inf

    def now(self) -> float:
        with self._lock:
            if self._awake_at is not None:  # a long silence was SIGSTOP, or a laptop's sleep
                before, self._awake_at = self._awake_at, time.monotonic()
                self._zero += silence if (silence := self._awake_at - before) > _PAUSE_S else 0
            return time.perf_counter() - self._zero

    def forget_speed(self, progress: Progress) -> None:
        self._last_line = (progress.tokens, progress.elapsed)
        self.flops = 0.0  # the model's, since the last training line

    def tick(self, progress: Progress, now: float) -> None:
        """Call after each step."""
        # The first step is slow, so the mean starts afresh at the second.
        weight = 1 / min(100, max(1, progress.step - self._first_step - 1))
        self._step_seconds += weight * (now - progress.elapsed - self._step_seconds)
        progress.elapsed = now

    def out_of_time(self, progress: Progress) -> bool:
        """Whether one more step would pass the budget."""
        return progress.elapsed + self._step_seconds * (progress.step > self._first_step + 1) >= self.budget

    def seconds_left(self, progress: Progress, total_steps: int) -> float:
        by_steps = (total_steps - progress.step) * self._step_seconds
        return max(0.0, min(by_steps, self.budget - progress.elapsed))

    def speeds(self, progress: Progress) -> tuple[float, float]:
        """Tokens a second and TFLOP/s, since the last call."""
        (tokens, elapsed), self._last_line = self._last_line, (progress.tokens, progress.elapsed)
        flops, self.flops = self.flops, 0.0
        seconds = max(progress.elapsed - elapsed, 1e-9)
        return (progress.tokens - tokens) / seconds, flops / seconds / 1e12

    def may_generate(self, progress: Progress, total_steps: int) -> bool:
        """Texts for the report cost time: at most once in each tenth of the run."""
        done = max(progress.step / total_steps, progress.elapsed / self.budget)
        if due := done >= self._sampled_at + 0.1:
            self._sampled_at = done
        return due


class Stopwatch:
    """Wall-clock time. Every second belongs to one activity: the innermost."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._activity, self._since = "starting", time.monotonic()

    def switch_to(self, activity: str) -> str:
        """Returns the activity that it ends."""
        ended, now = self._activity, time.monotonic()
        self._seconds[ended] += now - self._since
        self._activity, self._since = activity, now
        return ended

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """For a `with` block, or as a decorator."""
        outer = self.switch_to(activity)
        try:
            yield
        finally:
            self.switch_to(outer)

    def summary(self) -> str:
        self.switch_to(self._activity)
        longest_first = sorted(self._seconds.items(), key=lambda item: -item[1])
        parts = ", ".join(f"{name} {seconds:,.1f}" for name, seconds in longest_first if seconds >= 0.05)
        return f"Wall-clock time: {sum(self._seconds.values()):,.1f} s ({parts})."


STOPWATCH = Stopwatch()
