"""Grouped-query attention over packed sequences.

The model sees one flat row of tokens, [tokens, ...], with no padding. Every layer but attention
treats tokens one by one, so only attention must know where each sequence ends. A `Layout` tells it:
`Packed` here for training and scoring, and the two in kv_cache.py for generation.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from .attention_kernels import causal_attention
from .config import LMConfig
from .hardware import attention_kernel, send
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
            q, k = self.q_norm(q), self.k_norm(k)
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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        kernel = attention_kernel(q.device, q.dtype, q.shape[-1], dropout, len(q) / len(self.lengths))
        if kernel == "varlen":
            return self._in_one_kernel(q, k, v)
        if kernel == "one_by_one":
            return self._one_by_one(q, k, v, dropout)
        return self._side_by_side(q, k, v, dropout)

    def _in_one_kernel(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """FlashAttention reads the sequence boundaries itself."""
        # The kernel always took fewer K/V heads than query heads; from torch 2.12 we must say so.
        grouped = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
        bounds = (self.starts, self.starts, self.longest, self.longest)
        output: Tensor = varlen_attn(q, k, v, *bounds, window_size=(-1, 0), **grouped)  # type: ignore
        return output

    def _one_by_one(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """One call a sequence: no padding at all, where calls are cheap beside the work in them."""
        sequences = zip(*(x.split(self.lengths) for x in (q, k, v)), strict=True)
        return torch.cat([causal_attention(q[None], k[None], v[None], dropout)[0] for q, k, v in sequences])

    def _side_by_side(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """One call for all, padded to the longest. Causality hides the padding, so it needs no mask."""
        rows, longest = len(self.lengths), self.longest
        slots = (self.positions == 0).cumsum(0).sub(1) * longest + self.positions  # [tokens]

        def spread(x: Tensor) -> Tensor:
            return x.new_zeros(rows * longest, *x.shape[1:]).index_put_((slots,), x).unflatten(0, (rows, -1))

        return causal_attention(spread(q), spread(k), spread(v), dropout).flatten(0, 1).index_select(0, slots)
