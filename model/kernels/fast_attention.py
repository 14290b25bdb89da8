"""Causal attention three ways: torch's fused kernel, plain matmuls, and FlashAttention on packed input."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from pocketmind.errors import first_line

BLOCK = 256  # queries that the plain matmuls take at a time
LONGEST_IN_BLOCKS = 512  # blocks keep their probabilities for the backward pass; longer rows cannot afford it


def attend_in_groups(
    q: Tensor, k: Tensor, v: Tensor, groups: list[list[int]], positions: Tensor, dropout: float
) -> Tensor:
    """On [tokens, heads, head_dim], with one call for each group of `similar_lengths`."""
    sizes = [sum(group) for group in groups]
    parts = zip(groups, *(x.split(sizes) for x in (positions, q, k, v)), strict=True)
    return torch.cat([_side_by_side(group, at, q, k, v, dropout) for group, at, q, k, v in parts])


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


def causal_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
    """softmax(q k^T / sqrt(head_dim)) v with no look ahead, on [rows, length, heads, head_dim]."""
    short = 1 < q.shape[1] <= LONGEST_IN_BLOCKS
    allowed = torch.backends.cuda.math_sdp_enabled()  # so that torch's sdpa_kernel() can rule it out
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and short and not dropout and allowed:
        return _in_blocks(q, k, v)
    return fused_attention(*_heads_first(q, k, v), dropout_p=dropout, is_causal=True).transpose(1, 2)


def attend_from_the_end(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention on one sequence [length, heads, head_dim], where q has only its last tokens."""
    if len(q) == len(k):
        return causal_attention(q[None], k[None], v[None])[0]
    mask = q.new_full((len(q), len(k)), -torch.inf).triu(len(k) - len(q) + 1)
    return fused_attention(*_heads_first(q[None], k[None], v[None]), mask)[0].transpose(0, 1)


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From [rows, length, heads, head_dim] to [rows, heads, length, head_dim], for torch's kernel."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if q.device.type != "cpu":
        # In float32, or before Ampere, CUDA has no fused kernel for shared K/V heads, and would
        # silently store every score instead. Repeating them is far cheaper.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    return q, k, v


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """torch's own, on [rows, heads, length, head_dim], but never through cuDNN.

    An H100 would choose that first. It plans again for every new length, and is reported to decode
    wrongly with few KV heads (pytorch issue 193893).
    """
    if mask is not None and torch.compiler.is_compiling():  # one token's: so written, it joins its neighbours
        scores: Tensor = (q[:, :, :, None].float() * k[:, :, None]).sum(-1) * q.shape[-1] ** -0.5 + mask
        return (scores.softmax(-1)[..., None] * v[:, :, None]).sum(-2).to(q.dtype)
    if not q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1], **options)
    was_allowed = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return F.scaled_dot_product_attention(q, k, v, mask, **options)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_allowed)


def _in_blocks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The formula as written, for a block of queries at a time, against the keys up to that block's end.

    torch's fused CPU kernel gains nothing from bfloat16, while these matmuls run twice as fast in it.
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


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int) -> Tensor:
    """On [tokens, heads, head_dim]. FlashAttention reads the boundaries, starts [sequences + 1], itself."""
    from torch.nn.attention.varlen import varlen_attn  # here, since it takes seconds: it imports the compiler

    grouped = {"enable_gqa": True}
    if torch.__version__ < "2.12":  # which does not promise to share K/V heads
        k, v, grouped = *(x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v)), {}
    bounds = (starts, starts, longest, longest)
    output: Tensor = varlen_attn(q, k, v, *bounds, window_size=(-1, 0), **grouped)  # type: ignore
    return output


@contextmanager
def on_the_side() -> Iterator[None]:
    """For a self-test. It may first be needed inside a pass, whose modes and hooks are not meant for it."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
        saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        yield


@cache
def varlen_works(device: torch.device) -> bool:
    """Try it once against the CPU. Its arguments have changed between versions of torch, and a model that
    could look ahead would seem to train very well."""
    lengths = [131, 1, 37, 7]  # one is longer than the kernel's blocks
    draw = torch.Generator().manual_seed(0)  # its own, so that dropout's masks do not move
    try:
        with on_the_side():
            *inputs, upstream = (torch.randn(sum(lengths), n, 64, generator=draw) for n in (4, 2, 2, 4))
            each = zip(*(x.requires_grad_()[None].split(lengths, dim=1) for x in inputs), strict=True)
            expected = torch.cat([causal_attention(*sequence)[0] for sequence in each])
            q, k, v = (x.to(device, torch.bfloat16) for x in inputs)
            starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
            found = varlen_attention(q, k, v, starts, max(lengths)).float().cpu()
            both = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (found, expected)]
            if not all(
                (ours - right).norm() < 0.03 * right.norm() for ours, right in zip(*both, strict=True)
            ):
                raise RuntimeError("its output or its gradients are wrong")
    except torch.OutOfMemoryError:  # not the kernel's fault, and the trainer recovers from it
        raise
    except Exception as error:
        reason = first_line(error)
        warnings.warn(
            f"FlashAttention failed a self-test ({reason}), so a slower path is used.", stacklevel=1
        )
        return False
    return True
