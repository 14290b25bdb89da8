"""A step number -> that step's samples -> micro-batches that fit in memory.

By now the text is token ids, in a cache on disk. encoding.py made them: a document is
<|im_start|> text <|im_end|>, and a conversation is laid out by model/chat.py. Beside the ids is a
loss mask, which is True where a token is to be predicted: all of a document, but only a chat's answers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pocketmind.dataset.prepare.mixing import Samples
from pocketmind.errors import InputError
from pocketmind.hardware import send
from pocketmind.model.kernels.fast_packed import FastPacked


@dataclass(frozen=True)
class Sample:
    """One thing to learn from: a text, a conversation, or the two sides of a preference pair."""

    id: int
    sequences: list[tuple[NDArray[np.int64], NDArray[np.bool_]]]  # token ids and loss mask, each [length + 1]
    # What else its objective needs: arrays with a value for each target, or for each sequence.
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    group: int = 0  # in RL, the replies to one prompt, which are kept side by side

    @cached_property
    def length(self) -> int:
        """Input positions: a sequence's last token is predicted, but never read."""
        return sum(len(ids) - 1 for ids, _ in self.sequences)

    @cached_property
    def targets_by_sequence(self) -> list[int]:
        """Tokens that carry loss."""
        return [int(np.count_nonzero(mask[1:])) for _, mask in self.sequences]

    @property
    def n_targets(self) -> int:
        return sum(self.targets_by_sequence)


class Source(Protocol):
    """Where a stage's samples come from. Every process must give the same answers."""

    def samples(self, step: int) -> list[Sample]:
        """Asked once for each step, just before it. Steps count from 1."""

    def held_out(self) -> list[Sample]:
        """Samples that are never trained on, to see whether the model learns or only memorises."""


class FileSource:
    """The usual source. Each epoch is one shuffle of all the samples, cut into steps of `step_size`.

    The seed and the step's number alone decide its samples, so a resumed run needs no loader's state.
    """

    def __init__(
        self,
        train: Samples,
        validation: Samples,
        step_size: int,
        seed: int,
        drop_last: bool = False,
        curriculum: bool = False,
        shuffle: int = 0,
    ) -> None:
        """Each `shuffle` gives other orders under one seed, so that a run does not replay its parent's."""
        self.train, self.validation, self.shuffle = train, validation, shuffle
        self.step_size, self.seed, self.curriculum = step_size, seed, curriculum
        self.steps_per_epoch = len(train) // step_size if drop_last else -(-len(train) // step_size)
        if not self.steps_per_epoch:
            raise InputError(
                f"--drop_last would drop all {len(train)} samples, since a step takes {step_size}. "
                "Leave it out, or lower --batch_size or --accumulation_steps."
            )
        self._epoch, self._order = -1, np.arange(0, dtype=np.int32)

    def samples(self, step: int) -> list[Sample]:
        return [Sample(index, self.train[index]) for index in self.indices(step)]

    def held_out(self) -> list[Sample]:
        """Their ids follow the training samples', so that an id names one sample in the whole run."""
        return [Sample(len(self.train) + i, self.validation[i]) for i in range(len(self.validation))]

    def indices(self, step: int) -> list[int]:
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            order = np.arange(len(self.train), dtype=np.int32)
            key = [self.seed, epoch, self.shuffle] if self.shuffle else [self.seed, epoch]
            np.random.RandomState(key).shuffle(order)  # a stream that numpy never changes
            order = order[: self.steps_per_epoch * self.step_size]
            if self.curriculum and epoch == 0:  # short texts first
                order = order[np.argsort(self.train.lengths[order], kind="stable")]
            self._epoch, self._order = epoch, order
        return [int(index) for index in self._order[place * self.step_size : (place + 1) * self.step_size]]


@dataclass(frozen=True)
class Batch:
    """A micro-batch: as much of a step as runs at once. Its sequences lie end to end, and none is padded.

    For the ids [1 7 8 2], all of them predicted, and [1 5 9 2] with only the last two:

        tokens   1 7 8 1 5 9    lengths 3 3
        scored   0 1 2   4 5
        targets  7 8 2   9 2
    """

    tokens: Tensor  # [sum(lengths) + filler], the model's input
    scored: Tensor  # [targets], the positions whose next token carries loss
    targets: Tensor  # [targets], those next tokens
    extras: dict[str, Tensor]  # the samples' extras, joined in the same order
    lengths: list[int]  # each sequence's positions
    n_targets: list[int]  # and its targets
    filler: int  # unscored tokens at the very end, which round the row's size: see fixed_sizes
    samples: Sequence[Sample]
    step_samples: Sequence[Sample]  # all of the step's, in every micro-batch and process

    def to(self, device: torch.device) -> "Batch":
        tokens, scored, targets = (send(x, device) for x in (self.tokens, self.scored, self.targets))
        extras = {name: send(x, device) for name, x in self.extras.items()}
        return replace(self, tokens=tokens, scored=scored, targets=targets, extras=extras)

    @property
    def sample_ids(self) -> list[int]:
        return [sample.id for sample in self.samples]

    @cached_property
    def layout(self) -> FastPacked:
        """`Packed` of model/attention.py, with fast kernels. The filler is sequences of its own."""
        each = [len(ids) - 1 for sample in self.step_samples for ids, _ in sample.sequences]
        longest = 1 << (max(each) - 1).bit_length()
        filler = [min(longest, left) for left in range(self.filler, 0, -longest)]
        # Room for more sequences than it has, so that the next batch of this size has the same shapes.
        size = sum(self.lengths) + self.filler
        places = min(len(each) + size // longest + 1, size // 16)
        return FastPacked([*self.lengths, *filler], self.tokens.device, places, longest)

    def sum_by_sequence(self, values: Tensor) -> Tensor:  # [targets] -> [sequences]
        return torch.stack([part.sum() for part in values.split(self.n_targets)])


def collate_fn(
    samples: Sequence[Sample],
    token_budget: int,
    max_batch_size: int | None = None,
    my_part: Callable[[Sequence[Sample]], list[Sample]] = list,
) -> list[Batch]:
    """Cut a step's samples into micro-batches of at most `token_budget` positions. No sample is split.

    With several GPUs, `my_part` picks this process's samples.
    """
    groups: list[list[Sample]] = []
    totals: list[int] = []
    # The longest first, each into the first micro-batch with room. Short ones are then left to fill the gaps.
    for sample in sorted(my_part(samples), key=lambda sample: (sample.group, -sample.length)):
        with_room = (i for i, total in enumerate(totals) if total + sample.length <= token_budget)
        place = next((i for i in with_room if len(groups[i]) != max_batch_size), len(groups))
        if place == len(groups):
            groups.append([])
            totals.append(0)
        groups[place].append(sample)
        totals[place] += sample.length
    sizes = fixed_sizes(totals, token_budget)
    return [_pack(group, samples, size) for group, size in zip(groups, sizes, strict=True)]


def fixed_sizes(totals: list[int], token_budget: int) -> list[int]:
    """Round a step's micro-batches up to multiples of one power of two. That adds at most 3% to the step.

    A few sizes then come again and again. Matmul libraries prepare a kernel for each, as CUDA graphs would.
    """
    for power in range(sum(totals).bit_length() - 6, 0, -1):
        sizes = [max(total, min(total + -total % 2**power, token_budget)) for total in totals]
        if sum(sizes) <= sum(totals) * 33 / 32:
            return sizes
    return totals


def _pack(samples: Sequence[Sample], step: Sequence[Sample], size: int) -> Batch:
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    lengths = [len(ids) - 1 for ids, _ in sequences]
    filler = size - sum(lengths)

    # Position i reads token i and predicts token i + 1: the same ids, shifted by one.
    inputs = np.concatenate([*(ids[:-1] for ids, _ in sequences), np.zeros(filler, np.int64)])
    following = np.concatenate([ids[1:] for ids, _ in sequences])
    scored = np.flatnonzero(np.concatenate([mask[1:] for _, mask in sequences]))
    extras = {name: np.concatenate([sample.extras[name] for sample in samples]) for name in samples[0].extras}
    return Batch(
        tokens=torch.from_numpy(inputs),
        scored=torch.from_numpy(scored),
        targets=torch.from_numpy(following[scored]),
        extras={name: torch.from_numpy(values) for name, values in extras.items()},
        lengths=lengths,
        n_targets=[count for sample in samples for count in sample.targets_by_sequence],
        filler=filler,
        samples=samples,
        step_samples=step,
    )
