"""Where a run's wall-clock time goes. Every second belongs to one activity: the innermost."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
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
