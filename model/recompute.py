"""Activation checkpointing, put around a module's own `forward` from outside."""

from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute(blocks: Iterable[Any], part: str) -> None:
    """`part` is "block", "ffn" or "off"."""
    for block in blocks:
        _switch(block, part == "block")
        if (mlp := getattr(block, "mlp", None)) is not None:
            experts = [*getattr(mlp, "experts", []), *getattr(mlp, "shared_experts", [])]
            for feed_forward in experts or [mlp]:  # routing is small, and is kept
                _switch(feed_forward, part == "ffn")


def _switch(module: nn.Module, on: bool) -> None:
    own = vars(module)  # what stands here takes the place of the class's method
    if "kept_forward" in own:
        own["forward"] = own.pop("kept_forward")
    if on:
        own["kept_forward"], own["forward"] = module.forward, MethodType(_recomputed, module)


def _recomputed(module: Any, *args: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return module.kept_forward(*args, **named)
    return checkpoint(module.kept_forward, *args, use_reentrant=False, **named)
