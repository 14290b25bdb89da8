"""A loss, worked out for a chunk of rows at a time.

Logits [targets, vocab] would be the largest tensor of a step, and autograd would keep several copies.
Here one chunk's logits are made and dropped before the next chunk's. The result is the same.

A formula is a function (model, hidden states, ...). Its tensors all have one row for each target.
"""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Sums = tuple[Tensor, dict[str, Tensor]]  # a loss, and its metrics


def rows_in_chunks(formula: Callable[..., Tensor], model: nn.Module, *args: Any) -> Tensor:
    """formula(model, *args), which gives a value for each row. The backward pass makes the logits again."""
    if not torch.is_grad_enabled():
        return torch.cat([formula(model, *chunk) for chunk in _chunks(model, args)])
    formula = _compiled(formula, model)
    return torch.cat(
        [checkpoint(formula, model, *chunk, use_reentrant=False) for chunk in _chunks(model, args)]
    )


def sum_in_chunks(formula: Callable[..., Sums], model: nn.Module, hidden: Tensor, *args: Any) -> Sums:
    """formula(model, hidden, *args), which gives sums over the rows. The logits are made only once.

    That is possible because a sum's gradient is known at once, up to one factor.
    """
    training, weights = torch.is_grad_enabled(), [p for p in model.parameters() if p.requires_grad]
    total, metrics = hidden.new_zeros(()), dict[str, Tensor]()
    of_hidden, of_weights = [], dict[Tensor, Tensor]()  # the gradients
    for states, *rest in _chunks(model, (hidden, *args)):
        states = states.detach().requires_grad_(training)
        loss, figures = _compiled(formula, model)(model, states, *rest)
        total = total + loss.detach()
        metrics = {name: metrics.get(name, 0) + value.detach() for name, value in figures.items()}
        if training:
            of_hidden.append(_add_gradients(loss, states, weights, of_weights))
    if training:
        apply: Callable[..., Tensor] = _WithGradients.apply
        total = apply(total, [torch.cat(of_hidden), *of_weights.values()], hidden, *of_weights)
    return total, metrics


def _add_gradients(
    loss: Tensor, states: Tensor, weights: list[nn.Parameter], sums: dict[Tensor, Tensor]
) -> Tensor:
    """Adds to `sums` the gradients of those weights that the loss has used, and returns that of `states`."""
    with torch.autocast(states.device.type, enabled=False):  # as in any backward pass
        of_states, *gradients = torch.autograd.grad(loss, [states, *weights], allow_unused=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is not None:
            sums[weight] = sums[weight].add_(gradient) if weight in sums else gradient.contiguous()
    return of_states


class _WithGradients(torch.autograd.Function):
    """A value, joined to the tensors that it came from by gradients that are known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(gradient.mul_(upstream[0]) for gradient in gradients)


def _chunks(model: nn.Module, args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    rows = getattr(model, "chunk_rows", 512)  # the trainer sets it to suit the device
    parts = [arg.split(rows) if isinstance(arg, Tensor) else repeat(arg) for arg in args]
    return zip(*parts, strict=False)


def _compiled(formula: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    """If the trainer has compiled the model, it has left its way of doing so."""
    compiler: Callable[..., Callable[..., Any]] | None = getattr(model, "compiler", None)
    return compiler(formula) if compiler else formula
