"""Work in another process: to use another core, or because the work may hang or die.

multiprocessing would run the user's script again in each, or fork a process that has threads.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from pocketmind.errors import RunError

T = TypeVar("T")

# It takes our script's name, from which the default folders follow, and our import path.
_SERVE = "import sys; _, __file__, *sys.path[:] = sys.argv; from pocketmind.workers import serve; serve()"


class WorkerDied(RunError):
    pass


class Worker:
    """A process that calls the functions that it is sent, one after another.

    It has no terminal, so Ctrl-C reaches only its parent. When that ends, however it ends, it gets SIGTERM.
    """

    def __init__(self, **variables: str) -> None:
        script = getattr(sys.modules["__main__"], "__file__", None) or os.devnull
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _SERVE, script, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same, on Windows
        )
        self._thread = ThreadPoolExecutor(1)

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        with suppress(OSError):  # it has died, as `receive` will say
            self.process.stdin.write(pickle.dumps((function, arguments)))
            self.process.stdin.flush()

    def receive(self) -> Any:
        """What the function returned. What it raised is raised here."""
        try:
            result = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError) as error:
            if not isinstance(error, EOFError):  # it may be alive, if something printed as Python started
                self.process.kill()
            raise WorkerDied(
                f"A worker ended with code {self.process.wait()}. Was it out of memory?"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self.send(function, *arguments)
        result: T = self.receive()
        return result

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """`call`, without waiting."""
        return self._thread.submit(self.call, function, *arguments)

    def close(self, kill: bool = False) -> None:
        """Wait for it to end. With `kill`, end it at once, and whatever it has started."""
        self._thread.shutdown(wait=False, cancel_futures=True)
        with suppress(OSError):
            if kill and self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL) if os.name == "posix" else self.process.kill()
        with suppress(OSError):
            self.process.stdin.close()
        self.process.wait()
        self._thread.shutdown()
        self.process.stdout.close()


def serve() -> None:
    """In a worker. The pipes are its own: no library may read from the one, or print into the other."""
    with open(os.dup(0), "rb") as calls, open(os.dup(1), "wb") as results:  # noqa: PTH123
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        waiting: SimpleQueue[Any] = SimpleQueue()

        def listen() -> None:
            try:
                with suppress(EOFError, pickle.UnpicklingError):
                    while True:
                        waiting.put(pickle.load(calls))
            finally:
                waiting.put(None)
                signal.raise_signal(signal.SIGTERM)

        threading.Thread(target=listen, daemon=True).start()
        with suppress(BrokenPipeError, KeyboardInterrupt):
            for function, arguments in iter(waiting.get, None):
                try:
                    result = function(*arguments)
                except Exception as error:
                    result = error
                results.write(pickle.dumps(result))
                results.flush()
        os._exit(0)  # a usual exit would try again to flush a closed pipe


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_processes(
    function: Callable[[Any], T], items: Iterable[Any], count: int
) -> Generator[T, None, None]:
    """`map`, with errors too in their order. Each process holds one item at a time, so memory stays flat."""
    with ExitStack() as stack:
        idle, busy = list[Worker](), deque[Worker]()
        for _ in range(count):
            idle.append(Worker(RAYON_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"))
            stack.callback(idle[-1].close, kill=True)
        try:
            for kept in [worker.submit(_keep, function) for worker in idle]:  # it may be large, so only once
                kept.result()
            for item in items:
                done = [] if idle else [busy[0].receive()]
                busy.append(idle.pop() if idle else busy.popleft())
                busy[-1].send(_apply, item)
                yield from done
            while busy:
                yield busy.popleft().receive()
        except WorkerDied:
            raise RunError("A worker died, perhaps for lack of memory. Try --num_workers 1.") from None


_kept: list[Callable[[Any], Any]] = []  # in a worker


def _keep(function: Callable[[Any], Any]) -> None:
    _kept.append(function)


def _apply(item: Any) -> Any:
    return _kept[0](item)
