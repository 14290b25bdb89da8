"""One text being generated: its tokens, its text so far, and why it ended."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pocketmind.model.generation.guided import Guided, Scored, score
from pocketmind.model.generation.sampling import Sampling, choose_token, is_looping, log_softmax
from pocketmind.model.generation.thinking import start_of_thought
from pocketmind.model.tokenizer import Tokenizer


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
