"""Decoding from int8 weights. A token's time goes to reading every weight once, so fewer bytes are faster."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pocketmind.model.kernels.int8 import quantize
from pocketmind.model.kernels.output_layer import OutputLayer
from pocketmind.model.transformer import Transformer


class Int8Weights(nn.Module):
    """A linear layer as int8 [outputs, inputs], with a scale for each output."""

    integers: Tensor
    scale: Tensor
    ones: Tensor  # for torch's kernel, which would round the scales to bfloat16

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        integers, scale = quantize(linear.weight.detach())
        self.register_buffer("integers", integers)
        self.register_buffer("scale", scale[:, 0])
        self.register_buffer("ones", torch.ones_like(self.scale, dtype=torch.bfloat16))

    def forward(self, x: Tensor) -> Tensor:
        outputs, inputs = self.integers.shape
        if x.is_cpu and x.dim() == 2 and 0 < len(x) <= 16 and not (inputs % 32 or outputs % 4):
            product = torch._weight_int8pack_mm(x.bfloat16().contiguous(), self.integers, self.ones)
            return (product * self.scale).to(x.dtype)
        return F.linear(x, (self.integers * self.scale[:, None]).to(x.dtype))  # many rows repay widening them


class Int8Output(OutputLayer):
    """Logits come from int8. The losses, and tied embeddings, read `weight`, which holds the same numbers."""

    def __init__(self, plain: OutputLayer) -> None:
        with torch.device("meta"):
            super().__init__(plain.in_features, plain.out_features)
        self.rounded, self.weight = Int8Weights(plain), plain.weight
        self.weight.data = (self.rounded.integers * self.rounded.scale[:, None]).to(self.weight.dtype)

    def reset_parameters(self) -> None:
        """Nothing to draw. On the meta device, drawing would import the compiler, which takes seconds."""

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.rounded(x)
        return logits


def round_weights(model: Transformer) -> None:
    """The model can then be run, but no longer trained or saved."""
    for name, linear in model.hidden_linears().items():
        if linear.bias is None:
            model.set_submodule(name, Int8Weights(linear))
    model.lm_head = Int8Output(model.lm_head)
