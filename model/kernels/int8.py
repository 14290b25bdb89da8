"""A linear layer's three matmuls in int8: its output, its input's gradient and its weight's gradient.

Each operand is rounded to -127..127 just before it is used, with one scale for each run of numbers that
the matmul sums over. The scales then factor out of the sum. The weights themselves stay in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pocketmind.hardware import matmul_dtype


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """x [rows, k] -> int8 [rows, k] and scales [rows, 1], whose product is about x."""
    x = x.float()
    scale = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (x * scale.reciprocal()).round().to(torch.int8), scale


def int8_in_training(x: Tensor, weight: Tensor) -> Tensor:
    """As `Linear.matmul`. Validation stays exact, as does an expert that may have been sent no tokens."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # here, since chat would wait for it

    suits = torch.is_grad_enabled() and x.dim() == 2 and guard_or_false(x.shape[0] > 0)
    return int8_linear(x, weight) if suits else F.linear(x, weight)


def int8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """F.linear on x [tokens, inputs], to about 1%."""
    apply: Callable[..., Tensor] = _Int8Linear.apply
    return apply(x.to(matmul_dtype(x)), weight)


class _Int8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _rounded_matmul(x, weight).to(x.dtype)  # [tokens, outputs]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        (x, weight), (gradient,) = ctx.saved_tensors, upstream
        x_gradient = _rounded_matmul(gradient, weight.T).to(gradient.dtype)  # sums over the outputs
        return x_gradient, None if x is None else _rounded_matmul(gradient.T, x.T)  # and over the tokens


def _rounded_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a [m, k] @ b [n, k].T, in float32."""
    (a, a_scale), (b, b_scale) = quantize(a), quantize(b)
    if a.is_cuda:  # cuBLAS wants k to be the dense dimension of both. Compiled, the rounding writes them so.
        a, b = a.contiguous(), b.contiguous()
    product: Tensor = _integer_matmul(a, b) * a_scale * b_scale.T
    return product


@torch.library.custom_op("pocketmind::integer_matmul", mutates_args=())
def _integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """An operation of its own, so that the compiler keeps its layouts, and no size causes a recompile."""
    (m, k), n = a.shape, len(b)
    if a.is_cuda and (m <= 16 or k % 16 or n % 16):  # sizes that cuBLAS refuses; zeros change no sum
        a, b = F.pad(a, (0, -k % 16, 0, max(0, 32 - m))), F.pad(b, (0, -k % 16, 0, -n % 16))
    elif 1 in (m, k, n):  # such a dimension may have any stride, and oneDNN then reads the wrong numbers
        a, b = (F.pad(x, (0, 1, 0, 1)) for x in (a, b))
    return torch._int_mm(a, b.T)[:m, :n].contiguous()


@_integer_matmul.register_fake
def _result_shape(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=torch.int32)
