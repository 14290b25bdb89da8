"""Attention on a CPU, as plain matmuls: a block of the row's queries at a time, with the keys that they see.

torch's fused CPU kernel is slower, most of all in bfloat16, and would need a call for each sequence.
How many keys a block has depends on the batch. So this is a custom operation: the compiler keeps it in
its graph, and does not look inside.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

BLOCK = 64
LONGEST_KEPT = 512  # up to here masks and probabilities are kept. Past it, they are computed again


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, masks: Tensor) -> Tensor:
    """On [tokens, heads, head_dim]. Query i sees the keys from visible[i, 0] to visible[i, 1]."""
    (tokens, _, head_dim), kv_heads = q.shape, k.shape[1]
    # The heads that share a key go on consecutive lines: q is [kv_heads, tokens * group, head_dim].
    q = (q * head_dim**-0.5).unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
    q, k, v = (x.contiguous() for x in (q, k.transpose(0, 1), v.transpose(0, 1)))
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        output: Tensor = _operation(q, k, v, visible, masks)[0]
    else:  # an operation's first call imports the compiler, which takes seconds
        output = _forward(q, k, v, visible, masks)[0]
    return torch.unflatten(output, 1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


def all_masks(visible: Tensor) -> Tensor:
    """Every block's, end to end. Two zeros stand for none, since the compiler treats sizes 0 and 1 apart."""
    if (visible[:, 1] - visible[:, 0]).max() >= LONGEST_KEPT:
        return torch.zeros(2)
    return torch.cat([*(_mask(visible, *block).flatten() for block in _blocks(visible)), torch.zeros(2)])


def _blocks(visible: Tensor) -> list[tuple[int, int, int, int]]:
    """Each block's first query, and how many; and its keys likewise. Round numbers leave few sizes."""
    bounds, starts = visible.numpy(), np.arange(0, len(visible), BLOCK)
    ends = np.minimum(starts + BLOCK, len(bounds))
    first_keys = bounds[starts, 0] // 32 * 32
    columns = starts, ends - starts, first_keys, bounds[ends - 1, 1] + 1 - first_keys
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _mask(visible: Tensor, start: int, queries: int, first: int, keys: int) -> Tensor:
    """[queries, 1, keys], to be added to the scores."""
    index, own = torch.arange(first, first + keys), visible[start : start + queries, None]
    return torch.where((index < own[..., :1]) | (index > own[..., 1:]), -torch.inf, 0.0)


def _probabilities(
    q: Tensor, k: Tensor, visible: Tensor, masks: Tensor, kept: Tensor, are_known: bool
) -> Iterator[tuple[int, int, Tensor]]:
    """For each block: its first key, how many there are, and softmax(q k^T) as [kv_heads, lines, keys]."""
    kv_heads, group, is_kept, blocks = len(q), q.shape[1] // len(visible), len(masks) > 2, _blocks(visible)
    sizes, k = [queries * keys for _, queries, _, keys in blocks], k.mT
    if is_kept:
        places = kept.split([kv_heads * group * size for size in [*sizes, 2]])
        each_mask = masks.split([*sizes, 2])
    for i, (its_q, block) in enumerate(zip(q.split(BLOCK * group, 1), blocks, strict=True)):
        _, queries, first, keys = block
        p = (places[i] if is_kept else q.new_empty(kv_heads * group * sizes[i])).view(kv_heads, -1, keys)
        if not (is_kept and are_known):
            mask = each_mask[i].view(queries, 1, keys) if is_kept else _mask(visible, *block)
            torch.bmm(its_q, k.narrow(2, first, keys), out=p)
            p.view(kv_heads, queries, group, keys).add_(mask.to(p.dtype))
            torch.softmax(p, -1, out=p)
        yield first, keys, p


def _results(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Memory for the output, and for the probabilities that are kept."""
    heads = q.shape[0] * (q.shape[1] // visible.shape[0])
    return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(heads * masks.shape[0])


def _forward(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    output, kept = _results(q, k, v, visible, masks)
    blocks = _probabilities(q, k, visible, masks, kept, are_known=False)
    torch.cat([torch.bmm(p, v.narrow(1, first, keys)) for first, keys, p in blocks], dim=1, out=output)
    return output, kept


@torch.library.custom_op("pocketmind::attention_gradients", mutates_args=())
def _gradients(
    upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, masks: Tensor, kept: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    of_q, lines = [], BLOCK * (q.shape[1] // len(visible))
    of_k, of_v = (torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (k, v))
    blocks = (
        _probabilities(q, k, visible, masks, kept, are_known=True),
        q.split(lines, 1),
        upstream.split(lines, 1),
    )
    for (first, keys, p), its_q, of_output in zip(*blocks, strict=True):
        of_v.narrow(1, first, keys).add_(torch.bmm(p.mT, of_output))
        of_scores = torch.bmm(of_output, v.narrow(1, first, keys).mT)  # so far, that of p
        torch._softmax_backward_data(of_scores, p, -1, p.dtype, grad_input=of_scores)
        of_q.append(torch.bmm(of_scores, k.narrow(1, first, keys)))
        of_k.narrow(1, first, keys).add_(torch.bmm(of_scores.mT, its_q))
    return torch.cat(of_q, dim=1), of_k.to(k.dtype), of_v.to(v.dtype)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *_gradients(upstream.contiguous(), *ctx.saved_tensors), None, None


_operation = torch.library.custom_op("pocketmind::attention", _forward, mutates_args=())
_operation.register_fake(_results)
_operation.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda _, q, k, v, *rest: tuple(torch.empty_like(x) for x in (q, k, v)))
