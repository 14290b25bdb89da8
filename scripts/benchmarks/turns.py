"""Fair timing: contenders take turns, so that a machine's drift falls on all of them alike."""

import math
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch

from pocketmind.console import say

Work = Callable[[int], float]  # does round i's work, and returns how much that was
SLICES = 30  # into which `take_short_turns` cuts a round


@dataclass
class Rounds:
    """One figure for each timed round."""

    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def spread(self) -> float:
        return (max(self.values) - min(self.values)) / (self.median or math.inf)

    def __truediv__(self, other: "Rounds") -> "Rounds":
        """Round by round, which cancels whatever slowed both. A round that `other` sat out is left out."""
        pairs = zip(self.values, other.values, strict=True)
        return Rounds([mine / theirs for mine, theirs in pairs if theirs])


def lead_rows(rates: dict[str, Rounds]) -> list[dict[str, Any]]:
    """The first contender is ours. `lowest` and `highest` are the range of its lead over the rounds."""
    ours, rows = next(iter(rates.values())), []
    for name, found in rates.items():
        lead = ours / found
        rows.append({"contender": name, "tokens_per_s": found.median, "spread": found.spread})
        if found is not ours and lead.values:  # on short samples, the packed peer may never fill a batch
            rows[-1] |= {"ours_is": lead.median, "lowest": min(lead.values), "highest": max(lead.values)}
    return rows


def now(device: torch.device) -> float:
    """The time, once the device has finished what it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def take_turns(contenders: Mapping[str, Work], rounds: int, device: torch.device) -> dict[str, Rounds]:
    """Work a second. Round 0 only warms up, and the order reverses each round, so none always goes first."""
    rates = {name: Rounds([]) for name in contenders}
    for index in range(rounds + 1):
        _announce(index, rounds, *contenders)
        for name in list(contenders)[:: -1 if index % 2 else 1]:
            start = now(device)
            amount = contenders[name](index)
            if index:
                rates[name].values.append(amount / (now(device) - start))
    return rates


def take_short_turns(
    makers: Mapping[str, Callable[[], Work]], rounds: int, device: torch.device
) -> dict[str, Rounds]:
    """The same, for a CPU, whose speed can halve and recover within one step when its host is shared.

    Each contender is made in a process of its own, so `makers` must be picklable. The processes are paused
    and resumed in turn, a slice of a round at a time: each has every core, and all meet the same noise.
    """
    if device.type != "cpu" or not hasattr(signal, "SIGSTOP"):
        return take_turns({name: make() for name, make in makers.items()}, rounds, device)
    rates = {name: Rounds([]) for name in makers}
    with ExitStack() as cleanup:
        workers = {name: _Worker(make, cleanup) for name, make in makers.items()}
        for index in range(rounds + 1):
            _announce(index, rounds, *workers)
            for worker in workers.values():
                worker.begin(index)
            while running := [worker for worker in workers.values() if not worker.job.done()]:
                for worker in running:
                    worker.run_one_slice()
            for name, worker in workers.items():
                amount = worker.job.result()
                if index:
                    rates[name].values.append(amount / worker.seconds)
    return rates


class _Worker:
    """A contender's process, which is paused except in `run_one_slice`."""

    def __init__(self, make: Callable[[], Work], cleanup: ExitStack) -> None:
        context = multiprocessing.get_context("forkserver")  # so that the slow imports are done once
        context.set_forkserver_preload(
            ["torch._inductor.compile_fx", "transformers.models.llama.modeling_llama"]
        )
        self.pool = cleanup.enter_context(ProcessPoolExecutor(1, context))
        self.pid = self.pool.submit(_set_up, make).result()
        self.seconds = 0.0
        cleanup.callback(self._send, signal.SIGCONT)  # a paused process would never exit
        self._send(signal.SIGSTOP)

    def begin(self, index: int) -> None:
        # Slices in proportion to the last round's time, so that the contenders finish about together.
        self.slice = max(0.03, self.seconds / SLICES) if index > 1 else 0.1
        self.job, self.seconds = self.pool.submit(_work, index), 0.0

    def run_one_slice(self) -> None:
        start = time.perf_counter()
        self._send(signal.SIGCONT)
        wait([self.job], timeout=self.slice)
        self._send(signal.SIGSTOP)
        self.seconds += time.perf_counter() - start

    def _send(self, number: int) -> None:
        with suppress(ProcessLookupError):  # it has died, which its job will report
            os.kill(self.pid, number)


_made: list[Work] = []  # in a worker: its one contender


def _set_up(make: Callable[[], Work]) -> int:
    _made.append(make())
    return os.getpid()


def _work(index: int) -> float:
    return _made[0](index)


def _announce(index: int, rounds: int, *names: str) -> None:
    say(f"Round {index} of {rounds}" if index else f"Warming up: {'; '.join(names)}")
