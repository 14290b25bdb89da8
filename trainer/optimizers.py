"""From gradients to new weights: the learning rate's schedule, AdamW, and Muon for the hidden matrices."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from pocketmind.model.transformer import Transformer
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.distributed.parallel import gathered, sharded_like
from pocketmind.trainer.speed.plan import MUON_GROUP_ELEMENTS


def lr_schedule(config: TrainConfig, step: int, total_steps: int, time_used: float = 0.0) -> float:
    """The learning rate as a fraction of its peak. `time_used`, of --max_minutes, counts if it is ahead.

    It warms up because the first gradients are wild, and decays so that the last steps settle.
    """
    peak_step = max(1, min(config.warmup_steps or 0, total_steps))
    warm = min(1.0, max(step / peak_step, 10 * time_used))  # within a tenth of the time, at the latest
    if config.schedule == "cosine":  # down to a tenth
        progress = min(1.0, max(0.0, (step - peak_step) / max(1, total_steps - peak_step), time_used))
        return warm * (0.55 + 0.45 * math.cos(math.pi * progress))
    # hold_decay: hold the peak, then fall in a straight line that would reach zero one step after the last.
    progress = min(1.0, max((step - 1) / total_steps, time_used))
    return warm * min(1.0, (1 - progress) / config.decay_fraction)


class Optimizer(torch.optim.Optimizer):
    """AdamW for every weight; or, with --optimizer muon, Muon for the hidden matrices and AdamW for the rest.

    AdamW moves each number by its gradient's running mean over its running RMS, so all move about as far.
    Muon does the like for a matrix's directions. The rest (embeddings, norms) are no such matrices.
    This class only lets the two be used as one: it holds the `param_groups` and the `state` of both.
    """

    def __init__(self, model: Transformer, config: TrainConfig, matmul_dtype: torch.dtype) -> None:
        assert config.learning_rate is not None
        matrices, groups = _sort_weights(model, config)
        lr = (config.adamw_learning_rate if matrices else None) or config.learning_rate

        # Any torch optimizer can stand here, such as torch.optim.SGD(groups, lr, momentum=0.9).
        usual = torch.optim.AdamW(groups, lr, betas=(config.adam_beta1, config.adam_beta2), fused=True)
        parts: list[torch.optim.Optimizer] = [usual]
        if matrices:
            muon = Muon(
                matrices, config.learning_rate, config.muon_momentum, config.weight_decay, matmul_dtype
            )
            parts = [muon, usual]

        self.parts = {type(part).__name__: part for part in parts}
        filled = [
            {**group, "optimizer": name, "peak_lr": group["lr"]}
            for name, part in self.parts.items()
            for group in part.param_groups
            if group["params"]
        ]
        super().__init__(filled, {})
        # For groups that are added later.
        self.defaults = {**usual.defaults, "optimizer": type(usual).__name__, "peak_lr": lr}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Torch would make its state at the first step. Made now, a run that begins has room for it."""
        super().add_param_group(param_group)
        kind = param_group["optimizer"]
        for weight in param_group["params"]:
            if kind == "Muon":
                self.state[weight] = {"momentum": torch.zeros_like(weight)}
            elif kind == "AdamW" and param_group["fused"] and not param_group["amsgrad"]:
                zeros = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
                self.state[weight] = {"step": torch.zeros((), device=weight.device), **zeros}

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def set_lr(self, fraction: float) -> None:
        """Every group's learning rate, as a fraction of its peak."""
        for group in self.param_groups:
            group["lr"] = group["peak_lr"] * fraction

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            part = self.parts[group["optimizer"]]
            part.param_groups, part.state = [group], self.state
            part.step()

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Zeros rather than None: the memory stays ours, and a weight that a step skips still has one."""
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
        torch._foreach_zero_([p.grad for p in self.parameters if p.grad is not None])


def _sort_weights(model: Transformer, config: TrainConfig) -> tuple[list[Tensor], list[dict[str, Any]]]:
    """The matrices for Muon, and the other trained weights in groups by their weight decay."""
    hidden = {layer.weight for layer in model.hidden_linears().values() if config.optimizer == "muon"}
    tables = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
    matrices: list[Tensor] = []
    by_decay: dict[float, list[Tensor]] = defaultdict(list)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        if weight in hidden:
            matrices.append(weight)
        elif weight.dim() <= 1:  # weight decay pulls towards zero, which is no place for a norm's gains
            by_decay[0.0].append(weight)
        elif weight in tables - {model.model.embed_tokens.weight} and config.table_decay is not None:
            by_decay[config.table_decay].append(weight)  # an added embedding; the stock model has none
        else:
            by_decay[config.weight_decay].append(weight)
    groups = [{"params": weights, "weight_decay": decay} for decay, weights in by_decay.items()]
    return matrices, groups or [{"params": []}]


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised (Jordan et al., 2024). A `_foreach_` call is a loop over its lists, fused."""

    def __init__(
        self,
        weights: list[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        matmul_dtype: torch.dtype,
    ) -> None:
        self.dtype, self.orthogonalize = matmul_dtype, orthogonalize  # the trainer may compile it
        # A group is matrices of one shape, stacked for few kernels; but only so many, for little memory.
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        groups = []
        for shape, alike in by_shape.items():
            size = max(1, MUON_GROUP_ELEMENTS // shape.numel())
            groups += [{"params": alike[first : first + size]} for first in range(0, len(alike), size)]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update(weights, group["lr"], group["momentum"], group["weight_decay"])

    def _update(self, weights: list[Any], lr: float, momentum: float, weight_decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients, momenta = [w.grad for w in weights], [self.state[w]["momentum"] for w in weights]
        # Nesterov momentum: the running mean as it would be after two more steps with this gradient.
        ahead = torch.stack([gathered(t) for t in torch._foreach_lerp(gradients, momenta, momentum**2)])
        directions = list(map(sharded_like, self.orthogonalize(ahead, self.dtype), weights))

        torch._foreach_lerp_(momenta, gradients, 1 - momentum)  # the gradient's running mean
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        # This size makes the update's RMS about AdamW's, so a learning rate means the same for both.
        torch._foreach_add_(weights, directions, alpha=-lr * 0.2 * max(weights[0].shape) ** 0.5)


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Push every singular value of matrices [count, rows, columns] towards 1, keeping the directions.

    A gradient is dominated by a few directions; this lets the rest learn as fast. Each Newton-Schulz
    round applies the odd polynomial a s + b s^3 + c s^5 to the singular values, with matmuls alone.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    tall = matrices.shape[1] > matrices.shape[2]
    X: Tensor = matrices.mT if tall else matrices  # so that X @ X.mT is the smaller square
    X = (X / X.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)  # so scaled, it fits even float16
    for _ in range(5):
        A = X @ X.mT
        X = a * X + (b * A + c * (A @ A)) @ X
    return (X.mT if tall else X).to(matrices.dtype).contiguous()
