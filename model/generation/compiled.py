"""One stream on a CPU, compiled: the whole step becomes one C++ function.

Reading the weights pushes Python out of the cache, so each call from it is slow. Compiling one block and
calling it for each was half as fast.
"""

import copy
import warnings
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pocketmind.console import say
from pocketmind.errors import first_line
from pocketmind.model.generation.decoding import Step, agree, decode
from pocketmind.model.generation.kv_cache import KVCache, Prefill, stored
from pocketmind.model.kernels.int8_weights import Int8Output, Int8Weights
from pocketmind.model.kernels.matmul import Linear
from pocketmind.model.transformer import Transformer

_STREAMS = 4  # a core reads memory faster from several places at once: 1.4 times, for these weights
_OPTIONS: dict[str, Any] = {
    "cpp_wrapper": True,  # or Python would make the step's 400 buffers, which takes a quarter of its time
    "size_asserts": False,  # torch has checked every size before the call
    "cpp.enable_floating_point_contract_flag": "fast",  # multiply and add in one instruction
}


class _OneRow(nn.Module):
    """A linear layer on x [1, inputs], as sums of products. The compiler widens each weight as it is read."""

    def __init__(self, weight: Tensor, scale: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach(), requires_grad=False)
        self.scale = None if scale is None else nn.Parameter(scale, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        row = stored(x.float())
        sums = torch.cat([(row * part.float()).sum(1) for part in self.weight.chunk(_STREAMS)])
        return (sums if self.scale is None else sums * self.scale).to(x.dtype)[None]


@torch.compile(fullgraph=True, options=_OPTIONS)
def _compiled_decode(copied: Transformer, cache: KVCache, inputs: Tensor, places: Tensor) -> Tensor:
    return decode(copied, cache, inputs, len(places))


def _step(copied: Transformer, cache: KVCache, inputs: Tensor, length: int) -> Tensor:
    places = torch.empty(length)  # a size can be marked as free to change, where a number cannot
    torch._dynamo.maybe_mark_dynamic(places, 0)
    return _compiled_decode(copied, cache, inputs, places)


def compile_for_decoding(model: Transformer, slots: int) -> Step | None:
    """`decode` for one row of a cache with this many slots. None, after saying why, if there is none."""
    if model.lm_head.weight.device.type != "cpu" or model.config.use_moe:
        say(
            "--use_compile is for dense models on a CPU, so it is left off. CUDA needs no compiler to decode."
        )
        return None
    say("Compiling, which takes a minute or two the first time.")
    step = partial(_step, _for_one_row(model))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lru_cache")  # RoPE's frequencies, which never change
            if agree(_try(step, model, slots), _try(partial(decode, model), model, slots)):
                return step
        reason = "it gave other logits"
    except Exception as error:  # the ways to lack a compiler are many, and differ by platform
        reason = first_line(error)
    say(f"Warning: torch.compile cannot decode this model here ({reason}), so a slower way is used.")
    return None


def _for_one_row(model: Transformer) -> Transformer:
    """It shares the model's weights."""
    copied = copy.deepcopy(
        model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    )
    if isinstance(copied.lm_head, Int8Output):
        copied.set_submodule("lm_head", copied.lm_head.rounded)
    for name, layer in list(copied.named_modules()):
        if isinstance(layer, Int8Weights):
            copied.set_submodule(name, _OneRow(layer.integers, layer.scale))
        elif isinstance(layer, Linear):
            copied.set_submodule(name, _OneRow(layer.weight))
    return copied


@torch.inference_mode()
def _try(step: Step, model: Transformer, slots: int) -> Tensor:
    cache = KVCache(model.config, slots, 301, like=model.lm_head.weight)
    for layer in cache.layers:  # what is compiled then serves a cache of any length
        torch._dynamo.maybe_mark_dynamic(layer, 3)
    model.hidden_states(torch.arange(10), Prefill(cache, 0, 10))
    return step(cache, torch.tensor([[10], [10]]), 11)
