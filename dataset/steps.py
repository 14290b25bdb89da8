"""Which samples make up step N. The seed and N alone decide, so there is no loader state to save."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from model.errors import InputError

from .fitting import FittedCorpus


class Sample(NamedTuple):
    id: int
    sequences: list[tuple[NDArray[np.int64], NDArray[np.bool_]]]  # token ids, and which are predicted

    @property
    def length(self) -> int:
        """Input positions: a sequence's last token is predicted, but never read."""
        return sum(len(ids) - 1 for ids, _ in self.sequences)

    def shortened(self, limit: int) -> "Sample":
        return Sample(self.id, [(ids[: limit + 1], flags[: limit + 1]) for ids, flags in self.sequences])


def load_samples(samples: FittedCorpus, indices: Sequence[int], first_id: int = 0) -> list[Sample]:
    return [Sample(first_id + index, samples[index]) for index in indices]


class Steps:
    """Each epoch is one shuffle of all the samples, cut into steps of `size`."""

    def __init__(
        self, lengths: NDArray[Any], size: int, seed: int, drop_last: bool = False, curriculum: bool = False
    ) -> None:
        self.lengths, self.size, self.seed, self.curriculum = lengths, size, seed, curriculum
        self.per_epoch = len(lengths) // size if drop_last else -(-len(lengths) // size)
        self.left_out = max(0, len(lengths) - self.per_epoch * size)
        if not self.per_epoch:
            raise InputError(
                f"--drop_last would drop all {len(lengths)} samples, since a step takes {size}. "
                "Leave it out, or lower --batch_size or --accumulation_steps."
            )
        self._epoch, self._order = -1, np.arange(0, dtype=np.int32)

    def indices(self, step: int) -> list[int]:
        """The samples of a step, counted from 1."""
        epoch, place = divmod(step - 1, self.per_epoch)
        if epoch != self._epoch:
            order = np.arange(len(self.lengths), dtype=np.int32)
            np.random.RandomState([self.seed, epoch]).shuffle(order)  # a stream that numpy never changes
            order = order[: self.per_epoch * self.size]
            if self.curriculum and epoch == 0:
                order = order[np.argsort(self.lengths[order], kind="stable")]
            self._epoch, self._order = epoch, order
        return [int(index) for index in self._order[place * self.size : (place + 1) * self.size]]


def share_out(samples: Sequence[Sample], processes: int) -> list[list[Sample]]:
    """Give each process about as many tokens: longest sample first, to whoever has fewest."""
    shares: list[list[Sample]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for sample in sorted(samples, key=lambda sample: -sample.length):
        lightest = loads.index(min(loads))
        shares[lightest].append(sample)
        loads[lightest] += sample.length
    return shares
