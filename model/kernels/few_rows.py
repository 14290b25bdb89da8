"""`Linear.matmul` for decoding on a CPU. A token's time goes to reading every weight once."""

import math
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pocketmind.errors import InputError
from pocketmind.model.kernels.int8 import quantize
from pocketmind.model.transformer import Linear, Transformer

# There BLAS is at home, and needs no slices.
_ON_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_STREAMS = 4  # a core reads memory faster from several places at once: 1.4 times, for these weights


def tune_for_decoding(model: Transformer) -> Transformer:
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.weight.is_cpu:
            vars(layer).setdefault("matmul", few_rows)
    return model


def few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T"""
    if torch.is_grad_enabled() or x.dim() != 2 or not 0 < len(x) <= 16:
        return F.linear(x, weight)
    if torch.compiler.is_compiling() and len(x) == 1:
        return _one_row(x, weight).to(x.dtype)
    if _ON_INTEL:  # past eight rows, BLAS is faster with the weight on the left
        turned = len(x) > 8 and x.dtype == torch.float32
        return (weight @ x.T).T.contiguous() if turned else F.linear(x, weight)
    outputs, inputs = weight.shape
    if len(x) <= 4:  # the time goes to streaming the weight, and BLAS may leave that to one core
        slices = weight.view(math.gcd(torch.get_num_threads(), outputs), -1, inputs)
        return torch.bmm(slices, x.T.expand(len(slices), -1, -1)).view(outputs, -1).T.contiguous()
    slices = weight.view(-1, math.gcd(32, outputs), inputs)  # BLAS copies it first: thin slices stay in cache
    return torch.bmm(x.expand(len(slices), -1, -1), slices.mT).transpose(0, 1).contiguous().flatten(1)


def _one_row(x: Tensor, weight: Tensor) -> Tensor:
    """As sums of products, for the compiler. It widens each weight to float32 as it is read."""
    row = stored(x.float())
    return torch.cat([(row * part.float()).sum(1) for part in weight.chunk(_STREAMS)])[None]


def stored(x: Tensor) -> Tensor:
    """x itself. The compiler must then work it out once, and not again inside every loop that reads it."""
    return x.as_strided(x.shape, x.stride()) if torch.compiler.is_compiling() else x


@torch.no_grad()
def round_weights(model: Transformer) -> None:
    """Each weight becomes int8, with a scale for each output. The model can no longer be trained or saved."""
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            x = torch.randn(2, layer.in_features, generator=torch.Generator().manual_seed(0))
            x = x.to(layer.weight.dtype)
            expected, (integers, scale) = layer(x), quantize(layer.weight)
            layer.weight = nn.Parameter(integers, requires_grad=False)
            # torch's kernel would round the scales to bfloat16, so it is given ones.
            vars(layer).update(scale=scale[:, 0], ones=torch.ones(len(scale), dtype=torch.bfloat16))
            vars(layer)["matmul"] = MethodType(_from_int8, layer)
            try:
                is_right = not (layer(x) - expected).norm() > 0.1 * expected.norm()
            except RuntimeError:
                is_right = False
            if not is_right:
                raise InputError(
                    f"--int8 cannot round {name}, since your Linear.forward works on the weight itself. "
                    "Leave --int8 out."
                )


def _from_int8(layer: Any, x: Tensor, integers: Tensor) -> Tensor:
    scale: Tensor = layer.scale
    outputs, inputs = integers.shape
    if torch.compiler.is_compiling() and len(x) == 1:
        product = _one_row(x, integers)
    elif x.dim() == 2 and 0 < len(x) <= 16 and not (inputs % 32 or outputs % 4):
        product = torch._weight_int8pack_mm(x.bfloat16().contiguous(), integers, layer.ones)
    else:  # many rows repay widening them
        return F.linear(x, (integers * scale[:, None]).to(x.dtype))
    return (product * scale).to(x.dtype)
