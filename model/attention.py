"""Grouped-query attention over packed sequences.

The model sees one flat row of tokens, with no padding to waste work on:

    tokens     A A A A A B B B C C C C      three sequences, end to end
    positions  0 1 2 3 4 0 1 2 0 1 2 3

Most layers treat each token alone, and need not know. One that mixes tokens must not let B see A,
so it goes through a `Layout`: `Packed` here for training, and two more in generation/kv_cache.py.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pocketmind.hardware import fits_varlen, send
from pocketmind.model.config import LMConfig
from pocketmind.model.kernels import fast_attention
from pocketmind.model.kernels.equivalence import kernels_match


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, config: LMConfig, dropout: float = 0.0
) -> Tensor:
    """Attention on one sequence. An edit here changes training and chat alike: see `can_use_kernels`.

    q [queries, n_heads, head_dim] are the tokens at `positions` [queries]: all of them in training, and
    only the newest in chat. k and v [keys, kv_heads, head_dim] are the sequence's, from position 0.
    """
    _, n_heads, head_dim = q.shape
    k, v = (x.repeat_interleave(n_heads // x.shape[1], dim=1) for x in (k, v))  # a group shares one head
    scores = torch.einsum("qhd,khd->hqk", q, k) / head_dim**0.5  # [n_heads, queries, keys]
    distance = positions[:, None] - torch.arange(len(k), device=k.device)  # [queries, keys], how far back
    visible = distance >= 0  # seeing the next token would be cheating
    weights = F.dropout(scores.masked_fill(~visible, -torch.inf).softmax(-1), dropout)
    return torch.einsum("hqk,khd->qhd", weights, v)  # a weighted mean of the values, in the shape of q


def can_use_kernels(config: LMConfig, length: int) -> bool:
    """Fast kernels stand in for `plain_attention`, for as long as a test finds that they give the same."""
    return kernels_match(plain_attention, config, length)


class Layout(Protocol):
    """Which tokens of the row belong to which sequence."""

    positions: Tensor  # [tokens], each token's place in its own sequence

    def attend(self, q: Tensor, k: Tensor, v: Tensor, config: LMConfig, dropout: float) -> Tensor:
        """`plain_attention` on each sequence. Once a block: that is what the KV cache holds."""

    def previous(self, x: Tensor) -> Tensor:
        """x [tokens, width] -> each token's predecessor in its sequence; zeros where there is none.

        The stock model does not call it. It is for other layers that mix tokens, as in plus.py.
        Apply it twice to look two back. In chat it remembers the last token, which is no longer in x.
        """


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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, config: LMConfig, dropout: float) -> Tensor:
        if not can_use_kernels(config, max(self.lengths)):
            sequences = zip(*(x.split(self.lengths) for x in (q, k, v, self.positions)), strict=True)
            # `checkpoint` works the scores out again in the backward pass, since they are too large to keep.
            attend = partial(checkpoint, plain_attention, use_reentrant=False)
            return torch.cat([attend(*sequence, config, dropout) for sequence in sequences])
        # The same result, faster: one call on a recent GPU, or else one for each group of similar lengths.
        if fits_varlen(q.device, q.dtype, q.shape[-1], dropout) and fast_attention.varlen_works(q.device):
            return fast_attention.varlen_attention(q, k, v, self.starts, max(self.lengths))  # FlashAttention
        return fast_attention.attend_in_groups(q, k, v, self._groups, self.positions, dropout)

    def previous(self, x: Tensor) -> Tensor:
        return x.roll(1, dims=0).masked_fill(self.positions[:, None] == 0, 0)

    @cached_property
    def _groups(self) -> list[list[int]]:
        return fast_attention.similar_lengths(self.lengths, self.positions.device.type)
