"""The scaling law behind --preset auto: the loss that a shape reaches on so many tokens.

docs/training.md says which runs its constants were fitted to.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pocketmind.model.config import LMConfig

# What auto chooses from: width -> layers and heads.
SHAPES = {
    width: {"d_model": width, "n_layers": layers, "n_heads": heads}
    for width, layers, heads in [
        (32, 2, 2),
        (64, 2, 2),
        (96, 3, 4),
        (128, 4, 4),
        (192, 4, 4),
        (256, 4, 4),
        (384, 6, 6),
        (512, 8, 8),
        (640, 12, 8),
        (768, 16, 8),
    ]
}
_WORTH_A_LARGER_MODEL = 0.03  # in loss, when time is no limit. Each step up costs about twice the time.


@dataclass(frozen=True)
class ScalingLaw:
    """scale x (a / parameters^alpha + 1 / tokens)^beta, both in millions (Kaplan et al., 2020).

    The scarcer of the two decides the loss, so on few tokens a larger model gains little.
    """

    scale: float
    a: float
    alpha: float
    beta: float

    def loss(self, width: int, tokens: float) -> float:
        size, data = parameters(width) / 1e6, max(1.0, tokens) / 1e6
        loss: float = self.scale * (self.a / size**self.alpha + 1 / data) ** self.beta
        return loss


LAW = ScalingLaw(scale=5.205, a=0.304, alpha=0.975, beta=0.123)
FITTED_WIDTHS, FITTED_TOKENS = (32, 256), (2.5e5, 3e6)


def parameters(width: int) -> int:
    shape = SHAPES[width]
    return LMConfig(d_model=width, n_layers=shape["n_layers"], n_heads=shape["n_heads"]).count_parameters()


def fresh_worth(tokens: float, data_tokens: float) -> float:
    """Tokens past the first pass count for less and less (Muennighoff et al., 2023)."""
    repeats = max(0.0, tokens / data_tokens - 1)
    return min(tokens, data_tokens) * (1 + 15 * (1 - math.exp(-repeats / 15)))


def best_width(
    widths: Iterable[int], planned: float, data_tokens: float, in_time: Callable[[int], float]
) -> tuple[int, float]:
    """Go up through `widths` while it pays. Also returns the tokens that the choice should train on."""
    best, best_tokens, best_loss = 0, 0.0, math.inf
    for width in widths:
        allowed = in_time(width)
        tokens = min(planned, allowed)
        loss = LAW.loss(width, fresh_worth(tokens, data_tokens))
        if loss > best_loss - (_WORTH_A_LARGER_MODEL if allowed == math.inf else 0):
            break
        best, best_tokens, best_loss = width, tokens, loss
    return best, best_tokens


def is_extrapolation(width: int, tokens: float) -> bool:
    return not (
        FITTED_WIDTHS[0] <= width <= FITTED_WIDTHS[1] and FITTED_TOKENS[0] <= tokens <= FITTED_TOKENS[1]
    )
