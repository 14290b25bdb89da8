"""From logits to the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pocketmind.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """How to generate a reply."""

    max_new_tokens: int = 512
    temperature: float = 0.85  # 0 always takes the likeliest token
    top_p: float = 0.85  # draw among the likeliest tokens that together reach this probability
    top_k: int = 0  # and among this many at most; 0 is no limit
    repetition_penalty: float = 1.0  # above 1, tokens already in the reply become less likely
    seed: int | None = None
    stop: tuple[str, ...] = ()  # end the reply before any of these texts
    stop_loops: bool = True  # end a reply that only repeats itself
    may_think: bool = True  # False keeps the reply from opening a <think> block
    frequency_penalty: float = 0.0  # taken off a token's logit for each time that the reply has it
    presence_penalty: float = 0.0  # and this once
    logit_bias: tuple[tuple[int, float], ...] = ()  # (a token's id, what is added to its logit)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        rules = {
            "max_new_tokens": (self.max_new_tokens >= 1, "at least 1"),
            "temperature": (0 <= self.temperature < math.inf, "0 or more"),
            "top_p": (0 <= self.top_p <= 1, "from 0 to 1"),
            "top_k": (self.top_k >= 0, "0 or more"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0"),
            "stop": (all(self.stop), "texts that are not empty"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)}.")


def choose_token(
    logits: NDArray[np.float32], so_far: Sequence[int], sampling: Sampling, random: np.random.Generator
) -> int:
    """Pick one token from logits [vocab_size]."""
    scores = logits.astype(np.float64)
    if sampling.repetition_penalty != 1 and so_far:
        seen, penalty = list(set(so_far)), sampling.repetition_penalty
        # Dividing a negative logit would raise it.
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if (sampling.frequency_penalty or sampling.presence_penalty) and so_far:
        counts = np.bincount(so_far, minlength=len(scores))
        scores -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    for token, bias in sampling.logit_bias:
        scores[token] += bias
    if sampling.temperature == 0:
        return int(scores.argmax())
    if sampling.top_p == 1 and not sampling.top_k:
        # Gumbel-max. Unlike a walk down the ranks, rounding in the logits hardly ever changes its choice.
        return int(
            (scores / sampling.temperature - np.log(random.standard_exponential(len(scores)))).argmax()
        )
    ranked = np.sort(scores)[::-1][: sampling.top_k or None]  # several times faster than argsort
    cumulative = np.exp((ranked - ranked[0]) / sampling.temperature).cumsum()
    last = np.searchsorted(cumulative, sampling.top_p * cumulative[-1])
    rank = np.searchsorted(cumulative, random.random() * cumulative[last])
    tied = np.flatnonzero(scores == ranked[rank])  # equal scores take their ranks in the order of their ids
    return int(tied[rank - np.count_nonzero(scores > ranked[rank])])


def log_softmax(logits: NDArray[np.float32], temperature: float) -> NDArray[np.float32]:
    """Of logits / temperature, before any cut or penalty. A greedy choice is scored at 1."""
    scores: NDArray[np.float32] = (logits - logits.max()) / max(temperature or 1.0, 1e-30)
    scores -= np.log(np.exp(scores).sum())
    return scores


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether the reply ends in one phrase, said at least four times and for at least 48 tokens."""
    for period in range(1, min(len(tokens) // 4, 128) + 1):
        if tokens[-1] == tokens[-1 - period]:
            span = max(4 * period, 48)
            if len(tokens) >= span and tokens[-span:-period] == tokens[period - span :]:
                return True
    return False
