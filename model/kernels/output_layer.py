"""The output layer and its losses, a chunk of rows at a time.

Logits [tokens, vocab] would be the largest tensor of a step, and autograd would keep several copies.
Here a chunk's logits are made, turned into their gradient, and dropped before the next chunk's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pocketmind.hardware import matmul_dtype, mixed_precision
from pocketmind.model.kernels.matmul import Linear

# (a chunk's logits, which rows they are) -> (their summed loss, its gradient for those logits)
_ChunkLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


class OutputLayer(Linear):
    """Called, it gives logits. Its methods take hidden states [rows, d_model], and are differentiable."""

    chunk_rows = 512  # the trainer sets it to suit the device

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """self(hidden).log_softmax(-1) at each row's target, [rows]. Backward makes the logits again."""
        apply: Callable[..., Tensor] = _LogProbs.apply
        return apply(hidden, self.weight, targets, self)

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """-log_probs(hidden, targets).sum(), with the logits made only once."""

        def chunk_loss(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            losses, gradient = self.losses_and_gradient(logits, targets[rows])
            return losses.sum(), gradient

        return self._summed(hidden, chunk_loss, self.chunk_rows)

    def sum_over_chunks(
        self, hidden: Tensor, formula: Callable[[Tensor, slice], tuple[Tensor, dict[str, Tensor]]]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Add up `formula(logits [some rows, vocab], those rows)`, which gives a loss and its metrics."""
        totals: dict[str, Tensor] = {}
        training = torch.is_grad_enabled()

        def chunk_loss(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            with torch.set_grad_enabled(training):
                loss, metrics = formula(logits.requires_grad_().float(), rows)
            totals.update({name: totals.get(name, 0) + value.detach() for name, value in metrics.items()})
            return loss.detach(), torch.autograd.grad(loss, logits)[0] if training else logits

        return self._summed(hidden, chunk_loss, self.chunk_rows // 2), totals  # autograd holds more copies

    def losses_and_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Cross-entropy [rows], and its gradient [rows, vocab] in closed form: softmax minus one-hot."""
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        losses = -log_probs.gather(1, targets[:, None])[:, 0]
        gradient = log_probs.exp_()
        if torch.compiler.is_compiling():  # written so, it joins the softmax's kernel; eagerly it is slow
            is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
            gradient = gradient - is_target.float()
        else:
            gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), -1.0))
        return losses, gradient.to(logits.dtype)

    def _summed(self, hidden: Tensor, chunk_loss: _ChunkLoss, chunk_rows: int) -> Tensor:
        apply: Callable[..., Tensor] = _SummedLoss.apply
        return apply(hidden, self.weight, chunk_loss, chunk_rows, torch.is_grad_enabled())


def _run_chunks(
    hidden: Tensor, weight: Tensor, chunk_loss: _ChunkLoss, chunk_rows: int, training: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The summed loss, and its gradients for `hidden` and for `weight` where they are needed."""
    dtype = matmul_dtype(hidden)
    x, w = hidden.to(dtype), weight.to(dtype)
    total = hidden.new_zeros((), dtype=torch.float32)
    hidden_gradient = torch.empty_like(hidden) if training else None
    weight_gradient = torch.zeros_like(weight) if training and weight.requires_grad else None
    for start in range(0, len(hidden), chunk_rows):
        rows = slice(start, start + chunk_rows)
        loss, gradient = chunk_loss(x[rows] @ w.T, rows)
        total += loss
        if hidden_gradient is not None:
            hidden_gradient[rows] = gradient @ w
        if weight_gradient is not None:
            weight_gradient += gradient.T @ x[rows]
        del gradient  # before the next chunk's logits are made
    return total, hidden_gradient, weight_gradient


class _SummedLoss(torch.autograd.Function):
    """A sum's gradient is known already in the forward pass, up to one factor."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, chunk_loss: _ChunkLoss, chunk_rows: int, training: bool
    ) -> Tensor:
        total, *ctx.gradients = _run_chunks(hidden, weight, chunk_loss, chunk_rows, training)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if g is None else g.mul_(upstream[0]) for g in gradients), None, None, None


class _LogProbs(torch.autograd.Function):
    """Each row has a factor of its own, which is known only in the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, layer: OutputLayer) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.layer, ctx.dtype = layer, matmul_dtype(hidden)
        w = weight.to(ctx.dtype)
        chunks = zip(hidden.split(layer.chunk_rows), targets.split(layer.chunk_rows), strict=True)
        return torch.cat(
            [(x @ w.T).log_softmax(-1, dtype=torch.float32).gather(1, t[:, None])[:, 0] for x, t in chunks]
        )

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors

        def chunk_loss(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            losses, gradient = ctx.layer.losses_and_gradient(logits, targets[rows])
            return losses.sum(), gradient.mul_(-upstream[0][rows, None])

        with mixed_precision(hidden.device, ctx.dtype):
            return *_run_chunks(hidden, weight, chunk_loss, ctx.layer.chunk_rows, True)[1:], None, None
