"""From gradients to new weights: the learning rate's schedule, AdamW, and Muon for the hidden matrices."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from pocketmind.model.transformer import Transformer
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.speed.parallel import gathered, sharded_like
from pocketmind.trainer.speed.plan import MUON_GROUP_ELEMENTS


def lr_schedule(config: TrainConfig, step: int, total_steps: int, time_used: float = 0.0) -> float:
    """The learning rate as a fraction of its peak. `time_used`, of --max_minutes, counts if it is ahead.

    It warms up because the first gradients are wild, and decays so that the last steps settle.
    """
    peak_step = max(1, min(config.warmup_steps or 0, total_steps))
    warm = min(1.0, max(step / peak_step, 10 * time_used))
    if config.schedule == "cosine":  # down to a tenth
        progress = min(1.0, max(0.0, (step - peak_step) / max(1, total_steps - peak_step), time_used))
        return warm * (0.55 + 0.45 * math.cos(math.pi * progress))
    # Hold the peak, then fall in a straight line that would reach zero one step after the last.
    progress = min(1.0, max((step - 1) / total_steps, time_used))
    return warm * min(1.0, (1 - progress) / config.decay_fraction)


class Optimizer(torch.optim.Optimizer):
    """AdamW for every weight; or, with --optimizer muon, Muon for the hidden matrices and AdamW for the rest.

    AdamW moves each number by its gradient's running mean over its running RMS, so all move about as far.
    Muon does the like for a matrix's directions. The rest (embeddings, norms) are no such matrices.
    """

    def __init__(
        self,
        model: Transformer,
        config: TrainConfig,
        matmul_dtype: torch.dtype,
        critic: nn.Module | None = None,
    ) -> None:
        assert config.learning_rate is not None and config.weight_decay is not None
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        of_critic = {n: p for n, p in critic.named_parameters("critic") if p.requires_grad} if critic else {}
        self.parameters = [*trained.values(), *of_critic.values()]
        super().__init__(self.parameters, {})
        hidden = {f"{name}.weight" for name in model.hidden_linears()} if config.optimizer == "muon" else ()
        matrices = {name: p for name, p in trained.items() if name in hidden}
        rest = {name: p for name, p in trained.items() if name not in hidden}

        self.peak_lr = config.learning_rate
        adamw_lr = (config.adamw_learning_rate if hidden else None) or self.peak_lr
        self.muon = Muon(list(matrices.values()), config.muon_momentum, config.weight_decay, matmul_dtype)
        decayed = {name: p for name, p in rest.items() if p.dim() > 1}
        tables = [decayed.pop(n) for n in list(decayed) if ".plus." in n and config.table_decay is not None]
        groups = [  # weight decay pulls matrices towards zero, which is no place for a norm's gains
            {"params": list(decayed.values()), "weight_decay": config.weight_decay},
            {"params": [p for p in rest.values() if p.dim() <= 1], "weight_decay": 0.0},
            {"params": tables, "weight_decay": config.table_decay or 0.0},  # only in --architecture plus
            {"params": list(of_critic.values()), "weight_decay": 0.0},  # only in PPO
        ]
        self.adamw_peak_lrs = [adamw_lr] * 3 + [config.critic_learning_rate or self.peak_lr]
        self.adamw = torch.optim.AdamW(groups, betas=(config.adam_beta1, config.adam_beta2), fused=True)
        self._groups_done = 0

        # All the state exists from the start, so a run that begins has room for it. Checkpoints keep these.
        self.tensors = {f"{name}.momentum": self.muon.momenta[p] for name, p in matrices.items()}
        for name, p in (rest | of_critic).items():
            zeros = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
            self.adamw.state[p] = {"step": torch.zeros((), device=p.device), **zeros}
            self.tensors.update({f"{name}.{key}": tensor for key, tensor in self.adamw.state[p].items()})

    def set_lr(self, fraction: float) -> float:
        """Set every learning rate to this fraction of its peak, and return the main one."""
        self.muon.lr = self.peak_lr * fraction
        for group, peak in zip(self.adamw.param_groups, self.adamw_peak_lrs, strict=True):
            group["lr"] = peak * fraction
        return self.muon.lr

    def step(self, closure: Any = None) -> Any:
        for group in self.muon.groups[self._groups_done :]:
            self.muon.update(group)
            self._groups_done += 1  # if memory runs out, a second call updates no weight twice
        self.adamw.step()
        self._groups_done = 0

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Zeros rather than None: the memory stays ours, and a weight that a step skips still has one."""
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
        torch._foreach_zero_([p.grad for p in self.parameters if p.grad is not None])


class Muon:
    """Momentum, orthogonalised (Jordan et al., 2024). A `_foreach_` call is a loop over its lists, fused."""

    def __init__(
        self, weights: list[nn.Parameter], momentum: float, weight_decay: float, matmul_dtype: torch.dtype
    ) -> None:
        self.lr, self.momentum, self.weight_decay = 0.0, momentum, weight_decay
        self.dtype = torch.bfloat16 if matmul_dtype == torch.bfloat16 else torch.float32  # float16 overflows
        self.momenta: dict[Tensor, Tensor] = {weight: torch.zeros_like(weight) for weight in weights}
        # Matrices of one shape are stacked, for few kernels; but only so many, for little memory.
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        self.groups: list[list[Tensor]] = []
        for shape, alike in by_shape.items():
            size = max(1, MUON_GROUP_ELEMENTS // shape.numel())
            self.groups += [alike[first : first + size] for first in range(0, len(alike), size)]

    @torch.no_grad()
    def update(self, weights: list[Tensor]) -> None:
        """One of the groups. Nothing changes until all the memory that it needs has been found."""
        momenta = [self.momenta[weight] for weight in weights]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        # Nesterov momentum: the running mean as it would be after two more steps with this gradient.
        ahead = torch.stack([gathered(t) for t in torch._foreach_lerp(gradients, momenta, self.momentum**2)])
        ahead = orthogonalize(ahead.to(self.dtype)).to(torch.float32, memory_format=torch.contiguous_format)
        directions = [sharded_like(matrix, weight) for matrix, weight in zip(ahead, weights, strict=True)]

        torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
        torch._foreach_mul_(weights, 1 - self.lr * self.weight_decay)
        # This size makes the update's RMS about AdamW's, so a learning rate means the same for both.
        torch._foreach_add_(weights, directions, alpha=-self.lr * 0.2 * max(weights[0].shape) ** 0.5)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push every singular value of matrices [count, rows, columns] towards 1, keeping the directions.

    A gradient is dominated by a few directions; this lets the rest learn as fast. Each Newton-Schulz
    round applies the odd polynomial a s + b s^3 + c s^5 to the singular values, with matmuls alone.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices  # so that x @ x.mT is the smaller square
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x
