"""An export must give our model's logits. Other tools run their own code, so an edit to ours is lost there.

`check_architecture` comes before anything is written, and asks whether our code is still the stock model.
The other checks run the real weights, as they were written, through the reference.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from pocketmind.errors import InputError
from pocketmind.model.config import LMConfig
from pocketmind.model.formats.architectures import settings_of
from pocketmind.model.formats.huggingface import read_json, read_safetensors
from pocketmind.model.formats.huggingface_export import transformers_tensors
from pocketmind.model.formats.minimind import generation_of, settings_for_minimind
from pocketmind.model.formats.reference import Reference, minimind_reference
from pocketmind.model.store.adapter import Adapter
from pocketmind.model.store.building import build_model, first_misfit
from pocketmind.model.store.weights import EMBEDDING, HEAD, Weights
from pocketmind.storage import load_tensors

# The largest difference in a logit, as a share of the largest logit. Real weights get more room, because
# training can leave a model that magnifies rounding.
_PROBE_TOLERANCE, _TOLERANCE = 2e-4, 5e-3
_NEAR_TIE = 1e-4  # a routing margin that rounding could overturn
_SHORT, _LONG = 32, 512  # tokens; the long input shows a sliding window, and only the small probe reads it

_REMEDY = (
    "Other tools run their own code, and would give other results, so nothing was written. If you changed "
    "the model, run it with eval_model.py or scripts/serve_openai_api.py; to export, undo the change and "
    "train again if these weights were trained with it."
)


def check_architecture(weights: Weights) -> None:
    """Compare on random weights, which put every part to work.

    The real ones can hide an edit: early in training a block adds almost nothing, whatever it computes.
    """
    if weights.config.architecture == "plus":
        raise InputError(
            "This model was trained with --architecture plus, whose layers no other tool has, so nothing "
            "was written. Run it with eval_model.py or scripts/serve_openai_api.py. For a model that can be "
            "exported, pretrain without that flag."
        )
    if misfit := first_misfit(weights.tensors, _stock_shapes(weights.config)):
        raise InputError(f"These weights are not those of the stock architecture: {misfit}. {_REMEDY}")
    config = replace(weights.config, vocab_size=256, ffn_dim=64)  # most of the cost, and only sizes
    tensors = _probe_tensors(config)
    reference = Reference(settings_of(config), transformers_tensors(tensors, config))
    _compare(config, tensors, reference, _PROBE_TOLERANCE, (_SHORT, _LONG))


def check_transformers(weights: Weights, folder: Path) -> None:
    written = Reference(read_json(folder / "config.json"), read_safetensors(folder / "model.safetensors"))
    _compare(weights.config, weights.tensors, written)


def check_peft(adapter: Adapter, base: Weights, folder: Path) -> None:
    """The written adapter, on the base as `--to transformers` writes it."""
    settings = read_json(folder / "adapter_config.json")
    written = read_safetensors(folder / "adapter_model.safetensors")
    tensors = transformers_tensors(base.tensors, base.config)
    for key, a in written.items():
        if key.endswith(".lora_A.weight"):
            b = written[key.replace(".lora_A.", ".lora_B.")]
            target = key.removeprefix("base_model.model.").replace(".lora_A.", ".")
            tensors[target] = tensors[target].float() + settings["lora_alpha"] / settings["r"] * b @ a
    merged = adapter.merged_into(base)
    _compare(merged.config, merged.tensors, Reference(settings_of(base.config), tensors))


def check_gguf(weights: Weights) -> None:
    """The tensors that go into the file, before their rounding, which is the user's choice."""
    config, tensors = weights.config, weights.tensors
    _compare(config, tensors, Reference(settings_of(config), transformers_tensors(tensors, config)))


def check_minimind(weights: Weights, file: Path) -> None:
    """The written file, under the MiniMindConfig that the command prints."""
    config = weights.config
    written = minimind_reference(generation_of(config), settings_for_minimind(config), load_tensors(file))
    # Ours is rounded as the file is, or the rounding could change the choice of an expert.
    _compare(config, {key: tensor.half() for key, tensor in weights.tensors.items()}, written)


@torch.no_grad()
def _compare(
    config: LMConfig,
    tensors: Mapping[str, Tensor],
    reference: Reference,
    tolerance: float = _TOLERANCE,
    lengths: tuple[int, ...] = (_SHORT,),
) -> None:
    model = build_model(config, tensors, torch.device("cpu")).eval()
    generator = torch.Generator().manual_seed(0)
    for length in lengths:
        ids = torch.randint(config.vocab_size, [min(length, config.context_len)], generator=generator)
        ours, (theirs, margins) = model(ids[None])[0], reference(ids)  # logits [length, vocab_size]
        if not (ours.isfinite().all() or theirs.isfinite().all()):
            raise InputError(
                "These weights give logits that are not finite, so nothing was written. The run that made "
                "them diverged: train again with a lower --learning_rate."
            )
        # At a near tie either expert is right. That token, and the later ones that read it, prove nothing.
        decided = (margins < _NEAR_TIE).cumsum(0) == 0  # [length]
        error = (ours - theirs).abs().where(decided[:, None], 0).max()
        largest = theirs.abs().max()
        if not error <= tolerance * largest:  # written so that NaN fails
            raise InputError(
                "The model in model/transformer.py is not the stock architecture that an export runs as: "
                f"their logits differ by {error / largest:.2%} of the largest, and rounding explains "
                f"{tolerance:.2%} at most. {_REMEDY}"
            )


def _probe_tensors(config: LMConfig) -> dict[str, Tensor]:
    generator, tensors = torch.Generator().manual_seed(0), {}
    for key, shape in _stock_shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            tensors[key] = 1 + 0.2 * noise  # uneven, so that a misplaced norm shows
        elif key == EMBEDDING:
            tensors[key] = 0.02 * noise  # small, so that the norm's epsilon shows
        else:
            tensors[key] = noise * shape[1] ** -0.5  # outputs of size 1, where activations differ most
    return tensors


def _stock_shapes(config: LMConfig) -> dict[str, list[int]]:
    """Spelt out here, because `Transformer` is what may have changed."""
    width, queries, keys = config.d_model, config.n_heads * config.head_dim, config.kv_heads * config.head_dim
    layer = {
        "input_layernorm": [width],
        "self_attn.q_proj": [queries, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, queries],
        "post_attention_layernorm": [width],
    }
    if config.qk_norm:
        layer["self_attn.q_norm"] = layer["self_attn.k_norm"] = [config.head_dim]
    feed_forwards = ["mlp"]
    if config.use_moe:
        layer["mlp.gate"] = [config.n_experts, width]
        feed_forwards = [f"mlp.experts.{i}" for i in range(config.n_experts)]
        feed_forwards += [f"mlp.shared_experts.{i}" for i in range(config.shared_experts)]
    for name in feed_forwards:
        layer[f"{name}.gate_proj"] = layer[f"{name}.up_proj"] = [config.ffn_dim, width]
        layer[f"{name}.down_proj"] = [width, config.ffn_dim]
    shapes = {
        f"model.layers.{i}.{name}.weight": layer[name] for i in range(config.n_layers) for name in layer
    }
    vocabulary = [config.vocab_size, width]
    return {EMBEDDING: vocabulary, **shapes, "model.norm.weight": [width], HEAD: vocabulary}
