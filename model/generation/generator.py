"""Generating text: many replies at once, each free to join or leave between two tokens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..attention import Layout
from ..chat import encode_prompt, parse_messages
from ..errors import InputError, RunError
from ..loading import LoadedModel
from ..tokenizer import Tokenizer
from .kv_cache import Decode, KVCache, Prefill
from .sampling import Sampling, choose_token, is_looping


class Reply:
    """One text being generated."""

    def __init__(self, prompt: Sequence[int], sampling: Sampling, tokenizer: Tokenizer, room: int) -> None:
        self.prompt = list(prompt)
        self.tokens: list[int] = []  # the end marker included, if it came
        self.text = ""  # only grows: whole characters that are sure not to begin a stop text
        self.finish_reason: str | None = None  # "end", "stop", "length", "loop" or "cancelled"
        self._sampling = sampling
        self._limit = min(sampling.max_new_tokens, room)
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._end_ids = {tokenizer.end_id, tokenizer.pad_id}
        self._stream = tokenizer.stream(skip_markers=True)
        self._held = ""

    def advance(self, logits: NDArray[np.float32]) -> None:
        token = choose_token(logits, self.tokens, self._sampling, self._random)
        self.tokens.append(token)
        if token in self._end_ids:
            self.finish_reason = "end"
        else:
            self._held += self._stream.push(token)
            if self._sampling.stop_loops and is_looping(self.tokens):
                self.finish_reason = "loop"
            elif len(self.tokens) >= self._limit:
                self.finish_reason = "length"
        self._release_text()

    def _release_text(self) -> None:
        held, stops = self._held, self._sampling.stop
        end = len(held)
        if found := [held.index(stop) for stop in stops if stop in held]:
            end, self.finish_reason = min(found), "stop"
        elif not self.finish_reason:
            end = next((i for i in range(end) if any(stop.startswith(held[i:]) for stop in stops)), end)
        self.text, self._held = self.text + held[:end], held[end:]


class Generator:
    """Up to `slots` replies share each pass over the weights, which is where decoding's time goes."""

    def __init__(self, loaded: LoadedModel, slots: int, length: int) -> None:
        """`length` is the most tokens that a prompt and its reply may hold together."""
        self.model, self.tokenizer = loaded.model, loaded.tokenizer
        self.slots, self.length = slots, length
        self.active: list[Reply] = []  # reply i owns slot i
        self._cache = KVCache(self.model.config, slots, length, like=self.model.lm_head.weight)

    def start(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        """Read a prompt into a free slot, and produce its first token."""
        if not 0 < len(prompt) < self.length:
            raise InputError(f"The prompt has {len(prompt)} tokens; it must have 1 to {self.length - 1}.")
        reply = Reply(prompt, sampling, self.tokenizer, room=self.length - len(prompt))
        reply.advance(self._logits(prompt, Prefill(self._cache, len(self.active), len(prompt)), rows=1)[0])
        if not reply.finish_reason:
            self.active.append(reply)
        return reply

    def step(self) -> None:
        """Add one token to every active reply. Those that finish give up their slots."""
        replies = list(self.active)
        layout = Decode(self._cache, [len(reply.prompt) + len(reply.tokens) - 1 for reply in replies])
        logits = self._logits([reply.tokens[-1] for reply in replies], layout, rows=len(replies))
        for reply, row in zip(replies, logits, strict=True):
            reply.advance(row)
            if reply.finish_reason:
                self.release(reply)

    def release(self, reply: Reply) -> None:
        """Free a reply's slot, finished or not. The last reply moves in, so the slots stay dense."""
        if reply in self.active:
            reply.finish_reason = reply.finish_reason or "cancelled"
            slot, last = self.active.index(reply), self.active.pop()
            if last is not reply:
                self._cache.move(len(self.active), slot, len(last.prompt) + len(last.tokens))
                self.active[slot] = last

    def stream(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[Reply]:
        """Yield one reply again after each new token."""
        reply = self.start(prompt, sampling)
        try:
            yield reply
            while not reply.finish_reason:
                self.step()
                yield reply
        finally:
            self.release(reply)

    @torch.inference_mode()
    def _logits(self, tokens: Sequence[int], layout: Layout, rows: int) -> NDArray[np.float32]:
        hidden = self.model.hidden_states(torch.tensor(tokens, device=layout.positions.device), layout)
        logits: NDArray[np.float32] = self.model.lm_head(hidden[-rows:]).float().cpu().numpy()
        if not np.isfinite(logits).all():
            raise RunError("The model's output is not finite. In float16, try --dtype float32.")
        return logits[:, : self.tokenizer.vocab_size]  # some models pad their output layer


def generate_replies(
    loaded: LoadedModel, prompts: Sequence[Sequence[int]], sampling: Sampling, slots: int = 32
) -> list[Reply]:
    """Finish every prompt, `slots` at a time."""
    longest = max(map(len, prompts), default=0)
    room = min(sampling.max_new_tokens, max(loaded.model.config.context_len, 8192))
    generator = Generator(loaded, min(slots, len(prompts)), longest + room)
    replies = []
    for prompt in prompts:
        while len(generator.active) == generator.slots:
            generator.step()
        replies.append(generator.start(prompt, sampling))
    while generator.active:
        generator.step()
    return replies


def generate(loaded: LoadedModel, texts: Sequence[str], sampling: Sampling | None = None) -> list[str]:
    """Continue each of several texts, as one batch."""
    if isinstance(texts, str):
        raise InputError("generate takes a list of texts. For one, pass [text].")
    prompts = [[loaded.tokenizer.start_id, *loaded.tokenizer.encode(text)] for text in texts]
    return [reply.text for reply in generate_replies(loaded, prompts, sampling or Sampling())]


def respond(
    loaded: LoadedModel, messages: str | Sequence[Mapping[str, Any]], sampling: Sampling | None = None
) -> str:
    """The assistant's answer to one question, or to a list of {"role": ..., "content": ...}."""
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    prompt = encode_prompt(loaded.tokenizer, loaded.chat_format, parse_messages(turns))
    return generate_replies(loaded, [prompt], sampling or Sampling())[0].text
