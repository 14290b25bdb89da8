"""The output layer and its loss, a chunk of rows at a time.

Logits [tokens, vocab] would be the largest tensor of a step, and autograd would keep several copies.
But the gradient of cross-entropy is known in closed form, softmax minus one-hot, so each chunk's
logits can be turned into their gradient at once, and dropped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# (a chunk's logits, the rows that they are) -> (each row's loss, the loss's gradient for the logits)
ChunkLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """logits [rows, vocab] and targets [rows] -> losses [rows], and their gradient [rows, vocab]."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    losses = -log_probs.gather(1, targets[:, None])[:, 0]
    gradient = log_probs.exp_()
    if torch.compiler.is_compiling():  # written so, it joins the softmax's kernel; eagerly it would be slow
        gradient = (
            gradient - (torch.arange(logits.shape[1], device=logits.device) == targets[:, None]).float()
        )
    else:
        gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), -1.0))
    return losses, gradient.to(logits.dtype)


def product_dtype(x: Tensor) -> torch.dtype:
    """The format that a matrix product of x runs in."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def chunked_loss(hidden: Tensor, weight: Tensor, chunk_loss: ChunkLoss, chunk_rows: int) -> Tensor:
    """The summed loss of logits = hidden [rows, d_model] @ weight.T, never all held at once."""
    apply: Callable[..., Tensor] = _ChunkedLoss.apply
    return apply(hidden, weight, chunk_loss, chunk_rows, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, chunk_loss: ChunkLoss, chunk_rows: int, training: bool
    ) -> Tensor:
        dtype = product_dtype(hidden)
        x, w = hidden.to(dtype), weight.to(dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        ctx.hidden_gradient = torch.empty_like(hidden) if training else None
        ctx.weight_gradient = torch.zeros_like(weight) if training and weight.requires_grad else None
        for start in range(0, len(hidden), chunk_rows):
            rows = slice(start, start + chunk_rows)
            losses, gradient = chunk_loss(x[rows] @ w.T, rows)
            total += losses.sum()
            if ctx.hidden_gradient is not None:
                ctx.hidden_gradient[rows] = gradient @ w
            if ctx.weight_gradient is not None:
                ctx.weight_gradient += gradient.T @ x[rows]
            del gradient  # before the next chunk's logits are made
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (ctx.hidden_gradient, ctx.weight_gradient)
        ctx.hidden_gradient = ctx.weight_gradient = None
        return *(None if g is None else g.mul_(upstream[0]) for g in gradients), None, None, None


@torch.no_grad()
def target_log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, chunk_rows: int) -> Tensor:
    """log p(target) for each row, [rows]."""
    weight = weight.to(product_dtype(hidden))
    chunks = zip(hidden.split(chunk_rows), targets.split(chunk_rows), strict=True)
    return torch.cat(
        [(x @ weight.T).log_softmax(-1, dtype=torch.float32).gather(1, t[:, None])[:, 0] for x, t in chunks]
    )
