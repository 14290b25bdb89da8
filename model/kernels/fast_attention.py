"""Causal attention by torch's fused kernel or by FlashAttention, and the tests that they must pass first."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from pocketmind.console import say_once
from pocketmind.errors import first_line
from pocketmind.model import attention
from pocketmind.model.config import LMConfig

_FLASH_SHARES_HEADS = torch.__version__ >= "2.12"
_SHORTEST = 64  # up to here every token asks. In a longer sequence the last few do, which see the furthest


def attend_from_the_end(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention on one sequence [length, heads, head_dim], where q may have only its last tokens."""
    mask = None if len(q) == len(k) else q.new_full((len(q), len(k)), -torch.inf).triu(len(k) - len(q) + 1)
    attended = fused_attention(*heads_first(q[None], k[None], v[None]), mask, is_causal=mask is None)
    return attended[0].transpose(0, 1)


def heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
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
    if not q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1], **options)
    was_allowed = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return F.scaled_dot_product_attention(q, k, v, mask, **options)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_allowed)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int) -> Tensor:
    """On [tokens, heads, head_dim]. FlashAttention reads the boundaries, starts [sequences + 1], itself."""
    from torch.nn.attention.varlen import varlen_attn  # here, since it takes seconds: it imports the compiler

    grouped = {"enable_gqa": True}
    if not _FLASH_SHARES_HEADS:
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
    lengths = [131, 1, 37, 7]  # one is longer than the kernel's blocks. As in training, empty ones follow
    draw = torch.Generator().manual_seed(0)  # its own, so that dropout's masks do not move
    try:
        with on_the_side():
            *inputs, upstream = (torch.randn(sum(lengths), n, 64, generator=draw) for n in (4, 2, 2, 4))
            each = zip(*(x.requires_grad_().split(lengths) for x in inputs), strict=True)
            expected = torch.cat([attend_from_the_end(*sequence) for sequence in each])
            q, k, v = (x.to(device, torch.bfloat16) for x in inputs)
            starts = torch.tensor([0, *accumulate([*lengths, 0, 0])], dtype=torch.int32, device=device)
            found = varlen_attention(q, k, v, starts, 256).float().cpu()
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


def can_use_kernels(config: LMConfig, length: int) -> bool:
    """Whether they compute what `plain_attention` defines, which users may edit, up to this length.

    A window, for one, changes nothing in those that fit inside it.
    """
    if torch.compiler.is_compiling():  # whoever runs compiled code asks first
        return True
    if _match(attention.plain_attention, config, max(_SHORTEST, 1 << (length - 1).bit_length())):
        return True
    say_once(
        "Your plain_attention (model/attention.py) is running in place of the fast kernels, since it "
        "computes something else. It is slower, and on long sequences it needs more memory."
    )
    return False


@lru_cache(maxsize=256)
def _match(definition: Callable[..., Tensor], config: LMConfig, length: int) -> bool:
    """Outputs and gradients, on random numbers."""
    if length > _SHORTEST and not _match(definition, config, length // 2):
        return False
    queries, draw = length if length == _SHORTEST else 8, torch.Generator().manual_seed(0)

    def random(tokens: int, heads: int) -> Tensor:
        return torch.randn(tokens, heads, config.head_dim, generator=draw, dtype=torch.float32)

    with on_the_side():
        # Small scores spread the weights over all the keys, and large ones meet any cap on them.
        q = random(queries, config.n_heads) * torch.logspace(-1, 1.5, 8).repeat(queries // 8)[:, None, None]
        k, v = random(length, config.kv_heads), random(length, config.kv_heads)
        inputs, upstream = [x.requires_grad_() for x in (q, k, v)], random(queries, config.n_heads)
        try:
            defined = definition(q, k, v, torch.arange(length - queries, length), config)
            results = [  # through a scalar: given `upstream` itself, autograd imports sympy, which is slow
                (output, *torch.autograd.grad((output * upstream).sum(), inputs))
                for output in (defined, attend_from_the_end(q, k, v))
            ]
        except RuntimeError:  # it may need a GPU; and if it has a bug, running it will show where
            return False
        return all((one - other).norm() < 1e-4 * other.norm() for one, other in zip(*results, strict=True))
