"""One stream on a CPU, compiled: the whole step becomes one C++ function.

Reading the weights pushes Python out of the cache, so each call from it is slow. Compiling one block and
calling it for each was half as fast.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pocketmind.console import say
from pocketmind.errors import first_line
from pocketmind.model.generation.decoding import Step, agree, decode
from pocketmind.model.generation.kv_cache import KVCache, Prefill
from pocketmind.model.transformer import Transformer

_OPTIONS: dict[str, Any] = {
    "cpp_wrapper": True,  # or Python would make the step's 400 buffers, which takes a quarter of its time
    "size_asserts": False,  # torch has checked every size before the call
    "cpp.enable_floating_point_contract_flag": "fast",  # multiply and add in one instruction
}


@torch.compile(options=_OPTIONS)
def _compiled_decode(model: Transformer, cache: KVCache, inputs: Tensor, places: Tensor) -> Tensor:
    return decode(model, cache, inputs, len(places))


def _step(model: Transformer, cache: KVCache, inputs: Tensor, length: int) -> Tensor:
    places = torch.empty(length)  # a size can be marked as free to change, where a number cannot
    torch._dynamo.maybe_mark_dynamic(places, 0)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):  # or it would not notice a new hook
        return _compiled_decode(model, cache, inputs, places)


def compile_for_decoding(model: Transformer, slots: int) -> Step | None:
    """`decode` for one row of a cache with this many slots. None, after saying why, if there is none."""
    if model.device.type != "cpu" or model.config.use_moe:
        say(
            "--use_compile is for dense models on a CPU, so it is left off. CUDA needs no compiler to decode."
        )
        return None
    say("Compiling, which takes a minute or two the first time.")
    step = partial(_step, model)
    try:
        if agree(_try(step, model, slots), _try(partial(decode, model), model, slots)):
            return step
        reason = "it gave other logits"
    except Exception as error:  # the ways to lack a compiler are many, and differ by platform
        reason = first_line(error)
    say(f"Warning: torch.compile cannot decode this model here ({reason}), so a slower way is used.")
    return None


@torch.inference_mode()
def _try(step: Step, model: Transformer, slots: int) -> Tensor:
    cache = KVCache(model, slots, 301)
    for layer in cache.layers:  # what is compiled then serves a cache of any length
        torch._dynamo.maybe_mark_dynamic(layer, 3)
    model.hidden_states(torch.arange(10), Prefill(cache, 0, 10))
    return step(cache, torch.tensor([[10], [10]]), 11)
