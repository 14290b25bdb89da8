"""One look at the model before it is used, for the mistakes that an edit can make without any error.

Each would give a loss that falls nicely, and a model that is no good.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pocketmind.console import say_once
from pocketmind.errors import InputError, first_line
from pocketmind.model.attention import Packed
from pocketmind.model.config import LMConfig
from pocketmind.model.generation.kv_cache import Decode, KVCache, Prefill
from pocketmind.model.kernels.fast_attention import on_the_side
from pocketmind.model.kernels.fast_packed import FastPacked
from pocketmind.model.moe import MixtureOfExperts
from pocketmind.model.store.building import new_model
from pocketmind.model.transformer import Transformer

_TOLERANCE = 1e-3  # of a token's outputs, relative to their size. Rounding in float32 gives about 1e-6.
_MOST_LOGITS = 2**25
_REMEDY = (
    "A layer that mixes tokens must do it through its `layout` (`layout.previous` or `layout.attend`): "
    'see "Changing the model" in docs/how-it-works.md.'
)


def check_model(model: Transformer, length: int) -> str | None:
    """Refuses a model that cannot be trained on samples this long. If it only cannot reply, returns why."""
    device, draw = model.device, torch.Generator().manual_seed(0)
    row = torch.randint(model.config.vocab_size, (12 + length + 12,), generator=draw).to(device)
    sample, half = row[12:-12], (length + 1) // 2

    with under_test(model):
        alone = model.hidden_states(sample, FastPacked([length], device))
        with jitter(model):
            noise = _distance(model.hidden_states(sample, FastPacked([length], device)), alone)

        def differ(found: Tensor, expected: Tensor) -> bool:
            """False for weights that are not finite, which have an error of their own."""
            return _distance(found, expected) > max(_TOLERANCE, 3 * noise)

        if differ(model.hidden_states(row, FastPacked([12, length, 12], device))[12:-12], alone):
            raise InputError(
                "In this model a sample's logits depend on its neighbours in a packed row, so unrelated "
                f"texts would leak into each other. {_REMEDY}"
            )
        if differ(model.hidden_states(sample[:half], FastPacked([half], device)), alone[:half]):
            raise InputError(
                "In this model a token's logits depend on later tokens, so it would learn to copy the "
                f"answer instead of predicting it. {_REMEDY}"
            )
        cache = KVCache(model, 1, length)
        in_chat = model.hidden_states(sample[:-1], Prefill(cache, 0, length - 1))
        as_written = model.hidden_states(sample, Packed([length], device))
        if differ(in_chat, alone[:-1]) or differ(as_written, alone):
            raise InputError(
                f"On a sample of {length} tokens, this model gives other logits in chat than in training. To "
                "change attention for both, edit plain_attention in model/attention.py, and not an `attend`."
            )
        rows = min(length, _MOST_LOGITS // model.config.vocab_size)
        if differ(model(sample[None, :rows])[0], torch.cat([*map(model.logits, alone[:rows].chunk(2))])):
            raise InputError(
                "This model's forward() does more than logits() on each row of hidden_states(). Training and "
                "chat call those two, and would leave the rest out. Move the change into Transformer.logits."
            )
        last = Decode(cache, torch.tensor([length - 1], device=device), length)
        if differ(model.hidden_states(sample[-1:], last), alone[-1:]):
            return (
                "This model gives other logits one token at a time than on a whole text, so its replies "
                f"would be wrong. {_REMEDY}"
            )
    return None


def check_code(config: LMConfig) -> str | None:
    """`check_model` for weights that are only run. A small model of their kind is quick, and exact."""
    sizes = {"vocab_size": 256, "d_model": 64, "ffn_dim": 64, "n_heads": 4, "kv_heads": 2, "head_dim": 16}
    try:
        with on_the_side():
            torch.default_generator.manual_seed(0)
            small = new_model(replace(config, n_layers=min(config.n_layers, 4), **sizes)).float()  # type: ignore[arg-type]
            return check_model(small, max(2, min(config.context_len, 1024)))
    except (RuntimeError, IndexError) as error:  # such as a layer with its width written in
        say_once(
            f"Warning: this model does not run at a width of 64 ({first_line(error)}), so it is not checked."
        )
        return None


def _distance(found: Tensor, expected: Tensor) -> float:
    """The largest of any token's."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max())


def jitter(model: Transformer) -> AbstractContextManager[Any]:
    """Disturbs the embeddings a little more than rounding would, to see what the model makes of rounding.

    One that quantizes its activations, as BitNet does, makes a thousand times more of it than others.
    """

    def disturb(module: Any, tokens: Any, x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        return x * (1 + 3e-5 * noise.to(x))

    return model.model.embed_tokens.register_forward_hook(disturb)


@contextmanager
def under_test(model: Transformer) -> Iterator[None]:
    """Inside it a fault shows, and rounding does not, unless NVIDIA_TF32_OVERRIDE=1 forces TF32 on."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with torch.no_grad(), as_if_trained(model.eval()), ExitStack() as undo:
        for backend in backends:  # many Docker images turn on TF32, which rounds a thousand times more
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        for layer in model.modules():  # rounding alone could send a token to another expert, so use them all
            if isinstance(layer, MixtureOfExperts):
                undo.callback(setattr, layer, "active", layer.active)
                layer.active = len(layer.experts)
        yield


@contextmanager
def as_if_trained(model: Transformer) -> Iterator[None]:
    """A new model's layers add little or nothing, and its logits are small. That would hide a fault.

    So small weights grow for a while. The factor is a power of two, which can be undone exactly.
    """
    draw = torch.Generator().manual_seed(1)
    with ExitStack() as undo:
        for parameter in model.parameters():
            weight = parameter.data
            inputs = weight[0].numel() if weight.dim() > 1 else 1
            outputs = 10 if parameter is model.lm_head.weight else 1  # their size
            wanted = outputs * inputs**-0.5
            size = float(weight.norm()) / weight.numel() ** 0.5
            if size < 1e-20:
                undo.callback(weight.copy_, weight.to("cpu", copy=True))
                weight.copy_(torch.randn(weight.shape, generator=draw) * wanted)
            elif size < (wanted / 2 if weight.dim() > 1 else 0.01):  # a trained norm's gains can be small
                factor = 2.0 ** math.floor(math.log2(wanted / size))
                undo.callback(weight.div_, factor)
                weight.mul_(factor)
        yield
