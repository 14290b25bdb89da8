"""A mixture of experts: a router sends each token through a few of several feed-forwards."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import LMConfig


class Router(nn.Linear):
    """Scores the experts for each token. It has a class of its own so that Muon, LoRA and int8 pass it by."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)


class MixtureOfExperts(nn.Module):
    routing: Tensor  # [2, tokens, experts], of the latest pass in training: see balance_loss

    def __init__(self, config: LMConfig, make_expert: Callable[[LMConfig], nn.Module]) -> None:
        super().__init__()
        self.active = config.active_experts
        self.gate = Router(config.d_model, config.n_experts, bias=False)
        self.experts = nn.ModuleList(make_expert(config) for _ in range(config.n_experts))
        shared = [make_expert(config) for _ in range(config.shared_experts)]
        self.shared_experts = nn.ModuleList(shared) if shared else ()

    def forward(self, x: Tensor) -> Tensor:  # [tokens, d_model] in and out
        probabilities = self.gate(x).float().softmax(-1)  # [tokens, experts]
        weights, chosen = probabilities.topk(self.active)  # [tokens, active]
        total = weights.sum(-1, keepdim=True)
        # One weight divided by itself is the constant 1, and the router would get no gradient.
        weights = weights / (total.detach() if self.active == 1 else total)

        picks = torch.zeros_like(probabilities).scatter(1, chosen, 1.0)  # [tokens, experts]
        # A CUDA graph cannot ask who was chosen, so in one they all run.
        if not self.training and x.is_cuda and torch.cuda.is_current_stream_capturing():
            routed = torch.stack([e(x) for e in self.experts], dim=1).take_along_dim(chosen[..., None], dim=1)
        else:
            routed = self._run_experts(x, chosen.flatten(), picks.sum(0)).unflatten(0, (-1, self.active))
        output: Tensor = (routed * weights[..., None]).sum(1).to(x.dtype)  # from [tokens, active, d_model]
        for expert in self.shared_experts:
            output = output + expert(x)

        if self.training:
            self.routing = torch.stack([picks / self.active, probabilities])
        return output

    def __getstate__(self) -> dict[str, Any]:
        """For copy.deepcopy, which refuses a tensor that is part of a pass."""
        return {name: value for name, value in vars(self).items() if name != "routing"}

    def idle_parameters(self) -> int:
        """Those of the experts that a token is not sent to."""
        return (len(self.experts) - self.active) * sum(p.numel() for p in self.experts[0].parameters())

    def _run_experts(self, x: Tensor, chosen: Tensor, counts: Tensor) -> Tensor:
        """Sort the tokens by expert, so that each expert does one matmul, then put them back."""
        order = chosen.argsort(stable=True)
        sizes = counts.long().tolist()  # the layer's one wait for the device
        groups = F.embedding(order // self.active, x).split(sizes)
        # In training an idle expert still runs, on no rows: every weight then has a gradient.
        outputs = [
            e(group) for e, group in zip(self.experts, groups, strict=True) if self.training or len(group)
        ]
        return torch.cat(outputs).index_select(0, order.argsort())


def balance_loss(routing: Sequence[Tensor], weight: float = 1) -> tuple[Tensor, dict[str, Tensor]]:
    """1 when the experts are used evenly, and more when they are not; and its metrics. All times `weight`.

    Each layer's routing [2, tokens, experts] is the fraction of each token that an expert got, and its
    probability. Without this loss, the experts that are ahead get all the tokens, and stay ahead.
    """
    load, probability = torch.stack([layer.mean(1) for layer in routing]).unbind(1)  # each [layers, experts]
    loss = (load * probability).sum(-1).mean() * load.shape[-1] * weight
    return loss, {"balance_loss": loss.detach(), "expert_load": load.detach().mean(0) * weight}
