"""How far a score can be trusted, and how a model's differs from the first model's.

Both see the same records, so a hard record counts against neither.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pocketmind.trainer.report.ranking import mean_interval

_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations


@dataclass
class Scored:
    """One model's scores, and what they were made of."""

    tokenizer: str  # its fingerprint
    scores: dict[str, Any]
    records: NDArray[np.float64] | None = None  # [nats, tokens, bytes; records]
    predictions: list[dict[str, Any]] = field(default_factory=list)


def gaps(model: Scored, first: Scored) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if model.records is not None and first.records is not None:
        # A token is another amount of text under another tokenizer. A byte is not.
        is_alike = model.tokenizer == first.tokenizer
        unit, row, scale = ("loss", 1, 1.0) if is_alike else ("bits_per_byte", 2, math.log(2))
        scored = (model.records[1] > 0) | (first.records[1] > 0)
        ours, theirs = (
            _by_record(r[0, scored] / scale, r[row, scored]) for r in (model.records, first.records)
        )
        interval = list(mean_interval((ours - theirs).tolist())) if len(ours) > 1 else None
        found |= {"gap": model.scores[unit] - first.scores[unit], "gap_interval": interval, "gap_in": unit}
    for kind, name in (("answer", "answer_gap"), ("exam", "accuracy_gap")):
        both = ([p["verdict"] for p in each.predictions if p["kind"] == kind] for each in (model, first))
        if changes := [new - old for new, old in zip(*both, strict=True) if new is not None]:
            found[name] = sum(changes) / len(changes)
            found[f"{name}_interval"] = paired_interval(changes.count(1), changes.count(-1), len(changes))
    return found


def _by_record(sums: NDArray[np.float64], sizes: NDArray[np.float64]) -> NDArray[np.float64]:
    """A loss is a ratio of two sums. These have it as their mean, and vary as it does (the delta method)."""
    ratio = sums.sum() / max(1, sizes.sum())
    values: NDArray[np.float64] = ratio + (sums - ratio * sizes) * len(sizes) / max(1, sizes.sum())
    return values


def wilson_interval(hits: int, total: int) -> list[float]:
    """The 95% interval. Unlike share ± 2 standard errors, it holds up for few questions and near 0 or 1."""
    middle = (hits + _Z**2 / 2) / (total + _Z**2)
    margin = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    return [0.0 if hits == 0 else middle - margin, 1.0 if hits == total else middle + margin]


def paired_interval(gained: int, lost: int, total: int) -> list[float]:
    """The 95% interval of a change in accuracy. Half a question is added to each case (Agresti and Min)."""
    total, changed = total + 2, gained + lost + 1
    gap = (gained - lost) / total
    margin = _Z * math.sqrt((changed / total - gap**2) / total)
    return [max(-1.0, gap - margin), min(1.0, gap + margin)]
