"""One look at the model as a run starts, for the mistakes that a new layer can make without any error.

Each would give a loss that falls nicely, and a model that is no good.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pocketmind.console import say
from pocketmind.errors import InputError
from pocketmind.model.attention import Packed
from pocketmind.model.generation.kv_cache import Decode, KVCache, Prefill
from pocketmind.model.kernels.int8_weights import Int8Output
from pocketmind.model.transformer import Transformer

_LENGTH = 12
_TOLERANCE = 1e-3  # of a token's logits, relative to their size. Rounding in float32 gives about 1e-6.
_REMEDY = (
    "A layer that mixes tokens must do it through its `layout` (`layout.previous` or `layout.attend`): "
    'see "Changing the model" in docs/how-it-works.md.'
)


@contextmanager
def _in_true_float32() -> Iterator[None]:
    """Many Docker images turn on TF32, whose matmuls round a thousand times more than float32's."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with ExitStack() as undo:
        for backend in backends:
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


@torch.no_grad()
@_in_true_float32()
def check_model(model: Transformer, length: int = _LENGTH, warn: bool = True) -> None:
    """`length` is that of the run's longest sample."""
    device, draw = model.lm_head.weight.device, torch.Generator().manual_seed(0)
    row = torch.randint(model.config.vocab_size, (3 * _LENGTH,), generator=draw).to(device)
    sample = row[_LENGTH : 2 * _LENGTH]

    def logits(tokens: Tensor, layout: Packed) -> Tensor:
        found: Tensor = model.lm_head(model.hidden_states(tokens, layout))
        return found

    with every_layer_awake(model.eval()):
        alone = logits(sample, Packed([_LENGTH], device))
        if _differ(logits(row, Packed([_LENGTH] * 3, device))[_LENGTH : 2 * _LENGTH], alone):
            raise InputError(
                "In this model a sample's logits depend on its neighbours in a packed row, so unrelated "
                f"texts would leak into each other. {_REMEDY}"
            )
        if _differ(logits(sample[:7], Packed([7], device)), alone[:7]):
            raise InputError(
                "In this model a token's logits depend on later tokens, so it would learn to copy the "
                f"answer instead of predicting it. {_REMEDY}"
            )
        trained = model.lm_head.log_probs(model.hidden_states(sample, Packed([_LENGTH], device)), sample)
        if _differ(trained, model(sample[None])[0].log_softmax(-1).gather(1, sample[:, None])[:, 0]):
            raise InputError(
                "This model's forward() does more than lm_head's matmul on hidden_states(), and training "
                "would leave that out. Move the change into Decoder, or into model/kernels/output_layer.py."
            )
        long = torch.randint(model.config.vocab_size, (length,), generator=draw).to(device)
        cache = KVCache(model.config, 1, length, like=model.lm_head.weight)
        in_chat = model.hidden_states(long, Prefill(cache, 0, length))
        if _differ(in_chat, model.hidden_states(long, Packed([length], device))):
            raise InputError(
                f"On a sample of {length} tokens, this model gives other logits in chat than in training. To "
                "change attention for both, edit plain_attention in model/attention.py, and not an `attend`."
            )
        if warn:
            check_decoding(model, length)


@torch.no_grad()
@_in_true_float32()
def check_decoding(model: Transformer, length: int = _LENGTH) -> None:
    """Chat and the server ask again: the code may have changed, and nobody may have seen the warning."""
    weight = model.lm_head.weight
    exact = weight.dtype == torch.float32 and not isinstance(model.lm_head, Int8Output)
    if model.config.use_moe and not exact:  # rounding alone can send a token to another expert
        return
    positions = torch.arange(length, device=weight.device)
    tokens = positions % model.config.vocab_size
    cache = KVCache(model.config, 1, length, like=weight)
    model.hidden_states(tokens[:-1], Prefill(cache, 0, length - 1))
    last = model.hidden_states(tokens[-1:], Decode(cache, positions[-1:], length))
    whole = model.hidden_states(tokens, Prefill(cache, 0, length))
    if _differ(last.float(), whole[-1:].float(), _TOLERANCE if exact else 0.2):
        say(
            "WARNING: this model gives other logits one token at a time than on a whole text. It can "
            f"train, but its replies are wrong. {_REMEDY}"
        )


def _differ(found: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    """False for weights that are not finite, which have an error of their own."""
    return bool(((found - expected).norm(dim=-1) > tolerance * expected.norm(dim=-1)).any())


@contextmanager
def every_layer_awake(model: Transformer) -> Iterator[None]:
    """A layer that starts at zero would hide its fault until it had learned something."""
    draw = torch.Generator().manual_seed(1)
    asleep = [(p.data, p.data.to("cpu", copy=True)) for p in model.parameters() if p.abs().max() < 0.01]
    for parameter, _ in asleep:
        inputs = parameter[0].numel() if parameter.dim() > 1 else 1
        parameter.copy_(torch.randn(parameter.shape, generator=draw) * inputs**-0.5)
    try:
        yield
    finally:
        for parameter, before in asleep:
            parameter.copy_(before)
