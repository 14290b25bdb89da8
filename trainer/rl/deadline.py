"""A limit on a user's reward, which would otherwise hold a run for ever if it hung.

The system's timer interrupts it, even in a regular expression or a wait for the network. That needs the main
thread of a Unix process. A thread of our own would break rewards that set an alarm themselves.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pocketmind.trainer.run.state import Run


class Overdue(BaseException):
    """Not an Exception, which the reward might catch."""


class Deadline:
    def __init__(self, run: Run) -> None:
        self.run, self.slowest = run, 0.0

    def seconds(self) -> float:
        config = self.run.config
        if self.run.stop.received:
            return 2.0
        if config.max_minutes and self.run.clock.now() > 60 * config.max_minutes:
            return min(config.reward_timeout, max(10.0, 10 * self.slowest))
        return config.reward_timeout

    @contextmanager
    def one_call(self) -> Iterator[None]:
        is_possible = hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
        if not is_possible or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:  # or the alarm is taken
            yield
            return
        started, ticks = time.monotonic(), 0

        def tick(*_: object) -> None:  # ticks are counted, so that a pause of the process is not
            nonlocal ticks
            ticks += 1
            if ticks > self.seconds():
                raise Overdue(f"reward() had not returned after {ticks} seconds")

        signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, 1, 1)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            if signal.getsignal(signal.SIGALRM) is tick:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
        self.slowest = max(self.slowest, time.monotonic() - started)
