"""A step number -> its samples, under --data_weights.

Each source is an endless stream of shuffled passes. The streams are merged like queues that are served at
different rates: a sample is due when its source's tokens so far, over its share, reach the clock. So the
shares hold at every point of a run, to within a sample, and a step follows from the seed and its number.
"""

from bisect import bisect_right
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pocketmind.dataset.batches import FileSource
from pocketmind.dataset.mixing import Mixture, Samples


class MixedSource(FileSource):
    train: Mixture

    def __init__(self, train: Mixture, validation: Samples, step_size: int, seed: int, shuffle: int) -> None:
        super().__init__(train, validation, step_size, seed, shuffle=shuffle)
        self._starts = [0]  # where each epoch begins in the endless order
        self.steps_per_epoch = -(-len(self._order_of(0)) // step_size)

    def indices(self, step: int) -> list[int]:
        """An epoch's last step runs on into the next epoch."""
        chosen: list[int] = []
        while len(chosen) < self.step_size:
            position = (step - 1) * self.step_size + len(chosen)
            while position >= self._starts[-1]:
                self._order_of(len(self._starts) - 1)
            epoch = bisect_right(self._starts, position) - 1
            first = position - self._starts[epoch]
            chosen += self._order_of(epoch)[first : first + self.step_size - len(chosen)].tolist()
        return chosen

    def _order_of(self, epoch: int) -> NDArray[Any]:
        if epoch != self._epoch:
            due = [self._due_in(epoch, number) for number in range(len(self.train.parts))]
            indices, times = (np.concatenate(column) for column in zip(*due, strict=True))
            self._epoch, self._order = epoch, indices[np.argsort(times, kind="stable")]
            if epoch == len(self._starts) - 1:
                self._starts.append(self._starts[-1] + len(indices))
        return self._order

    def _due_in(self, epoch: int, number: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """One source's samples in that epoch, and when each is due."""
        lengths, share = self.train.parts[number].lengths, self.train.shares[number]
        size, total = int(lengths.sum()), int(self.train.lengths.sum())
        first, last = (share * total * edge for edge in (epoch, epoch + 1))  # in this source's own tokens
        indices, times = [], []
        for its_pass in range(int(first // size), int(last // size) + 1):
            order = np.random.RandomState([self.seed, its_pass, self.shuffle, number]).permutation(
                len(lengths)
            )
            middles = its_pass * size + lengths[order].cumsum() - lengths[order] / 2
            within = (first <= middles) & (middles < last)
            indices.append((order[within] + self.train.starts[number]).astype(np.int32))
            times.append(middles[within] / share)
        return np.concatenate(indices), np.concatenate(times)
