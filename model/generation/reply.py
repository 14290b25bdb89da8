"""One text being generated: its tokens, their scores, its text so far, and why it ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pocketmind.model.generation.answer import start_of_thought
from pocketmind.model.generation.sampling import Sampling, choose_token, is_looping, log_softmax
from pocketmind.model.tokenizer import Tokenizer

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Guided(Sampling):
    """What the server asks of a reply beyond the library's Sampling."""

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
    logits: Callable[[Tensor], Tensor], hidden: Tensor, prompt: list[int], vocab: int, alternatives: int
) -> list[Scored]:
    """Each token but the first, from the prompt's hidden states [tokens, d_model]."""
    scored = []
    for first in range(0, len(prompt) - 1, _ROWS_AT_ONCE):
        following = prompt[first + 1 : first + 1 + _ROWS_AT_ONCE]
        scored += score(logits(hidden[first : first + len(following)])[:, :vocab], following, alternatives)
    return scored


class Reply:
    def __init__(self, prompt: Sequence[int], sampling: Sampling, tokenizer: Tokenizer, room: int) -> None:
        self.prompt = list(prompt)
        self.tokens: list[int] = []  # the end marker included, if it came
        self.log_probs: list[float] = []  # of each of them, at the temperature that it was drawn at
        self.entropy = 0.0  # of the distributions that they were drawn from, summed
        self.text = ""  # only grows: whole characters that are sure not to begin a stop text
        self.finish_reason: str | None = None  # "end", "stop", "length", "loop" or "cancelled"
        self.sampling = sampling
        self._limit = min(sampling.max_new_tokens, room)
        self.random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self.kept: list[Tensor] | None = None  # its keys and values, once it has left its slot
        self._end_ids = {tokenizer.end_id, tokenizer.pad_id}
        self._stream = tokenizer.stream(skip_markers=True)
        self._held = ""
        self._forbidden = [] if sampling.may_think else start_of_thought(tokenizer, prompt)
        self._grammar = (
            sampling.grammar and sampling.grammar.deep_copy() if isinstance(sampling, Guided) else None
        )
        self.scored: list[Scored] = []  # if a Guided sampling asks: its tokens, perhaps after the prompt's

    @property
    def read(self) -> int:
        """How many tokens the model has read. The latest has only been drawn."""
        return len(self.prompt) + len(self.tokens) - 1

    def advance(self, logits: NDArray[np.float32]) -> None:
        log_probs = log_softmax(logits, self.sampling.temperature)
        token = choose_token(self._allowed(logits), self.tokens, self.sampling, self.random)
        if self._grammar:
            self._grammar.consume_token(token)
        if isinstance(self.sampling, Guided) and self.sampling.alternatives is not None:
            self.scored += score(torch.from_numpy(logits)[None], [token], self.sampling.alternatives)
        self.tokens.append(token)
        self.log_probs.append(float(log_probs[token]))
        self.entropy -= float((np.exp(log_probs) * log_probs).sum())
        if token in self._end_ids:
            self.finish_reason = "end"
        else:
            self._held += self._stream.push(token)
            if self.sampling.stop_loops and is_looping(self.tokens):
                self.finish_reason = "loop"
            elif len(self.tokens) >= self._limit:
                self.finish_reason = "length"
        self._release_text()

    def _allowed(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        if self._grammar:
            allowed = np.frombuffer(self._grammar.compute_logit_bias(), np.uint8)[: len(logits)] > 0
        elif self._forbidden and self.tokens == self._forbidden[:-1]:
            allowed = np.arange(len(logits)) != self._forbidden[-1]
        else:
            return logits
        return np.where(allowed, logits, np.float32(-np.inf))

    def _release_text(self) -> None:
        held, stops = self._held, self.sampling.stop
        end = len(held)
        if found := [held.index(stop) for stop in stops if stop in held]:
            end, self.finish_reason = min(found), "stop"
        elif not self.finish_reason:
            end = next((i for i in range(end) if any(stop.startswith(held[i:]) for stop in stops)), end)
        self.text, self._held = self.text + held[:end], held[end:]
