"""Python runs one thread at a time, so work in Python needs a process for each core.

multiprocessing would run the user's script again in each, or fork a process that has threads.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from pocketmind.errors import RunError

T = TypeVar("T")

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from pocketmind.workers import serve; serve()"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_processes(
    function: Callable[[Any], T], items: Iterable[Any], count: int
) -> Generator[T, None, None]:
    """`map`, with errors too in their order. Each process holds one item at a time, so memory stays flat."""
    with ExitStack() as stack:
        idle = [_Worker(stack) for _ in range(count)]
        for worker in idle:
            worker.send(function)
        busy: deque[_Worker] = deque()
        for item in items:
            done = [] if idle else [busy[0].receive()]
            busy.append(idle.pop() if idle else busy.popleft())
            busy[-1].send(item)
            yield from done
        while busy:
            yield busy.popleft().receive()


class _Worker:
    def __init__(self, stack: ExitStack) -> None:
        # One thread each, in the libraries too. In a session of its own, Ctrl-C reaches only its parent.
        variables = os.environ | {"RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        command, pipe = [sys.executable, "-c", _SERVE, *map(str, sys.path)], subprocess.PIPE
        self.process: Any = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=variables, start_new_session=True
        )
        stack.callback(self.stop)

    def send(self, value: Any) -> None:
        with suppress(OSError):  # it has died, as `receive` will say
            self.process.stdin.write(pickle.dumps(value))
            self.process.stdin.flush()

    def receive(self) -> Any:
        try:
            result = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise RunError("A worker died, perhaps for lack of memory. Try --num_workers 1.") from None
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()


def serve() -> None:
    """In a worker. It ends with its parent, however that ends, since the pipes then close."""
    items, results, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError, KeyboardInterrupt):
        function = pickle.load(items)
        while True:
            item = pickle.load(items)
            try:
                result = function(item)
            except Exception as error:
                result = error
            results.write(pickle.dumps(result))
            results.flush()
    os._exit(0)  # a usual exit would try again to flush a closed pipe
