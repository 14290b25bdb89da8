"""Checks on the tensors that come from, or go to, another project's format."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..config import LMConfig
from ..errors import InputError
from ..transformer import Transformer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def take(tensors: Mapping[str, Tensor], key: str, dimensions: int, source: Path) -> Tensor:
    """A tensor that must be there before the rest can be understood."""
    if key not in tensors:
        raise InputError(f"{source} lacks the tensor {key}. It is incomplete, or another kind of model.")
    if tensors[key].dim() != dimensions or not tensors[key].numel():
        raise InputError(f"{source}: {key} cannot have the shape {list(tensors[key].shape)}.")
    return tensors[key]


def check_tensors(tensors: Mapping[str, Tensor], config: LMConfig, source: Path) -> None:
    """Refuse in one line what `load_state_dict` would refuse with a wall of keys."""
    with torch.device("meta"):
        expected = Transformer(config).state_dict()
    for key, wanted in expected.items():
        tensor = take(tensors, key, wanted.dim(), source)
        if tensor.shape != wanted.shape:
            raise InputError(
                f"{source}: {key} has the shape {list(tensor.shape)}, but the rest of the model needs "
                f"{list(wanted.shape)}. Copy or download it again, whole and from one source."
            )
        if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise InputError(f"{source}: {key} is quantized ({tensor.dtype}). Use the unquantized model.")
    if extra := [key for key in tensors if key not in expected]:
        raise InputError(
            f"{source} holds {extra[0]}, which this architecture has no place for "
            f"({len(extra)} such tensors). The model would give other results without it."
        )


def to_half(key: str, tensor: Tensor) -> Tensor:
    half = tensor.half()
    if not half.isfinite().all():
        raise InputError(f"{key} has values that float16 cannot hold. --to transformers keeps float32.")
    return half
