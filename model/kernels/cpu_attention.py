"""Attention on a CPU, as plain matmuls: a block of the row's queries at a time, with the keys that they see.

torch's fused CPU kernel is slower, most of all in bfloat16, and would need a call for each sequence.
How many keys a block has depends on the batch. So this is a custom operation: the compiler keeps it in
its graph, and does not look inside.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

BLOCK = 64
LONGEST_KEPT = (
    512  # up to here masks and probabilities are kept. Past it, they are computed again when needed
)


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
    return output.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


def all_masks(visible: Tensor) -> Tensor:
    """Every block's, end to end. Two zeros stand for none, since the compiler treats sizes 0 and 1 apart."""
    if (visible[:, 1] - visible[:, 0]).max() >= LONGEST_KEPT:
        return torch.zeros(2)
    return torch.cat([*(_mask(*block).flatten() for block in _blocks(visible)), torch.zeros(2)])


def _blocks(visible: Tensor) -> list[tuple[Tensor, slice]]:
    """Each block's part of `visible`, and its keys. They begin at a round number, to leave few sizes."""
    bounds = visible.numpy()
    ends = (bounds[start : start + BLOCK] for start in range(0, len(bounds), BLOCK))
    keys = (slice(int(part[0, 0]) // 32 * 32, int(part[-1, 1]) + 1) for part in ends)
    return list(zip(visible.split(BLOCK), keys, strict=True))


def _mask(visible: Tensor, keys: slice) -> Tensor:  # [queries, keys], to be added to the scores
    index = torch.arange(keys.start, keys.stop)
    return torch.where((index < visible[:, :1]) | (index > visible[:, 1:]), -torch.inf, 0.0)


def _probabilities(
    q: Tensor, k: Tensor, visible: Tensor, masks: Tensor, kept: Tensor, are_known: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each block: its lines of q, its keys, and softmax(q k^T) as [kv_heads, lines, keys]."""
    kv_heads, group, is_kept = len(q), q.shape[1] // len(visible), len(masks) > 2
    heads, line, at = kv_heads * group, 0, 0
    for its_visible, keys in _blocks(visible):
        queries, width = its_visible.shape[0], keys.stop - keys.start
        lines, size = slice(line, line + queries * group), queries * width
        p = kept[heads * at : heads * (at + size)] if is_kept else q.new_empty(heads * size)
        p = p.view(kv_heads, -1, width)
        if not (is_kept and are_known):
            mask = masks[at : at + size] if is_kept else _mask(its_visible, keys)
            torch.bmm(q[:, lines], k[:, keys].mT, out=p)
            p.view(kv_heads, queries, group, width).add_(mask.view(queries, 1, width).to(p.dtype))
            torch.softmax(p, -1, out=p)
        yield lines, keys, p
        line, at = lines.stop, at + size


def _results(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Memory for the output, and for the probabilities that are kept."""
    heads = q.shape[0] * (q.shape[1] // visible.shape[0])
    return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(heads * masks.shape[0])


def _forward(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    output, kept = _results(q, k, v, visible, masks)
    for lines, keys, p in _probabilities(q, k, visible, masks, kept, are_known=False):
        output[:, lines] = torch.bmm(p, v[:, keys])
    return output, kept


@torch.library.custom_op("pocketmind::attention_gradients", mutates_args=())
def _gradients(
    upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, masks: Tensor, kept: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    of_q = torch.empty_like(q)
    of_k, of_v = (torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (k, v))
    for lines, keys, p in _probabilities(q, k, visible, masks, kept, are_known=True):
        of_output = upstream[:, lines]
        of_v[:, keys].add_(torch.bmm(p.mT, of_output))
        of_p = torch.bmm(of_output, v[:, keys].mT)
        of_scores = torch.ops.aten._softmax_backward_data.out(of_p, p, -1, p.dtype, grad_input=of_p)
        of_q[:, lines] = torch.bmm(of_scores, k[:, keys])
        of_k[:, keys].add_(torch.bmm(of_scores.mT, q[:, lines]))
    return of_q, of_k.to(k.dtype), of_v.to(v.dtype)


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
