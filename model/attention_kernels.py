"""Causal attention on rows of equal length: torch's fused kernel, or plain products where they win."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256
LONGEST_IN_BLOCKS = 512  # blocks keep their probabilities for the backward pass; longer rows cannot afford it


def causal_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
    """softmax(q k^T / sqrt(head_dim)) v with no look ahead, on [rows, length, heads, head_dim]."""
    short = 1 < q.shape[1] <= LONGEST_IN_BLOCKS
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and short and not dropout:
        return _in_blocks(q, k, v)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if q.device.type != "cpu":
        # In float32, or before Ampere, CUDA has no fused kernel for shared K/V heads, and would
        # silently store every score instead. Repeating them is far cheaper.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    shared_heads = q.shape[1] != k.shape[1]
    output = F.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=shared_heads
    )
    return output.transpose(1, 2)


def _in_blocks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The formula as written, for a block of queries at a time, against the keys up to that block's end.

    torch's fused CPU kernel gains nothing from bfloat16, while these products run twice as fast in it.
    """
    rows, length, heads, head_dim = q.shape
    kv_heads, group = k.shape[2], heads // k.shape[2]
    q, k, v = (F.pad(x, (0, 0, 0, 0, 0, -length % 32)) for x in (q * head_dim**-0.5, k, v))  # few sizes
    # The heads that share a key go on consecutive lines: q is [rows * kv_heads, length * group, head_dim].
    q, k, v = (
        x.unflatten(2, (kv_heads, -1)).transpose(1, 2).reshape(rows * kv_heads, -1, head_dim)
        for x in (q, k, v)
    )
    outputs, end = [], 0
    for queries in q.split(BLOCK * group, dim=1):
        start, end = end, end + queries.shape[1] // group
        scores = torch.baddbmm(_future(group)[start * group : end * group, :end], queries, k[:, :end].mT)
        outputs.append(scores.softmax(-1) @ v[:, :end])
    output = torch.cat(outputs, dim=1).view(rows, kv_heads, end, group * head_dim).transpose(1, 2)
    return output[:, :length].reshape(rows, length, heads, head_dim)


@cache
def _future(group: int) -> Tensor:
    """Minus infinity wherever a query would look ahead, [length * group, length]."""
    with torch.inference_mode(False):
        square = torch.full((LONGEST_IN_BLOCKS, LONGEST_IN_BLOCKS), -torch.inf, dtype=torch.bfloat16)
        return square.triu(1).repeat_interleave(group, dim=0)
