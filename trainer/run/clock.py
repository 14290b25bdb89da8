"""Time in a run: the ETA, the speed, and the budget of --max_minutes."""

import math
import time

from trainer.run.state import Run


class Clock:
    """The run's training time, over all its sittings."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.budget = 60 * (run.config.max_minutes or math.inf)
        self.zero = time.perf_counter() - run.progress.elapsed
        self.step_seconds = 0.0  # a running mean
        self.first_step = run.progress.step
        self.line = (run.progress.tokens, run.progress.elapsed)  # at the last training line
        self.sampled_at = -math.inf

    def now(self) -> float:
        return time.perf_counter() - self.zero

    def tick(self, now: float) -> None:
        """Call after each step."""
        progress = self.run.progress
        # The first step is slow, so the mean starts afresh at the second.
        weight = 1 / min(100, max(1, progress.step - self.first_step - 1))
        self.step_seconds += weight * (now - progress.elapsed - self.step_seconds)
        progress.elapsed = now

    def time_used(self) -> float:
        return self.run.progress.elapsed / self.budget

    def out_of_time(self) -> bool:
        """Whether one more step would pass the budget."""
        progress = self.run.progress
        return progress.elapsed + self.step_seconds * (progress.step > self.first_step + 1) >= self.budget

    def seconds_left(self) -> float:
        progress = self.run.progress
        by_steps = (self.run.total_steps - progress.step) * self.step_seconds
        return max(0.0, min(by_steps, self.budget - progress.elapsed))

    def tokens_per_second(self) -> float:
        """Since the last call."""
        (tokens, elapsed), progress = self.line, self.run.progress
        self.line = (progress.tokens, progress.elapsed)
        return max(0, progress.tokens - tokens) / max(progress.elapsed - elapsed, 1e-9)

    def may_spend_on_samples(self) -> bool:
        """At most once in each tenth of the run."""
        done = max(self.run.progress.step / self.run.total_steps, self.time_used())
        if due := done >= self.sampled_at + 0.1:
            self.sampled_at = done
        return due
