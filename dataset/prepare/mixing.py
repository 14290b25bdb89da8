"""--data_weights: several sources, each with its own share of the tokens."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pocketmind.dataset.prepare.corpus import Corpus, combined_fingerprint
from pocketmind.dataset.prepare.fitting import FittedCorpus
from pocketmind.model.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Mixture:
    """The sources' samples, numbered one source after another. It answers as one FittedCorpus does."""

    parts: Sequence[FittedCorpus]
    names: Sequence[str]
    weights: Sequence[float]

    @cached_property
    def starts(self) -> list[int]:
        return [int(start) for start in np.cumsum([0, *map(len, self.parts)])]

    @cached_property
    def shares(self) -> list[float]:
        return [weight / sum(self.weights) for weight in self.weights]

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.concatenate([part.lengths for part in self.parts])

    @cached_property
    def epoch_lengths(self) -> NDArray[np.int64]:
        """About those of one epoch, which has as many tokens as all the sources together."""
        tokens = int(self.lengths.sum())
        counts = (
            max(1, round(s * tokens / p.lengths.mean())) for p, s in zip(self.parts, self.shares, strict=True)
        )
        picks = zip(self.parts, counts, strict=True)
        return np.concatenate([part.lengths[np.arange(n) * len(part) // n] for part, n in picks])

    @property
    def fingerprint(self) -> str:
        return combined_fingerprint(part.fingerprint for part in self.parts)

    @property
    def files(self) -> list[Path]:
        return [file for part in self.parts for file in part.files]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> list[tuple[NDArray[np.int64], NDArray[np.bool_]]]:
        part, index = self._find(index)
        return part[index]

    def record_of(self, index: int) -> tuple[Corpus, int]:
        part, index = self._find(index)
        return part.record_of(index)

    def longest_sequence(self) -> int:
        return max(part.longest_sequence() for part in self.parts)

    def summary(self) -> str:
        return "".join(f"\n  {n}: {part.summary()}" for n, part in zip(self.names, self.parts, strict=True))

    def warnings(self, tokenizer: Tokenizer) -> list[str]:
        return [warning for part in self.parts for warning in part.warnings(tokenizer)]

    def passes(self, epochs: float) -> list[float]:
        """Over each source."""
        tokens = epochs * int(self.lengths.sum())
        return [
            share * tokens / int(p.lengths.sum()) for p, share in zip(self.parts, self.shares, strict=True)
        ]

    def _find(self, index: int) -> tuple[FittedCorpus, int]:
        number = bisect_right(self.starts, index) - 1
        return self.parts[number], index - self.starts[number]


Samples = FittedCorpus | Mixture
