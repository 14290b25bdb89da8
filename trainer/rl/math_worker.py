"""Whether two formulas have one value. math-verify decides that, in a process of its own.

A reply such as 9^{9^{9}} would keep it busy for hours. Its own time limit needs signals, which neither a
thread nor Windows has. A process can simply end, and the next formula starts another.
"""

import atexit
import faulthandler
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from functools import lru_cache

SECONDS = 5.0  # for one comparison, as in math-verify itself. Most take a few milliseconds

_lock = threading.Lock()
_workers: dict[int, "subprocess.Popen[str]"] = {}  # by their parent's id: a forked process needs its own


@lru_cache(maxsize=1 << 14)
def same_value(expected: str, stated: str) -> bool:
    """Both are LaTeX. One that takes too long to compare is wrong."""
    with _lock:
        worker = _workers.pop(os.getpid(), None)
        worker = worker if worker and worker.poll() is None else _start()
        assert worker.stdin and worker.stdout
        verdict = ""
        try:
            print(json.dumps([expected, stated, SECONDS]), file=worker.stdin, flush=True)
            verdict = worker.stdout.readline()
        finally:
            if verdict:
                _workers[os.getpid()] = worker
            else:  # it ran out of time, or we were interrupted, and its verdict would go to the next formula
                _stop(worker)
        return verdict.strip() == "True"


def _start() -> "subprocess.Popen[str]":
    from pocketmind.errors import RunError

    pipe = subprocess.PIPE
    # In a session of its own, so that the Ctrl-C which lets a run finish its step does not end it.
    worker = subprocess.Popen(
        [sys.executable, __file__], stdin=pipe, stdout=pipe, text=True, start_new_session=True
    )
    if not worker.stdout or worker.stdout.readline().strip() != "True":
        _stop(worker)
        raise RunError("math-verify does not work here. Install it again with: pip install -U math-verify")
    return worker


def _stop(worker: "subprocess.Popen[str]") -> None:
    worker.kill()
    worker.communicate()


@atexit.register
def _stop_ours() -> None:
    if worker := _workers.pop(os.getpid(), None):
        _stop(worker)


def _serve() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # it ends when its parent closes the pipe
        signal.signal(number, signal.SIG_IGN)
    logging.disable()  # it warns that its own time limit is off
    import math_verify  # type: ignore[import-untyped]

    def compare(*formulas: str) -> bool:
        config = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
        parsed = (
            math_verify.parse(rf"$\boxed{{{f}}}$", config, "first_match", "first_match", None)
            for f in formulas
        )
        return bool(math_verify.verify(*parsed, timeout_seconds=None))

    print(compare(r"\frac{1}{2}", "0.5"), flush=True)  # it hides its own errors, so it is tried out first
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for line in sys.stdin:
        expected, stated, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)  # this works inside C code too
        verdict = compare(expected, stated)
        faulthandler.cancel_dump_traceback_later()
        print(verdict, flush=True)


if __name__ == "__main__":
    _serve()
