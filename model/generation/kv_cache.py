"""The keys and values of tokens already read, so that each new token costs one token's work."""

from collections.abc import Sequence
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import LMConfig
from ..kernels.fast_attention import causal_attention


class KVCache:
    """Allocated once, with one slot for each sequence being generated."""

    def __init__(self, config: LMConfig, slots: int, length: int, like: Tensor) -> None:
        # [layers, keys and values, slots, kv_heads, length, head_dim]. Zeros: a masked NaN would spread.
        self.memory = like.new_zeros(config.n_layers, 2, slots, config.kv_heads, length, config.head_dim)
        self._last_rows: list[Tensor] = []  # [slots, width] for each call of `Layout.previous` in a pass

    def move(self, source: int, target: int, length: int) -> None:
        self.memory[:, :, target, :, :length] = self.memory[:, :, source, :, :length]
        with torch.inference_mode():
            for rows in self._last_rows:
                rows[target] = rows[source]

    def last_rows(self, call: int, like: Tensor) -> Tensor:
        """What that call was given for each slot's latest token. Only running the model shows the widths."""
        if call == len(self._last_rows):
            self._last_rows.append(like.new_zeros(self.memory.shape[2], like.shape[1]))
        return self._last_rows[call]


class Prefill:
    """The layout of one whole prompt, whose keys and values go into `slot`."""

    def __init__(self, cache: KVCache, slot: int, length: int) -> None:
        self.positions = torch.arange(length, device=cache.memory.device)
        self.layers = iter(cache.memory[:, :, slot, :, :length])  # the blocks call `attend` in order
        self.cache, self.slot, self.calls = cache, slot, count()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        next(self.layers).copy_(torch.stack([k, v]).transpose(1, 2))
        return causal_attention(q[None], k[None], v[None])[0]

    def previous(self, x: Tensor) -> Tensor:
        self.cache.last_rows(next(self.calls), x)[self.slot] = x[-1]
        return F.pad(x[:-1], (0, 0, 1, 0))


class Decode:
    """The layout of one new token for each of the first slots, which hold `lengths` tokens so far."""

    def __init__(self, cache: KVCache, lengths: Sequence[int]) -> None:
        device, longest = cache.memory.device, max(lengths) + 1
        self.positions = torch.tensor(lengths, device=device)
        self.slots = torch.arange(len(lengths), device=device)
        used = cache.memory[:, :, : len(lengths), :, :longest]
        self.layers = zip(used[:, 0].unbind(), used[:, 1].unbind(), strict=True)
        self.cache, self.calls = cache, count()
        self.visible = None  # [slots, 1, 1, longest], needed only when the lengths differ
        if min(lengths) != max(lengths):
            self.visible = torch.arange(longest, device=device) <= self.positions[:, None, None, None]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        keys, values = next(self.layers)  # [slots, kv_heads, longest, head_dim]
        if self.visible is None:
            keys[:, :, -1], values[:, :, -1] = k, v
        else:
            keys[self.slots, :, self.positions], values[self.slots, :, self.positions] = k, v
        # The heads that share a key stand where several queries would, so the cache is read once.
        grouped = q.view(len(q), k.shape[1], -1, q.shape[2])
        return F.scaled_dot_product_attention(grouped, keys, values, self.visible).reshape(q.shape)

    def previous(self, x: Tensor) -> Tensor:
        rows = self.cache.last_rows(next(self.calls), x)[: len(x)]
        before = rows.clone()
        rows.copy_(x)
        return before
