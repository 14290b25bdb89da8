"""From a request to token ids that fit the context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from model.chat import Message, encode_prompt, parse_messages
from model.errors import InputError
from model.generation.thinking import learned_to_think
from model.loading import LoadedModel

from .api_error import ApiError
from .bodies import MAX_CHOICES, ChatBody, TextBody


class Prompts:
    def __init__(self, loaded: LoadedModel, context: int) -> None:
        self.loaded, self.context = loaded, context
        # No text longer than this can fit, so it is refused without the work of tokenizing it.
        self._most_chars = context * int(loaded.tokenizer.token_bytes().max())

    def opens_thinking(self, body: ChatBody) -> bool:
        """A model that never learned to would leave the block open, and the answer empty."""
        learned = learned_to_think(self.loaded.origin, self.loaded.chat_format.think_block)
        return bool(body.thinking) and self.loaded.is_chat and learned is not False

    def of_chat(self, body: ChatBody) -> list[int]:
        try:
            messages = parse_messages(body.messages, body.offered_tools)
        except (InputError, RecursionError) as error:
            raise ApiError(400, f"messages: {error}.", "invalid_value", "messages") from None
        if not self.loaded.is_chat:  # a pretrained model has never seen a conversation
            return self._of_one_text(messages[-1].content, "messages")
        if body.truncation == "auto":
            room = self.context - min(body.sampling(self.context).max_new_tokens, self.context // 4)
            messages = self._latest_turns(messages, self.opens_thinking(body), room)
        return self._checked(self._encode(messages, self.opens_thinking(body)), "messages")

    def of_text(self, body: TextBody) -> list[list[int]]:
        """A prompt is a text or a list of ids, and a request may hold a list of either."""
        given = body.prompt
        prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if len(prompts) * body.n > MAX_CHOICES:
            message = f"A request may ask for {MAX_CHOICES} completions at most, counting n. Send several."
            raise ApiError(400, message, "invalid_value", "prompt")
        return [self._of_one_text(p, "prompt") if isinstance(p, str) else self._of_ids(p) for p in prompts]

    def _of_one_text(self, text: str, param: str) -> list[int]:
        tokenizer = self.loaded.tokenizer
        ids = [tokenizer.start_id, *tokenizer.encode(text)] if len(text) <= self._most_chars else None
        return self._checked(ids, param)

    def _of_ids(self, ids: object) -> list[int]:
        size = self.loaded.tokenizer.vocab_size
        if not isinstance(ids, list) or not ids or not all(type(i) is int and 0 <= i < size for i in ids):
            message = f"prompt must be a text, a list of token ids from 0 to {size - 1}, or a list of either."
            raise ApiError(400, message, "invalid_value", "prompt")
        return self._checked(ids, "prompt")

    def _encode(self, messages: Sequence[Message], thinking: bool) -> list[int] | None:
        """None if it is plain, without counting, that they cannot fit."""
        texts = (text for m in messages for text in (m.content, m.reasoning, *m.tools))
        if len(messages) > self.context or sum(map(len, texts)) > self._most_chars:
            return None
        return encode_prompt(self.loaded.tokenizer, self.loaded.chat_format, messages, thinking)

    def _latest_turns(self, messages: list[Message], thinking: bool, room: int) -> list[Message]:
        """Forget whole old turns until `room` tokens hold the rest. The system prompt and tools stay."""
        system = messages[:1] if messages[0].role == "system" else []
        later_questions = [i for i, m in enumerate(messages) if m.role == "user" and i > len(system)]
        starts = [len(system), *later_questions]

        def kept(start: int) -> list[Message]:
            first, *others = system + messages[start:]
            return [replace(first, tools=messages[0].tools), *others]

        def fits(start: int) -> bool:
            ids = self._encode(kept(start), thinking)
            return ids is not None and len(ids) <= room

        return kept(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])

    def _checked(self, ids: list[int] | None, param: str) -> list[int]:
        if ids is None or len(ids) >= self.context:
            message = (
                f"This model's maximum context length is {self.context} tokens, the reply included, and the "
                f"prompt has {'far more' if ids is None else len(ids)}. Shorten it, or raise the server's "
                "--max_seq_len."
            )
            raise ApiError(400, message, "context_length_exceeded", param)
        return ids
