"""Whether the attention kernels still compute what `plain_attention` defines, which users may edit."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from pocketmind.console import say_once
from pocketmind.model.config import LMConfig
from pocketmind.model.kernels.fast_attention import attend_from_the_end, on_the_side

Definition = Callable[..., Tensor]
_SHORTEST = 64  # up to here every token asks. In a longer sequence the last few do, which see the furthest


def kernels_match(definition: Definition, config: LMConfig, length: int) -> bool:
    """For sequences up to this long. A window, for one, changes nothing in those that fit inside it."""
    if torch.compiler.is_compiling():  # whoever runs compiled decoding asks first
        return True
    if _match(definition, config, max(_SHORTEST, 1 << (length - 1).bit_length())):
        return True
    say_once(
        "Your plain_attention (model/attention.py) is running in place of the fast kernels, since it "
        "computes something else. It is slower, and on long sequences it needs more memory."
    )
    return False


@lru_cache(maxsize=256)
def _match(definition: Definition, config: LMConfig, length: int) -> bool:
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
            results = [
                (output, *torch.autograd.grad(output, inputs, upstream))
                for output in (defined, attend_from_the_end(q, k, v))
            ]
        except RuntimeError:  # it may need a GPU; and if it has a bug, running it will show where
            return False
        return all((one - other).norm() < 1e-4 * other.norm() for one, other in zip(*results, strict=True))
