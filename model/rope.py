"""Rotary position embedding (RoPE), and YaRN to stretch it past the trained length."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from .config import LMConfig

Rotation = tuple[Tensor, Tensor]  # cosine and signed sine, each [tokens, 1, head_dim]


def rotation_at(positions: Tensor, config: LMConfig) -> Rotation:
    """How far to turn the queries and keys of tokens at `positions` [tokens]."""
    angles = positions[:, None, None] * _frequencies(config, positions.device)
    cos, sin = angles.cos(), angles.sin()
    if config.yarn_factor > 1:
        sharpen = 0.1 * math.log(config.yarn_factor) + 1  # more keys would otherwise flatten the softmax
        cos, sin = cos * sharpen, sin * sharpen
    return cos, sin


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair (x[i], x[i + head_dim/2]) of x [tokens, heads, head_dim]."""
    cos, sin = rotation
    partner = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)  # the two halves, swapped
    return torch.addcmul(x * cos, partner, sin).to(x.dtype)


@lru_cache(maxsize=16)
def _frequencies(config: LMConfig, device: torch.device) -> Tensor:
    """Radians per position, [head_dim]. Not a buffer, which `model.half()` would round."""
    with torch.inference_mode(False):
        pairs = torch.arange(config.head_dim // 2, dtype=torch.float32, device="cpu")
        frequencies = 1.0 / config.rope_theta ** (2 * pairs / config.head_dim)
        if config.yarn_factor > 1:
            # Pairs that turn 32 times or more within the trained length have seen every angle, and
            # stay. Those that turn less than once are slowed by the factor. Between them, a ramp.
            first = max(math.floor(_pair_that_turns(32, config)), 0)
            last = min(math.ceil(_pair_that_turns(1, config)), config.head_dim - 1)
            slowed = ((pairs - first) / max(last - first, 0.001)).clamp(0, 1)
            frequencies = frequencies * (1 - slowed + slowed / config.yarn_factor)
        # (a, b) turns to (a cos - b sin, b cos + a sin): the first half's minus sign goes in its angle.
        return torch.cat([-frequencies, frequencies]).to(device)


def _pair_that_turns(turns: int, config: LMConfig) -> float:
    radians_per_turn = 2 * math.pi
    return (
        config.head_dim
        * math.log(config.max_seq_len / (turns * radians_per_turn))
        / (2 * math.log(config.rope_theta))
    )
