"""LoRA: freeze the model, and learn a low-rank correction B A beside some of its matrices."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pocketmind.errors import InputError
from pocketmind.model.transformer import Transformer


class LoRA(nn.Module):
    """(alpha / rank) x A^T B^T. B starts at zero, so training starts from the base model."""

    def __init__(self, layer: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.scale = alpha / rank
        self.A = nn.Linear(layer.in_features, rank, bias=False)
        self.B = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.B.weight)

    def forward(self, x: Tensor) -> Tensor:
        correction: Tensor = self.B(self.A(x) * self.scale)
        return correction


def add_lora(model: Transformer, rank: int, alpha: float, targets: Sequence[str]) -> None:
    """Leave only the new A and B matrices trainable. Each layer still runs its own `forward`."""
    model.requires_grad_(False)
    for name, layer in model.hidden_linears().items():
        if name.rpartition(".")[2] in targets:
            _require_a_plain_matmul(name, layer)
            layer.lora = LoRA(layer, rank, alpha).to(layer.weight.device)
            layer.register_forward_hook(_add_correction)


def _add_correction(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Any:
    return output + layer.lora(*inputs)


def _require_a_plain_matmul(name: str, layer: nn.Linear) -> None:
    """For chat, B A is added to the weight. Only a plain matmul then gives what it gave in training."""
    x = torch.randn(4, layer.in_features, generator=torch.Generator().manual_seed(0)).to(layer.weight)
    expected = F.linear(8 * x, layer.weight, layer.bias)
    if (layer(8 * x) - expected).norm() > 1e-3 * expected.norm():
        raise InputError(
            f"{name} does more than x @ weight.T, so an adapter for it would give other results in chat than "
            "in training. Leave it out of --lora_targets, or fine-tune the whole model."
        )


def target_names(model: Transformer) -> list[str]:
    """What --lora_targets can name: q_proj, k_proj and so on, each for every block that has one."""
    return list(dict.fromkeys(name.rpartition(".")[2] for name in model.hidden_linears()))
