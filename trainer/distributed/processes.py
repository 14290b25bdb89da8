"""The processes that torchrun started, or the only one: the same calls work for both."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pocketmind.allocator import within_the_card
from pocketmind.console import say
from pocketmind.dataset.batches import Sample
from pocketmind.errors import InputError, RunError
from pocketmind.hardware import pick_device

T = TypeVar("T")
Metrics = dict[str, Any]  # by name: numbers, or lists of them


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1
    cpu_group: Any = None  # a gloo group for small messages, which then never wait for a GPU

    @property
    def is_main(self) -> bool:
        """The main process alone reads and writes the run's files, so machines need share no disk."""
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.is_main:
            say(message)

    def from_main(self, work: Callable[[], T]) -> T:
        """Do `work` on the main process, and give every process its result or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (InputError, RunError) as error:
                outcome[0] = error
        with lost_peer_explained():
            dist.broadcast_object_list(outcome, src=0, group=self.cpu_group)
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
            dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    def my_part(self, samples: Sequence[Sample]) -> list[Sample]:
        """Each process gets about as many tokens: longest sample first, to whoever has fewest."""
        mine, loads = [], [0] * self.count
        for sample in sorted(samples, key=lambda sample: -sample.length):
            lightest = loads.index(min(loads))
            loads[lightest] += sample.length
            if lightest == self.rank:
                mine.append(sample)
        return mine

    def means(self, sums: Iterable[Mapping[str, Tensor]], count: int) -> Metrics:
        """Add up every process's sums, by name, and divide. A process with no samples has no sums."""
        mine = {name: total.cpu().double() for name, total in _sum_by_name(sums).items()}
        return {name: (total / count).tolist() for name, total in _sum_by_name(self.gather(mine)).items()}


def _sum_by_name(parts: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    totals: dict[str, Tensor] = {}
    for part in parts:
        totals |= {name: totals.get(name, 0) + value.detach() for name, value in part.items()}
    return totals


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
    with within_the_card(device) if device.type == "cuda" else nullcontext():
        if count == 1:
            yield Processes(device)
        else:
            yield from _as_one_of_several(device, count)


def _as_one_of_several(device: torch.device, count: int) -> Iterator[Processes]:
    dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    # The others wait on this while the main one trains a tokenizer. A process that dies is noticed at once.
    cpu_group = dist.new_group(backend="gloo", timeout=timedelta(hours=6))
    with lost_peer_explained():
        yield Processes(device, dist.get_rank(), count, cpu_group)
    dist.destroy_process_group()  # not after a failure: NCCL would wait for peers that wait for us
