"""YaRN: stretch RoPE past the length that a model was trained at. At yarn_factor 1 it does nothing."""

import math

import torch
from torch import Tensor

from .config import LMConfig


def stretch(frequencies: Tensor, config: LMConfig) -> Tensor:
    """Slow RoPE's frequencies [head_dim / 2], so that a longer text meets no angle that is new.

    Pairs that turn 32 times or more within the trained length have seen every angle, and stay.
    Those that turn less than once are slowed by the factor. Between them, a ramp.
    """
    if config.yarn_factor == 1:
        return frequencies
    first = max(math.floor(_pair_that_turns(32, config)), 0)
    last = min(math.ceil(_pair_that_turns(1, config)), config.head_dim - 1)
    pairs = torch.arange(len(frequencies), dtype=torch.float32, device=frequencies.device)
    slowed = ((pairs - first) / max(last - first, 0.001)).clamp(0, 1)
    return frequencies * (1 - slowed + slowed / config.yarn_factor)


def sharpen(x: Tensor, config: LMConfig) -> Tensor:
    """Scale RoPE's cosines or sines up, since more keys would otherwise flatten the softmax."""
    return x if config.yarn_factor == 1 else x * (0.1 * math.log(config.yarn_factor) + 1)


def _pair_that_turns(turns: int, config: LMConfig) -> float:
    radians_per_turn = 2 * math.pi
    return (
        config.head_dim
        * math.log(config.max_seq_len / (turns * radians_per_turn))
        / (2 * math.log(config.rope_theta))
    )
