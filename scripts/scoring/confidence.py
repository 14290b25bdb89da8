"""How far a share measured on a sample can be trusted."""

import math

_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations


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
