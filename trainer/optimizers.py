"""AdamW, and Muon for the hidden matrices."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from trainer.config import TrainConfig
from trainer.speed.parallel import like, whole
from trainer.speed.plan import MUON_GROUP_ELEMENTS

MUON_MOMENTUM = 0.9


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push every singular value of matrices [count, rows, columns] towards 1, keeping the directions.

    A gradient is dominated by a few directions; this lets the rest learn as fast. Each Newton-Schulz
    round applies the odd polynomial a s + b s^3 + c s^5 to the singular values, with products alone.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices  # so that x @ x.mT is the smaller square
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def uses_muon(name: str) -> bool:
    """Matrices that map hidden states to hidden states. Not embeddings, norms, or the router."""
    return "_proj." in name


class Optimizer:
    """All of its state exists from the start, so a run that begins has room for it."""

    def __init__(self, model: nn.Module, config: TrainConfig, product_dtype: torch.dtype) -> None:
        assert config.learning_rate is not None and config.weight_decay is not None
        self.rate, self.decay = config.learning_rate, config.weight_decay
        self.adamw_rate = (config.adamw_rate if config.optimizer == "muon" else None) or self.rate
        # float16 has too little range for the iteration.
        self.muon_dtype = torch.bfloat16 if product_dtype == torch.bfloat16 else torch.float32
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.parameters = list(trained.values())
        self.param_groups = [{"params": self.parameters}]  # where GradScaler looks for the gradients
        self.state: dict[str, Tensor] = {}

        muon = {name: p for name, p in trained.items() if config.optimizer == "muon" and uses_muon(name)}
        by_shape = defaultdict(list)
        for name, parameter in muon.items():
            self.state[f"{name}.momentum"] = torch.zeros_like(parameter)
            by_shape[parameter.shape].append((parameter, self.state[f"{name}.momentum"]))
        self.muon_groups = []
        for shape, pairs in by_shape.items():
            size = max(1, MUON_GROUP_ELEMENTS // shape.numel())
            self.muon_groups += [pairs[first : first + size] for first in range(0, len(pairs), size)]

        rest = {name: p for name, p in trained.items() if name not in muon}
        groups = [
            {"params": [p for p in rest.values() if p.dim() > 1], "weight_decay": self.decay},
            {"params": [p for p in rest.values() if p.dim() == 1], "weight_decay": 0.0},  # the norms' gains
        ]
        betas = (0.9, 0.95) if config.recipe == "fast" else (0.9, 0.999)
        self.adamw = torch.optim.AdamW(groups, betas=betas, fused=True)
        for name, parameter in rest.items():
            self.adamw.state[parameter] = state = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            self.state.update({f"{name}.{key}": tensor for key, tensor in state.items()})

    def updates(self, rate_share: float) -> list[Callable[[], object]]:
        """One step, in parts. Each allocates before it changes anything, so it can be tried again."""
        for group in self.adamw.param_groups:
            group["lr"] = self.adamw_rate * rate_share
        return [
            *(partial(self._muon, group, self.rate * rate_share) for group in self.muon_groups),
            self.adamw.step,
        ]

    @torch.no_grad()
    def _muon(self, group: Sequence[tuple[nn.Parameter, Tensor]], rate: float) -> None:
        weights: list[Tensor] = [weight for weight, _ in group]
        momenta = [momentum for _, momentum in group]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        # Nesterov momentum: the average as it will be after two more updates with this gradient.
        ahead = torch.stack([whole(t) for t in torch._foreach_lerp(gradients, momenta, MUON_MOMENTUM**2)])
        ahead = orthogonalize(ahead.to(self.muon_dtype)).to(
            torch.float32, memory_format=torch.contiguous_format
        )
        directions = [like(direction, weight) for direction, weight in zip(ahead, weights, strict=True)]

        torch._foreach_lerp_(momenta, gradients, 1 - MUON_MOMENTUM)
        torch._foreach_mul_(weights, 1 - rate * self.decay)
        # This size makes the update's RMS about AdamW's, so a learning rate means the same for both.
        torch._foreach_add_(weights, directions, alpha=-rate * 0.2 * max(weights[0].shape) ** 0.5)
