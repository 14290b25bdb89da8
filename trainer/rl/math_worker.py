"""Whether two formulas have one value. math-verify decides that, in a process of its own.

A reply such as 9^{9^{9}} would keep it busy for hours. Its own time limit needs signals, which neither a
thread nor Windows has. A process can simply end, and the next formula starts another.
"""

import atexit
import faulthandler
import logging
import os
import signal
import threading
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from pocketmind.errors import RunError
from pocketmind.workers import Worker, WorkerDied

SECONDS = 5.0  # for one comparison, as in math-verify itself. Most take a few milliseconds

_lock = threading.Lock()


@lru_cache(maxsize=1 << 14)
def same_value(expected: str, stated: str) -> bool:
    """Both are LaTeX. One that takes too long to compare is wrong."""
    with _lock:
        if _worker(os.getpid()).process.poll() is not None:
            _worker.cache_clear()
        try:
            return _worker(os.getpid()).call(_compare, expected, stated, SECONDS)
        except WorkerDied:
            return False
        except KeyboardInterrupt:  # its verdict would go to the next formula
            _worker(os.getpid()).close(kill=True)
            raise


@cache
def _worker(parent: int) -> Worker:
    """A forked process needs its own. math-verify hides its own errors, so it is tried out first."""
    worker = Worker()
    atexit.register(lambda: worker.close(kill=True) if os.getpid() == parent else None)
    with suppress(WorkerDied, ImportError):
        if worker.call(_compare, r"\frac{1}{2}", "0.5", 600):
            return worker
    raise RunError("math-verify does not work here. Install it again with: pip install -U math-verify")


def _compare(expected: str, stated: str, seconds: float) -> bool:
    """In the worker."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a run that is told to stop still finishes its step
        signal.signal(number, signal.SIG_IGN)
    logging.disable()  # it warns that its own time limit is off
    import math_verify  # type: ignore[import-untyped]

    with Path(os.devnull).open("w") as nowhere:
        faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)  # this works inside C code too
        try:
            config = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
            parsed = (
                math_verify.parse(rf"$\boxed{{{f}}}$", config, "first_match", "first_match", None)
                for f in (expected, stated)
            )
            return bool(math_verify.verify(*parsed, timeout_seconds=None))
        finally:
            faulthandler.cancel_dump_traceback_later()
