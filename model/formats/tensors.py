"""Checks on the tensors that come from, or go to, another project's format."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from pocketmind.errors import InputError
from pocketmind.model.building import empty_model
from pocketmind.model.config import LMConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_OTHER_CODE = "model/transformer.py differs from the code that trained it"


def take(tensors: Mapping[str, Tensor], key: str, dimensions: int, source: Path) -> Tensor:
    """A tensor that must be there before the rest can be understood."""
    if key not in tensors:
        raise InputError(f"{source} lacks the tensor {key}. It is incomplete, or {_OTHER_CODE}.")
    if tensors[key].dim() != dimensions or not tensors[key].numel():
        raise InputError(f"{source}: {key} cannot have the shape {list(tensors[key].shape)}.")
    return tensors[key]


def check_tensors(tensors: Mapping[str, Tensor], config: LMConfig, source: Path) -> None:
    """Refuse in one line what `load_state_dict` would refuse with a wall of keys."""
    expected = empty_model(config).state_dict()
    for key, wanted in expected.items():
        tensor = take(tensors, key, wanted.dim(), source)
        if tensor.shape != wanted.shape:
            raise InputError(
                f"{source}: {key} has the shape {list(tensor.shape)}, but the rest of the model needs "
                f"{list(wanted.shape)}. Copy or download it again, whole and from one source, unless "
                f"{_OTHER_CODE}."
            )
        if wanted.is_floating_point() and tensor.dtype not in _FLOATS:
            raise InputError(f"{source}: {key} is quantized ({tensor.dtype}). Use the unquantized model.")
    if extra := [key for key in tensors if key not in expected]:
        raise InputError(
            f"{source} holds {extra[0]}, which this architecture has no place for "
            f"({len(extra)} such tensors). It is another kind of model, or {_OTHER_CODE}."
        )


def to_half(key: str, tensor: Tensor) -> Tensor:
    half = tensor.half()
    if not half.isfinite().all():
        raise InputError(f"{key} has values that float16 cannot hold. --to transformers keeps float32.")
    return half
