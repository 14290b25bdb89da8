"""Grouped-query attention over packed sequences.

The model sees one flat row of tokens, [tokens, ...], with no padding. Every layer but attention
treats tokens one by one, so only attention must know where each sequence ends. A `Layout` tells it:
`Packed` here for training and scoring, and the two in kv_cache.py for generation.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from .config import LMConfig
from .hardware import fits_varlen, send
from .kernels.fast_attention import causal_attention, varlen_attention, varlen_works
from .layers import Linear, RMSNorm, apply_together
from .rope import Rotation, rotate


class Layout(Protocol):
    """Which tokens may look at which."""

    positions: Tensor  # [tokens], each token's place in its own sequence
    real: Tensor | None  # [tokens], False on filler; None if there is none

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """q [tokens, heads, head_dim] and k, v [tokens, kv_heads, head_dim] -> the shape of q."""


class Attention(nn.Module):
    """The weights on either side of `Layout.attend`."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.q_proj = Linear(config.d_model, config.n_heads * config.head_dim)
        self.k_proj = Linear(config.d_model, config.kv_heads * config.head_dim)
        self.v_proj = Linear(config.d_model, config.kv_heads * config.head_dim)
        self.o_proj = Linear(config.n_heads * config.head_dim, config.d_model)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None

    def project(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """x [tokens, d_model] -> queries, keys and values, each [tokens, its heads, head_dim]."""
        projected = apply_together(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in projected)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        return rotate(q, rotation), rotate(k, rotation), v.contiguous()


class Packed:
    """Whole sequences laid end to end. A token sees its own sequence, up to itself."""

    def __init__(self, lengths: Sequence[int], device: torch.device, filler: int = 0) -> None:
        """`filler` tokens at the end round the total to a common size, as a sequence of their own."""
        self.lengths = [*lengths, filler] if filler else list(lengths)
        starts = np.cumsum([0, *self.lengths])
        index = np.arange(starts[-1])
        positions = index - np.repeat(starts[:-1], self.lengths)
        self.positions = send(positions, device)
        self.real: Tensor | None = send(index < sum(lengths), device)
        self.starts = send(starts.astype(np.int32), device)
        self.longest = max(self.lengths)

    @cached_property
    def groups(self) -> list[list[int]]:
        return similar_lengths(self.lengths, self.positions.device.type)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        if fits_varlen(q.device, q.dtype, q.shape[-1], dropout) and varlen_works(q.device):
            return varlen_attention(q, k, v, self.starts, self.longest)
        sizes = [sum(group) for group in self.groups]
        parts = zip(self.groups, *(x.split(sizes) for x in (self.positions, q, k, v)), strict=True)
        return torch.cat([_side_by_side(group, at, q, k, v, dropout) for group, at, q, k, v in parts])


def similar_lengths(lengths: Sequence[int], device_type: str) -> list[list[int]]:
    """Runs of sequences that one call can take together, with at most a quarter more for padding."""
    groups: list[list[int]] = []
    for length in lengths:
        joined = [*groups[-1], length] if groups else [length]
        alone = device_type == "cpu" and max(joined) >= 64  # there a call is cheap beside the work in it
        if groups and not alone and len(joined) * max(joined) <= 1.25 * sum(joined):
            groups[-1] = joined
        else:
            groups.append([length])
    return groups


def _side_by_side(
    lengths: list[int], positions: Tensor, q: Tensor, k: Tensor, v: Tensor, dropout: float
) -> Tensor:
    """Attention on sequences padded to the longest. Causality hides the padding, so it needs no mask."""
    rows, longest = len(lengths), max(lengths)
    if min(lengths) == longest:
        q, k, v = (x.unflatten(0, (rows, longest)) for x in (q, k, v))
        return causal_attention(q, k, v, dropout).flatten(0, 1)
    slots = (positions == 0).cumsum(0).sub(1) * longest + positions  # [tokens]

    def spread(x: Tensor) -> Tensor:
        padded = x.new_zeros(rows * longest, *x.shape[1:]).index_put_((slots,), x)
        return padded.reshape(rows, longest, *x.shape[1:])

    return causal_attention(spread(q), spread(k), spread(v), dropout).flatten(0, 1).index_select(0, slots)
