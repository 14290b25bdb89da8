"""A step's samples -> micro-batches that fit in memory. How they are cut never changes the gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .steps import Sample


@dataclass(frozen=True)
class MicroBatch:
    """Sequences laid end to end, rather than padded to a rectangle."""

    tokens: NDArray[np.int64]  # [sum(lengths) + filler], the model's input
    lengths: list[int]  # of each sequence
    filler: int
    scored: NDArray[np.int64]  # [targets], the positions whose next token carries loss
    targets: NDArray[np.int64]  # [targets], those next tokens
    sample_ids: list[int]

    @property
    def sequence_of_target(self) -> NDArray[np.int64]:  # [targets]
        return np.searchsorted(np.cumsum(self.lengths), self.scored, side="right")


# For a process that must keep in step with the others but has no sample left: it carries no loss.
IDLE = MicroBatch(np.zeros(8, np.int64), [8], 0, np.zeros(0, np.int64), np.zeros(0, np.int64), [])


def collate_fn(
    samples: Sequence[Sample], token_budget: int, max_batch_size: int | None = None
) -> list[MicroBatch]:
    """Sort by length, then cut wherever one more sample would pass a limit. A sample is never divided."""
    groups: list[list[Sample]] = []
    room = 0
    for sample in sorted(samples, key=lambda sample: -sample.length):
        if sample.length > room or len(groups[-1]) == max_batch_size:
            groups.append([])
            room = token_budget
        groups[-1].append(sample)
        room -= sample.length
    return [_pack(group, token_budget) for group in groups]


def _pack(samples: Sequence[Sample], token_budget: int) -> MicroBatch:
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    lengths = [len(ids) - 1 for ids, _ in sequences]
    total = sum(lengths)
    # Matrix libraries prepare a kernel for each new size. Rounding up by at most 3% leaves few sizes.
    multiple = min(128, 2 ** max(0, total.bit_length() - 6))
    filler = min(-total % multiple, max(0, token_budget - total))
    tokens = np.concatenate([*(ids[:-1] for ids, _ in sequences), np.zeros(filler, np.int64)])
    following = np.concatenate([ids[1:] for ids, _ in sequences])
    scored = np.flatnonzero(np.concatenate([supervised[1:] for _, supervised in sequences]))
    return MicroBatch(tokens, lengths, filler, scored, following[scored], [sample.id for sample in samples])
