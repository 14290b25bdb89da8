"""Generating text: many replies at once, each free to join or leave between two tokens."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..chat import encode_prompt, parse_messages
from ..errors import InputError, RunError
from ..hardware import send
from ..loading import LoadedModel
from .decoding import Decoding
from .kv_cache import KVCache, Prefill
from .reply import Reply as Reply
from .sampling import Sampling


class Generator:
    """Up to `slots` replies share each pass over the weights, which is where decoding's time goes."""

    def __init__(
        self,
        loaded: LoadedModel,
        slots: int,
        length: int,
        keep_finished: bool = False,
        cuda_graphs: bool = True,
    ) -> None:
        """`length` is the most tokens that a prompt and its reply may hold together.

        With `keep_finished`, a reply takes its keys and values away with it, for `extend` to go on from.
        """
        self.model, self.tokenizer = loaded.model, loaded.tokenizer
        self.slots, self.length, self.keep_finished = slots, length, keep_finished
        self.active: list[Reply] = []  # reply i owns slot i
        self._cache = KVCache(self.model.config, slots, length, like=self.model.lm_head.weight)
        self._decoding = Decoding(self.model, self._cache, loaded.compiled, cuda_graphs)

    def start(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        """Read a prompt into a free slot, and produce its first token."""
        return self.start_group(prompt, [sampling])[0]

    def start_group(self, prompt: Sequence[int], samplings: Sequence[Sampling]) -> list[Reply]:
        """Several replies to one prompt, which is read once. Each needs a free slot."""
        replies = [self._new_reply(prompt, sampling) for sampling in samplings]
        self._admit(replies, already_read=0)
        return replies

    def extend(self, reply: Reply, tokens: Sequence[int]) -> Reply:
        """A reply that follows `reply` and then `tokens`, such as a tool's result. It reads only those."""
        following = self._new_reply([*reply.prompt, *reply.tokens, *tokens], reply.sampling)
        following.random = reply.random
        self.release(reply, keep=True)
        self._require_slots(1)
        if reply.kept:
            self._cache.fill(len(self.active), reply.kept)
        self._admit([following], already_read=reply.read if reply.kept else 0)
        reply.kept = None
        return following

    @torch.inference_mode()
    def step(self) -> None:
        """Add one token to every active reply. Those that finish give up their slots."""
        replies = list(self.active)
        logits = self._decoding.logits([r.tokens[-1] for r in replies], [r.read for r in replies])
        self._advance(replies, self._on_host(logits))

    def release(self, reply: Reply, keep: bool = False) -> None:
        """Free a reply's slot, finished or not. The last reply moves in, so the slots stay dense."""
        if reply in self.active:
            reply.finish_reason = reply.finish_reason or "cancelled"
            slot, last = self.active.index(reply), self.active.pop()
            if keep:
                reply.kept = [part.clone() for part in self._cache.contents(slot, reply.read)]
            if last is not reply:
                self._cache.fill(slot, self._cache.contents(len(self.active), last.read))
                self.active[slot] = last

    def _new_reply(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        if not 0 < len(prompt) < self.length:
            raise InputError(f"The prompt has {len(prompt)} tokens; it must have 1 to {self.length - 1}.")
        return Reply(prompt, sampling, self.tokenizer, room=self.length - len(prompt))

    def _require_slots(self, count: int) -> None:
        if len(self.active) + count > self.slots:
            raise ValueError(
                f"{count} more replies do not fit: {len(self.active)} of {self.slots} slots are in use."
            )

    @torch.inference_mode()
    def _admit(self, replies: list[Reply], already_read: int) -> None:
        """Read the rest of their common prompt into the first free slot, and copy that to the others."""
        self._require_slots(len(replies))
        prompt, slot = replies[0].prompt, len(self.active)
        unread = send(torch.tensor(prompt[already_read:]), self._cache.device)
        hidden = self.model.hidden_states(unread, Prefill(self._cache, slot, len(unread), already_read))
        logits = self._on_host(self.model.lm_head(hidden[-1:]).float())
        for other in range(slot + 1, slot + len(replies)):
            self._cache.fill(other, self._cache.contents(slot, len(prompt)))
        self.active += replies
        self._advance(replies, logits.repeat(len(replies), axis=0))

    def _advance(self, replies: list[Reply], logits: NDArray[np.float32]) -> None:
        for reply, row in zip(replies, logits, strict=True):
            reply.advance(row)
        for reply in replies:
            if reply.finish_reason:
                self.release(reply, self.keep_finished)

    def _on_host(self, logits: Tensor) -> NDArray[np.float32]:
        values: NDArray[np.float32] = logits.cpu().numpy()  # a token's one wait for the device
        if not np.isfinite(values).all():
            for layer in self._cache.layers:  # a mask does not hide a NaN from the slot's next reply
                layer.nan_to_num_(0, 0, 0)
            raise RunError("The model's output is not finite. In float16, try --dtype float32.")
        return values[:, : self.tokenizer.vocab_size]  # some models pad their output layer


def generate_replies(
    loaded: LoadedModel,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling | Sequence[Sampling],
    slots: int = 32,
    cuda_graphs: bool = True,
) -> list[Reply]:
    """Finish every prompt, `slots` at a time. `sampling` is for all of them, or has an entry for each."""
    samplings = _for_each(prompts, sampling)
    if not prompts:
        return []
    room = min(max(s.max_new_tokens for s in samplings), max(loaded.model.config.context_len, 8192))
    generator = Generator(
        loaded, min(slots, len(prompts)), max(map(len, prompts)) + room, cuda_graphs=cuda_graphs
    )
    replies: list[Reply] = []
    for prompt, copies in groupby(zip(prompts, samplings, strict=True), key=lambda pair: list(pair[0])):
        waiting = [own for _, own in copies]
        while waiting:
            group, waiting = waiting[: generator.slots], waiting[generator.slots :]
            while len(generator.active) + len(group) > generator.slots:
                generator.step()
            replies += generator.start_group(prompt, group)
    while generator.active:
        generator.step()
    return replies


def _for_each(prompts: Sequence[Sequence[int]], sampling: Sampling | Sequence[Sampling]) -> list[Sampling]:
    """Under one seed a prompt gets the reply that it would get alone, and each copy of it the next seed's."""
    if not isinstance(sampling, Sampling):
        if len(sampling) != len(prompts):
            raise InputError(
                f"There are {len(prompts)} texts and {len(sampling)} Samplings. Give one, or one each."
            )
        return list(sampling)
    copies: Counter[tuple[int, ...]] = Counter()
    each = []
    for prompt in map(tuple, prompts):
        each.append(
            sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + copies[prompt])
        )
        copies[prompt] += 1
    return each


def generate(
    loaded: LoadedModel, texts: Sequence[str], sampling: Sampling | Sequence[Sampling] | None = None
) -> list[str]:
    """Continue each of several texts, as one batch. A list of Samplings gives each its own."""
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
