"""Generating text: many replies at once, each free to join or leave between two tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pocketmind.errors import InputError, RunError
from pocketmind.hardware import send
from pocketmind.model.generation.decoding import Decoding
from pocketmind.model.generation.kv_cache import KVCache, Prefill
from pocketmind.model.generation.reply import Guided, Scored, score_prompt
from pocketmind.model.generation.reply import Reply as Reply
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.loading import LoadedModel


class NotFinite(RunError):
    pass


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
        if loaded.cannot_reply:
            raise InputError(loaded.cannot_reply)
        self.model, self.tokenizer, self.chat_format = loaded.model, loaded.tokenizer, loaded.chat_format
        self.slots, self.length, self.keep_finished = slots, length, keep_finished
        self.active: list[Reply] = []  # reply i owns slot i
        self._cache = KVCache(self.model, slots, length)
        self._decoding = Decoding(self.model, self._cache, loaded.compiled, cuda_graphs)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.model.parameters(), *self._cache.layers]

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

    def release_all(self) -> None:
        """After an interruption."""
        while self.active:
            self.release(self.active[-1])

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
        logits = self._on_host(self.model.logits(hidden[-1:]).float())
        if isinstance(asked := replies[0].sampling, Guided) and asked.score_prompt:  # a group asks alike
            scored = score_prompt(self.model.logits, hidden, prompt, logits.shape[1], asked.alternatives or 0)
            for reply in replies:
                reply.scored = [Scored(prompt[0], math.nan, []), *scored]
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
            raise NotFinite("The model's output is not finite. In float16, try --dtype float32.")
        return values[:, : self.tokenizer.vocab_size]  # some models pad their output layer
