"""The processes that torchrun started, or the only one: the same calls work for both."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from model.console import say
from model.errors import InputError, RunError
from model.hardware import pick_device

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1
    talk: Any = None  # a gloo group for small messages, which then never wait for a GPU

    @property
    def is_first(self) -> bool:
        """The first process alone reads and writes the run's files, so machines need share no disk."""
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.is_first:
            say(message)

    def from_first(self, work: Callable[[], T]) -> T:
        """Do `work` on the first process, and give every process its result or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome[0] = work()
            except (InputError, RunError) as error:
                outcome[0] = error
        with lost_peer_explained():
            dist.broadcast_object_list(outcome, src=0, group=self.talk)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def gather(self, value: T) -> list[T]:
        """Every process's value, on every process."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with lost_peer_explained():
            dist.all_gather_object(values, value, group=self.talk)
        return values

    def add_up(self, figures: dict[str, Any]) -> dict[str, Any]:
        """Sums over the processes, of tensors that a process with no samples may lack."""
        parts: Sequence[dict[str, Any]] = self.gather({k: v.cpu().double() for k, v in figures.items()})
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: sum(part[name] for part in parts if name in part) for name in names}


@contextmanager
def lost_peer_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower() or "by peer" in str(error):
            raise RunError(
                "Another process of this run has stopped; its own output says why. The last checkpoint "
                "is intact: run the same command again to resume."
            ) from error
        raise


@contextmanager
def join_processes(device_name: str) -> Iterator[Processes]:
    count = int(os.environ.get("WORLD_SIZE", 1))
    device = pick_device(device_name)
    if count > 1 and device.type != "cpu":  # one GPU each; gloo cannot reduce MPS tensors
        device = pick_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device.type == "cuda" else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if count == 1:
        yield Processes(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    # The others wait on this while the first trains a tokenizer. A process that dies is noticed at once.
    talk = dist.new_group(backend="gloo", timeout=timedelta(hours=6))
    with lost_peer_explained():
        yield Processes(device, dist.get_rank(), count, talk)
    dist.destroy_process_group()  # not after a failure: NCCL would wait for peers that wait for us
