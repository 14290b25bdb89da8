"""LoRA: freeze the model, and learn a low-rank correction B A beside some of its matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .errors import InputError
from .layers import Linear
from .storage import load_tensors
from .weights import Weights, read_description, save_described

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class LoRALinear(nn.Module):
    """x W^T + (alpha / rank) x A^T B^T. B starts at zero, so training starts from the base model."""

    def __init__(self, base: Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.weight = base.weight
        self.scale = alpha / rank
        down = nn.Linear(base.in_features, rank, bias=False)
        up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(up.weight)
        self.lora = nn.ModuleDict({"A": down, "B": up}).to(base.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        correction: Tensor = self.lora["B"](self.lora["A"](x) * self.scale)
        return nn.functional.linear(x, self.weight) + correction


def add_lora(model: nn.Module, rank: int, alpha: float, targets: Sequence[str]) -> None:
    """Leave only the new A and B matrices trainable."""
    model.requires_grad_(False)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if name in targets and isinstance(child, Linear):
                setattr(parent, name, LoRALinear(child, rank, alpha))


@dataclass
class Adapter:
    """The A and B matrices alone, under MiniMind's names: `....q_proj.lora.A.weight`."""

    tensors: dict[str, Tensor]
    rank: int
    alpha: float
    base_identity: str | None  # None for MiniMind's adapters, which do not record their base
    base_name: str = ""
    origin: dict[str, Any] = field(default_factory=dict)

    @property
    def layers(self) -> list[str]:
        return [key.removesuffix(".lora.A.weight") for key in self.tensors if key.endswith(".lora.A.weight")]

    def save(self, path: Path) -> None:
        about = {name: value for name, value in vars(self).items() if name != "tensors"}
        save_described(self.tensors, {"kind": "adapter", **about}, path)

    @classmethod
    def load(cls, path: Path) -> "Adapter":
        state: Mapping[str, Tensor] = load_tensors(path)
        about = read_description(state, path)
        if not all(".lora." in key for key in state):
            raise InputError(f"{path} is a whole model, not a LoRA adapter. Pass it as --weight.")
        tensors = {key.removeprefix("module."): tensor for key, tensor in state.items()}  # saved under DDP
        if about is None:
            rank = min(next(iter(tensors.values())).shape)
            return cls(tensors, rank, alpha=rank, base_identity=None)  # MiniMind's scale is 1
        return cls(tensors, **{k: v for k, v in about.items() if k not in ("kind", "format_version")})

    def merged_into(self, base: Weights) -> Weights:
        """The base with W + (alpha / rank) B A in place of W, which costs nothing at inference."""
        if self.base_identity not in (None, base.identity):
            raise InputError(
                f"This adapter was trained on other weights ({self.base_name}), and would give noise on "
                "these. Pass that file as --weight, or train the adapter again on this base."
            )
        tensors = dict(base.tensors)
        for layer in self.layers:
            a, b = (self.tensors[f"{layer}.lora.{name}.weight"].float() for name in "AB")
            weight = tensors.get(f"{layer}.weight")
            if weight is None or weight.shape != (len(b), a.shape[1]):
                raise InputError(
                    f"This adapter does not fit these weights at {layer}. Pass its base as --weight."
                )
            tensors[f"{layer}.weight"] = torch.addmm(weight.float(), b, a, alpha=self.alpha / self.rank)
        is_chat = base.is_chat or self.base_identity is not None
        return replace(base, tensors=tensors, is_chat=is_chat, origin={**base.origin, "adapter": self.origin})
