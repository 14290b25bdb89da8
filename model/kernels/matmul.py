"""The linear layer, and faster ways to do its matmul."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pocketmind.model.kernels.int8 import int8_linear

# There BLAS is at home, and needs no slices.
_ON_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


class Linear(nn.Linear):
    """A linear layer with no bias."""

    int8 = False  # whether it trains with int8 matmuls; the trainer sets it

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled() and x.is_cpu and x.dim() == 2 and 0 < len(x) <= 16:
            return few_rows(x, self.weight)
        return linear(x, self.weight, self.int8 and self.training)


def linear(x: Tensor, weight: Tensor, int8: bool) -> Tensor:
    """x @ weight.T. An expert that was sent no tokens has nothing to round."""
    return int8_linear(x, weight) if int8 and x.dim() == 2 and x.shape[0] > 0 else F.linear(x, weight)


def few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T in the way that a CPU decodes fastest."""
    if _ON_INTEL:  # from eight rows on, BLAS is faster with the weight on the left
        turned = len(x) >= 8 and x.dtype == torch.float32
        return (weight @ x.T).T.contiguous() if turned else F.linear(x, weight)
    outputs, inputs = weight.shape
    if len(x) <= 4:  # the time goes to streaming the weight, and BLAS may leave that to one core
        slices = weight.view(math.gcd(torch.get_num_threads(), outputs), -1, inputs)
        return torch.bmm(slices, x.T.expand(len(slices), -1, -1)).view(outputs, -1).T.contiguous()
    slices = weight.view(-1, math.gcd(32, outputs), inputs)  # BLAS copies it first: thin slices stay in cache
    return torch.bmm(x.expand(len(slices), -1, -1), slices.mT).transpose(0, 1).contiguous().flatten(1)


def matmul_together(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """[layer(x) for layer in layers]. Uncompiled, one wide matmul trains faster than several."""
    plain = [layer for layer in layers if type(layer) is Linear]
    if torch.is_grad_enabled() and len(plain) == len(layers):
        wide = linear(x, torch.cat([layer.weight for layer in plain]), plain[0].int8 and plain[0].training)
        return list(wide.split([layer.out_features for layer in plain], dim=-1))
    return [layer(x) for layer in layers]
