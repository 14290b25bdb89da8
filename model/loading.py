"""From a path to a model that is ready to run, whoever wrote the file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .chat import ChatFormat
from .config import LMConfig
from .errors import InputError
from .hardware import has_native_bfloat16, inference_dtype, pick_device
from .lora import Adapter
from .storage import load_tensors
from .tokenizer import Tokenizer
from .transformer import Transformer
from .weights import Weights, read_description

YARN_FACTOR = 4.0


@dataclass
class LoadedModel:
    """A model, with what it takes to talk to it."""

    model: Transformer
    tokenizer: Tokenizer
    chat_format: ChatFormat
    is_chat: bool = True
    origin: dict[str, Any] = field(default_factory=dict)


def read_weights(path: Path, tokenizer_path: Path | None = None) -> Weights:
    """Read our own file, one of MiniMind's (which needs `tokenizer_path`), or a transformers folder."""
    if path.is_dir():
        from .formats.huggingface import read_transformers

        weights = read_transformers(path)
    else:
        state = load_tensors(path)
        about = read_description(state, path)
        if any(".lora." in key for key in state):
            raise InputError(f"{path} is a LoRA adapter. Pass it as --lora_name, and its base as --weight.")
        if about is None:
            from .formats.minimind import read_minimind

            return read_minimind(state, path, tokenizer_path)
        weights = Weights.from_description(state, about)
    if tokenizer_path and Tokenizer.load(tokenizer_path).fingerprint != weights.tokenizer.fingerprint:
        raise InputError(
            f"{path} was trained with another tokenizer than {tokenizer_path}, and would give noise with "
            "it. Leave --tokenizer_path out: the weights carry their own."
        )
    return weights


def build_model(
    config: LMConfig, tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype = torch.float32
) -> Transformer:
    """A model that holds `tensors` themselves, with no random weights made first and no second copy."""
    with torch.device("meta"):
        model = Transformer(config)
    moved = {key: t.to(device, dtype) for key, t in tensors.items() if key != "lm_head.weight"}
    head = moved["model.embed_tokens.weight"] if config.tie_embeddings else tensors["lm_head.weight"]
    model.load_state_dict({**moved, "lm_head.weight": head.to(device, dtype)}, assign=True)
    if config.tie_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model


def prepare_model(weights: Weights, device: str, dtype: str, rope_scaling: bool = False) -> LoadedModel:
    """Put weights on a device for inference."""
    where = pick_device(device)
    config = weights.config
    if rope_scaling and config.yarn_factor == 1:
        config = replace(config, yarn_factor=YARN_FACTOR)
    precision = inference_dtype(dtype, where.type, has_native_bfloat16(where))
    model = build_model(config, weights.tensors, where, precision).eval()
    return LoadedModel(model, weights.tokenizer, weights.chat_format, weights.is_chat, weights.origin)


def load_model(
    path: str | Path,
    *,
    device: str = "auto",
    dtype: str = "auto",
    lora_path: str | Path | None = None,
    tokenizer_path: str | Path | None = None,
    rope_scaling: bool = False,
) -> LoadedModel:
    """Load a weight file or a transformers folder. Only MiniMind's files need `tokenizer_path`."""
    weights = read_weights(Path(path), Path(tokenizer_path) if tokenizer_path else None)
    if lora_path:
        weights = Adapter.load(Path(lora_path)).merged_into(weights)
    return prepare_model(weights, device, dtype, rope_scaling)
