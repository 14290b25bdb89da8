"""Grouped-query attention over packed sequences.

The model sees one flat row of tokens, with no padding to waste work on:

    tokens     A A A A A B B B C C C C      three sequences, end to end
    positions  0 1 2 3 4 0 1 2 0 1 2 3

Most layers treat each token alone, and need not know. One that mixes tokens must not let B see A,
so it goes through a `Layout`: `Packed` here for training, and two more in generation/kv_cache.py.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from pocketmind.hardware import fits_varlen, send
from pocketmind.model.kernels.fast_attention import (
    attend_in_groups,
    similar_lengths,
    varlen_attention,
    varlen_works,
)


class Layout(Protocol):
    """Which tokens may look at which. A token sees its own sequence, up to itself."""

    positions: Tensor  # [tokens], each token's place in its own sequence

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """`plain_attention`, below, on each sequence. Once a block: that is what the KV cache holds."""

    def previous(self, x: Tensor) -> Tensor:
        """x [tokens, width] -> each token's predecessor in its sequence; zeros where there is none.

        The stock model does not call it. It is for other layers that mix tokens, as in plus.py.
        Apply it twice to look two back. In chat it remembers the last token, which is no longer in x.
        """


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention on one sequence, as its formula: q [length, n_heads, head_dim] -> the same shape.

    k and v are [length, kv_heads, head_dim]. This is the definition, and is not run in training:
    the kernels are tested against it, and give the same without holding every score.
    """
    length, n_heads, head_dim = q.shape
    k, v = (x.repeat_interleave(n_heads // x.shape[1], dim=1) for x in (k, v))  # a group shares one head
    scores = torch.einsum("qhd,khd->hqk", q, k) / head_dim**0.5  # [n_heads, length, length]
    future = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
    weights = scores.masked_fill(future, -torch.inf).softmax(-1)  # seeing the next token would be cheating
    return torch.einsum("hqk,khd->qhd", weights, v)  # each token takes a weighted mean of the values


class Packed:
    """Whole sequences laid end to end."""

    def __init__(self, lengths: Sequence[int], device: torch.device, filler: int = 0) -> None:
        """`filler` tokens at the end round the total to a common size, as a sequence of their own."""
        self.real_tokens = sum(lengths)
        self.lengths = [*lengths, filler] if filler else list(lengths)
        starts = np.cumsum([0, *self.lengths])  # [sequences + 1]
        self.starts = send(starts.astype(np.int32), device)
        self.positions = send(np.arange(starts[-1]) - np.repeat(starts[:-1], self.lengths), device)
        self.routing: dict[nn.Module, Tensor] = {}  # each mixture of experts notes here where the tokens went

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        if fits_varlen(q.device, q.dtype, q.shape[-1], dropout) and varlen_works(q.device):
            return varlen_attention(q, k, v, self.starts, max(self.lengths))  # FlashAttention: one call
        return attend_in_groups(q, k, v, self._groups, self.positions, dropout)

    def previous(self, x: Tensor) -> Tensor:
        return x.roll(1, dims=0).masked_fill(self.positions[:, None] == 0, 0)

    @cached_property
    def _groups(self) -> list[list[int]]:
        return similar_lengths(self.lengths, self.positions.device.type)
