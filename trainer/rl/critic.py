"""PPO's critic: a second network, which learns to predict the reward that is still to come."""

import copy

from torch import Tensor, nn

from pocketmind.model.transformer import Transformer


class Critic(nn.Module):
    """The starting model, with one number for each token in place of logits."""

    def __init__(self, policy: Transformer) -> None:
        super().__init__()
        frozen = {id(p): p for p in policy.parameters() if not p.requires_grad}  # under LoRA, shared
        self.body = copy.deepcopy(policy, frozen)
        self.body.lm_head.weight = self.body.model.embed_tokens.weight  # it is never run, so it takes no room
        self.head = nn.Linear(policy.config.d_model, 1).to(policy.lm_head.weight.device)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)  # a random head would start with advantages of pure noise

    def forward(self, states: Tensor) -> Tensor:  # the body's [targets, d_model] -> [targets]
        return (states.float() * self.head.weight).sum(1) + self.head.bias  # in float32, under autocast too
