"""Attention where neither FlashAttention nor the CPU's kernel can run: a call for each group of lengths."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # torch.compiler.disable, without importing the compiler

from pocketmind.hardware import send
from pocketmind.model.kernels.fast_attention import fused_attention, heads_first


def attend_in_groups(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, dropout: float = 0.0) -> Tensor:
    """On [tokens, heads, head_dim]. `lengths` [sequences] is on the host, and may end in zeros."""
    if torch.compiler.is_compiling() and not dropout:
        output: Tensor = _operation(q, k, v, lengths)
        return output
    return _outside_the_graph(q, k, v, lengths, dropout)


@_disable_dynamo
def _outside_the_graph(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, dropout: float) -> Tensor:
    return _in_groups(q, k, v, lengths.tolist(), dropout)


def _in_groups(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], dropout: float = 0.0) -> Tensor:
    groups = similar_lengths([length for length in lengths if length], q.device.type)
    parts = zip(groups, *(x.split([sum(group) for group in groups]) for x in (q, k, v)), strict=True)
    return torch.cat([_side_by_side(group, q, k, v, dropout) for group, q, k, v in parts])


def similar_lengths(lengths: Sequence[int], device_type: str) -> list[list[int]]:
    """Runs of sequences that one call can take together, with at most a quarter more for padding."""
    groups: list[list[int]] = []
    for length in lengths:
        joined = [*groups[-1], length] if groups else [length]
        alone = device_type == "cpu" and len(joined) * max(joined) ** 2 > 2**18  # too large to cache
        if groups and not alone and len(joined) * max(joined) <= 1.25 * sum(joined):
            groups[-1] = joined
        else:
            groups.append([length])
    return groups


def _side_by_side(lengths: list[int], q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """Attention on sequences padded to the longest. Causality hides the padding, so it needs no mask."""
    rows, longest = len(lengths), max(lengths)
    is_padded = min(lengths) < longest
    if is_padded:
        slots = send(np.flatnonzero(np.arange(longest) < np.array(lengths)[:, None]), q.device)  # [tokens]
        q, k, v = (x.new_zeros(rows * longest, *x.shape[1:]).index_put((slots,), x) for x in (q, k, v))
    q, k, v = heads_first(*(x.unflatten(0, (rows, longest)) for x in (q, k, v)))
    output = fused_attention(q, k, v, dropout_p=dropout, is_causal=True).transpose(1, 2).flatten(0, 1)
    return output.index_select(0, slots) if is_padded else output


# The groups differ in every batch. As a custom operation they stay out of the compiler's sight, and the block
# stays one graph. Its backward pass runs the forward again, so it cannot serve with dropout.


@torch.library.custom_op("pocketmind::grouped_attention", mutates_args=())
def _operation(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    return _in_groups(q, k, v, lengths.tolist())


@torch.library.custom_op("pocketmind::grouped_attention_gradients", mutates_args=())
def _gradients(upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> list[Tensor]:
    backward = torch.func.vjp(partial(_in_groups, lengths=lengths.tolist()), q, k, v)[1]
    return [gradient.contiguous() for gradient in backward(upstream)]


_operation.register_fake(lambda q, k, v, lengths: q.new_empty(*q.shape[:2], v.shape[2]))
_gradients.register_fake(lambda upstream, q, k, v, lengths: [x.new_empty(x.shape) for x in (q, k, v)])
_operation.register_autograd(
    lambda ctx, upstream: (*_gradients(upstream, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
