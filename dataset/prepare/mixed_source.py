"""A step number -> its samples, under --data_weights.

Each source is an endless stream of shuffled passes. The streams are merged like queues that are served at
different rates: a sample is due when its source's tokens so far, over its share, reach the clock. So the
shares hold at every point of a run, to within a sample, and a step follows from the seed and its number.
"""

from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pocketmind.dataset.batches import FileSource
from pocketmind.dataset.prepare.mixing import Mixture, Samples

_WINDOW_TOKENS = 2**18  # merged at a time: in a whole epoch, a tiny source may make millions of passes


class MixedSource(FileSource):
    train: Mixture

    def __init__(self, train: Mixture, validation: Samples, step_size: int, seed: int, shuffle: int) -> None:
        super().__init__(train, validation, step_size, seed, shuffle=shuffle)
        total = int(train.lengths.sum())
        self._windows = 2 ** (total // _WINDOW_TOKENS).bit_length()  # in an epoch
        self._streams = [
            _Stream(part.lengths, share, total / self._windows, (seed, shuffle, number))
            for number, (part, share) in enumerate(zip(train.parts, train.shares, strict=True))
        ]
        self._window, self._epoch_samples = -1, self._start_of(self._windows)
        self.steps_per_epoch = -(-self._epoch_samples // step_size)

    def indices(self, step: int) -> list[int]:
        """An epoch's last step runs on into the next epoch."""
        position = (step - 1) * self.step_size
        window = position * self._windows // self._epoch_samples  # a close guess
        while self._start_of(window) > position:
            window -= 1
        chosen: list[int] = []
        while missing := self.step_size - len(chosen):
            first = position + len(chosen) - self._start_of(window)
            chosen += self._order_of(window)[first : first + missing].tolist()
            window += 1
        return chosen

    def _start_of(self, window: int) -> int:
        return sum(stream.due_before(window) for stream in self._streams)

    def _order_of(self, window: int) -> NDArray[Any]:
        if window != self._window:
            due = [stream.due_in(window) for stream in self._streams]
            indices = np.concatenate([own + at for (own, _), at in zip(due, self.train.starts, strict=False)])
            times = np.concatenate([times for _, times in due])
            self._window, self._order = window, indices[np.argsort(times, kind="stable")]
        return self._order


class _Stream:
    """One source's endless passes."""

    def __init__(self, lengths: NDArray[Any], share: float, window: float, key: tuple[int, ...]) -> None:
        self.count, self.size, self.share = len(lengths), int(lengths.sum()), share
        self.window_tokens = share * window  # of its own
        draw = np.random.RandomState()  # seeding it again is far faster than making another
        self.shuffled = lru_cache(2)(partial(_shuffled, lengths, self.size, key, draw))

    def due_before(self, window: int) -> int:
        edge = window * self.window_tokens
        its_pass = int(edge // self.size)
        return its_pass * self.count + int(np.searchsorted(self.shuffled(its_pass)[1], edge))

    def due_in(self, window: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The samples, and when each is due."""
        first, end = self.due_before(window), self.due_before(window + 1)
        orders, middles = [], []
        for its_pass in range(first // self.count, end // self.count + 1):
            within = slice(max(0, first - its_pass * self.count), end - its_pass * self.count)
            order, middle = self.shuffled(its_pass)
            orders.append(order[within])
            middles.append(middle[within])
        return np.concatenate(orders), np.concatenate(middles) / self.share


def _shuffled(
    lengths: NDArray[Any], size: int, key: tuple[int, ...], draw: np.random.RandomState, its_pass: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A pass's order, and the source's tokens up to the middle of each sample."""
    draw.seed([key[0], its_pass, *key[1:]])
    order = draw.permutation(len(lengths))
    return order, its_pass * size + lengths[order].cumsum() - lengths[order] / 2
