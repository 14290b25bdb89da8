"""--architecture plus: three cheap additions to each block, with which a model learns from fewer tokens.

A stock block spends its first lessons on finding out which token is here, and which came just before.
These hand it that, by lookups and element-wise work, so they add no matmul. Each starts as nothing.

This is also the worked example of changing the model: search transformer.py for `plus` to see where the
parts go in. Every look back goes through `layout.previous`, so samples stay apart and chat still works.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pocketmind.model.attention import Layout
from pocketmind.model.config import LMConfig

# Stored weights depend on these numbers: never change them.
_ROWS_PER_TOKEN, _MOST_ROWS = 5, 32_000
_SCATTER = 19_777  # a prime that sends neighbouring ids far apart in the table


class Lookups(NamedTuple):
    """What every block is told of the input, beside the residual stream."""

    tokens: Tensor  # [tokens]
    bigrams: Tensor  # [tokens, d_model]


class BigramEmbedding(nn.Module):
    """A vector for each pair of neighbouring tokens. There are too many pairs, so they share rows."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.table = _zero_table(min(_ROWS_PER_TOKEN * config.vocab_size, _MOST_ROWS), config.d_model)

    def forward(self, tokens: Tensor, layout: Layout) -> Lookups:
        before = layout.previous(tokens[:, None])[:, 0]  # [tokens]
        return Lookups(tokens, self.table((before * _SCATTER + tokens) % self.table.num_embeddings))


class BlockExtras(nn.Module):
    """One block's share of the three."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.bigram_gain = nn.Parameter(torch.full([1], 0.1))  # not zero, or the table could not learn
        self.values = _zero_table(config.vocab_size, config.kv_heads * config.head_dim)
        self.one_back = nn.Parameter(torch.zeros(config.d_model))
        self.two_back = nn.Parameter(torch.zeros(config.d_model))

    def add_bigrams(self, x: Tensor, lookups: Lookups) -> Tensor:  # [tokens, d_model] in and out
        """Given to every block, they help ten times as much as when added to the embeddings once."""
        return torch.addcmul(x, lookups.bigrams, self.bigram_gain)

    def add_values(self, v: Tensor, lookups: Lookups) -> Tensor:  # [tokens, kv_heads, head_dim] in and out
        """Value embeddings (after Zhou et al., 2024): attention can pass on which token it found."""
        own: Tensor = self.values(lookups.tokens)
        return v + own.view(v.shape).to(v.dtype)

    def convolve(self, x: Tensor, layout: Layout) -> Tensor:  # [tokens, d_model] in and out
        """A causal convolution, a channel at a time (Allen-Zhu, 2025): the feed-forward sees three tokens."""
        before = layout.previous(x)
        return x + self.one_back * before + self.two_back * layout.previous(before)


def _zero_table(rows: int, width: int) -> nn.Embedding:
    table = nn.Embedding(rows, width)
    nn.init.zeros_(table.weight)  # a row that training never met then adds no noise
    return table
