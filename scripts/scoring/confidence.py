"""How far a share measured on a sample can be trusted."""

import math

_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations


def wilson_interval(hits: int, total: int) -> list[float]:
    """The 95% interval. Unlike share ± 2 standard errors, it holds up for few questions and near 0 or 1."""
    middle = (hits + _Z**2 / 2) / (total + _Z**2)
    margin = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    return [0.0 if hits == 0 else middle - margin, 1.0 if hits == total else middle + margin]
