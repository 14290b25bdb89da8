"""A process that trains one run after another. It imports torch once, and if it dies, the sweep goes on."""

import multiprocessing
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import pocketmind
from pocketmind.errors import InputError, RunError, first_line


class Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, its_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(its_end,))
        self.process.start()
        its_end.close()

    def start(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(OSError):  # it has died, which `result` says
            self.pipe.send((function, arguments))

    def result(self) -> Any:
        """What the function returned; or, not raised, the InputError or RunError that it ended with."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            return RunError(f"Its process ended with code {self.process.exitcode}. Was it out of memory?")


def _serve(pipe: Connection) -> None:
    jobs: SimpleQueue[tuple[Callable[..., object], tuple[object, ...]]] = SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                jobs.put(pipe.recv())
        signal.raise_signal(signal.SIGTERM)  # the sweep has ended, or was killed. A run saves, and stops

    threading.Thread(target=listen, daemon=True).start()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        while True:
            function, arguments = jobs.get()
            try:
                outcome = function(*arguments)
            except (InputError, RunError) as error:
                outcome = (InputError if isinstance(error, InputError) else RunError)(str(error))
            pipe.send(outcome)


def find_devices(asked: str) -> list[str]:
    """`auto` and `cuda` mean every GPU."""
    import torch

    from pocketmind.hardware import pick_device

    if asked in ("auto", "cuda") and torch.cuda.device_count() > 1:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [str(pick_device(name)) for name in asked.split(",")]


def train(stage: str, keywords: dict[str, Any], log: Path, may_restart: bool) -> None:
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        file = log.open("a", buffering=1, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {log}: {error.strerror}. Give another --out_dir.") from error
    with file, redirect_stdout(file), redirect_stderr(file):
        try:
            try:
                pocketmind.train(stage, **keywords)
            except InputError:
                if not may_restart:
                    raise
                pocketmind.train(stage, **keywords | {"restart": True})
        except (InputError, RunError):
            raise
        except Exception as error:  # such as a bug in the edit that is being tried
            traceback.print_exc()
            raise RunError(f"{type(error).__name__}: {first_line(error)}. See {log}") from error
