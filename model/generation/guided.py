"""What the server asks of a reply beyond the library's Sampling: a grammar to obey, and log-probabilities."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from pocketmind.model.generation.sampling import Sampling

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Guided(Sampling):
    grammar: Any = None  # llguidance's matcher, at its start. Each reply takes a copy
    alternatives: int | None = None  # score each token, and list this many of the likeliest
    score_prompt: bool = False  # the prompt's tokens too


class Scored(NamedTuple):
    """By the model's own distribution, before any temperature, penalty or grammar."""

    token: int
    log_prob: float
    likeliest: list[tuple[int, float]]


def score(logits: Tensor, tokens: list[int], alternatives: int) -> list[Scored]:
    """logits [tokens, vocab]"""
    log_probs = logits.float().log_softmax(-1)
    own = log_probs[range(len(tokens)), tokens].tolist()
    values, ids = (part.tolist() for part in log_probs.topk(min(alternatives, logits.shape[1])))
    likeliest = (list(zip(*row, strict=True)) for row in zip(ids, values, strict=True))
    return list(map(Scored, tokens, own, likeliest))


def score_prompt(
    lm_head: nn.Module, hidden: Tensor, prompt: list[int], vocab: int, alternatives: int
) -> list[Scored]:
    """Each token but the first, from the prompt's hidden states [tokens, d_model]."""
    scored = []
    for first in range(0, len(prompt) - 1, _ROWS_AT_ONCE):
        following = prompt[first + 1 : first + 1 + _ROWS_AT_ONCE]
        scored += score(lm_head(hidden[first : first + len(following)])[:, :vocab], following, alternatives)
    return scored
