"""The small parts of a block: linear layers, RMSNorm and the SwiGLU feed-forward."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import LMConfig


class Linear(nn.Linear):
    """A linear layer with no bias."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled() and x.is_cpu and x.dim() == 2 and 0 < len(x) <= 16:
            return _few_rows(x, self.weight)
        return F.linear(x, self.weight)


def _few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T as a batch of slices of the weight, which is how a CPU decodes fastest."""
    outputs, inputs = weight.shape
    if len(x) <= 4:  # the time goes to streaming the weight, and BLAS may leave that to one core
        slices = weight.view(math.gcd(torch.get_num_threads(), outputs), -1, inputs)
        return torch.bmm(slices, x.T.expand(len(slices), -1, -1)).view(outputs, -1).T.contiguous()
    slices = weight.view(-1, math.gcd(32, outputs), inputs)  # BLAS copies it first: thin slices stay in cache
    return torch.bmm(x.expand(len(slices), -1, -1), slices.mT).transpose(0, 1).contiguous().flatten(1)


def apply_together(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Apply several layers to one input. Uncompiled, one wide product trains faster than several."""
    plain = [layer for layer in layers if type(layer) is Linear]
    if torch.is_grad_enabled() and len(plain) == len(layers):
        wide = F.linear(x, torch.cat([layer.weight for layer in plain]))
        return list(wide.split([layer.out_features for layer in plain], dim=-1))
    return [layer(x) for layer in layers]


class RMSNorm(nn.Module):
    """x / sqrt(mean(x^2) + eps) * weight, over the last dimension."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


class FeedForward(nn.Module):
    """SwiGLU: one projection decides how much of the other gets through."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.d_model, config.ffn_dim)
        self.up_proj = Linear(config.d_model, config.ffn_dim)
        self.down_proj = Linear(config.ffn_dim, config.d_model)

    def forward(self, x: Tensor) -> Tensor:  # [tokens, d_model] in and out
        gate, up = apply_together(x, self.gate_proj, self.up_proj)
        output: Tensor = self.down_proj(F.silu(gate) * up)
        return output
