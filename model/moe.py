"""A mixture of experts: a router sends each token through a few of several feed-forwards."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import LMConfig
from .layers import FeedForward, Linear


class MixtureOfExperts(nn.Module):
    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.active = config.active_experts
        self.gate = Linear(config.d_model, config.n_experts)
        self.experts = nn.ModuleList(FeedForward(config) for _ in range(config.n_experts))
        self.shared_experts = nn.ModuleList(FeedForward(config) for _ in range(config.shared_experts))

    def forward(self, x: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        """x [tokens, d_model] -> the output, and the routing figures that `balance_loss` reads."""
        probabilities = self.gate(x).float().softmax(-1)  # [tokens, experts]
        weights, chosen = probabilities.topk(self.active)  # [tokens, active]
        total = weights.sum(-1, keepdim=True)
        # One weight divided by itself is the constant 1, and the router would get no gradient.
        weights = weights / (total.detach() if self.active == 1 else total)

        picks = torch.zeros_like(probabilities).scatter(1, chosen, 1.0)  # [tokens, experts]
        routed = self._run_experts(x, chosen.flatten(), picks.sum(0))  # [tokens * active, d_model]
        output = (routed.unflatten(0, (-1, self.active)) * weights[..., None]).sum(1).to(x.dtype)
        for expert in self.shared_experts:
            output = output + expert(x)

        routing = torch.stack([picks / self.active, probabilities])  # [2, tokens, experts]
        return output, routing.mean(1) if real is None else (routing * real[:, None]).sum(1) / real.sum()

    def _run_experts(self, x: Tensor, chosen: Tensor, counts: Tensor) -> Tensor:
        """Sort the tokens by expert, so that each expert does one product, then put them back."""
        order = chosen.argsort(stable=True)
        sizes = counts.long().tolist()  # the layer's one wait for the device
        groups = F.embedding(order // self.active, x).split(sizes)
        # In training an idle expert still runs, on no rows: every weight then has a gradient.
        outputs = [
            e(group) for e, group in zip(self.experts, groups, strict=True) if self.training or len(group)
        ]
        return torch.cat(outputs).index_select(0, order.argsort())


def balance_loss(routing: Tensor) -> Tensor:
    """1 when the experts are used evenly, and more when they are not, averaged over the layers.

    routing [layers, 2, experts] holds each expert's share of the tokens, and its mean probability.
    """
    share, probability = routing.unbind(1)
    return (share * probability).sum(-1).mean() * routing.shape[-1]
