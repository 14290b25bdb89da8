"""One conversation with a model: what was said, and how much of it the model still reads."""

from collections.abc import Generator as Stream

from model.chat import Message, encode_prompt
from model.errors import InputError
from model.generation.decoding import power_of_two
from model.generation.generator import Generator, Reply
from model.generation.sampling import Sampling
from model.loading import LoadedModel

HISTORY_TOKENS = 8192  # history alone never fills more, so a long-context model's KV cache stays small
HARD_LIMIT = 32768  # tokens in a prompt and its reply, unless the model was trained on more


class Session:
    def __init__(
        self,
        loaded: LoadedModel,
        sampling: Sampling,
        system: str | None = None,
        max_turns: int | None = None,
        open_thinking: bool = False,
    ) -> None:
        self.loaded, self.sampling, self.max_turns = loaded, sampling, max_turns
        self.open_thinking = open_thinking and loaded.is_chat
        self.opening = "<think>\n" if self.open_thinking else ""  # the prompt already holds it
        self.system = [] if system is None else [Message("system", system)]
        self.turns: list[tuple[str, str]] = []  # (question, answer), oldest first
        self.forgotten = 0  # how many turns the last prompt pushed out
        self.context_len = loaded.model.config.context_len
        self._generator: Generator | None = None

    def prompt_for(self, text: str) -> list[int]:
        """The ids to continue. Whole old turns are forgotten until the reply has room."""
        tokenizer = self.loaded.tokenizer
        if not self.loaded.is_chat:
            return [tokenizer.start_id, *tokenizer.encode(text)]
        window = min(self.context_len, HISTORY_TOKENS)
        room = window - min(self.sampling.max_new_tokens, window // 4)
        while True:
            messages = list(self.system)
            for question, answer in self.turns:
                messages += [Message("user", question), Message("assistant", answer)]
            messages.append(Message("user", text))
            ids = encode_prompt(tokenizer, self.loaded.chat_format, messages, self.open_thinking)
            if len(ids) <= room or not self.turns:
                return ids
            self.turns = self.turns[1:]

    def stream(self, text: str) -> Stream[Reply, None, None]:
        """Yield the reply after each token. However it ends, what was written joins the history."""
        turns, limit = self.turns, max(HARD_LIMIT, self.context_len)
        prompt = self.prompt_for(text)
        if len(prompt) >= limit:
            self.turns = turns
            raise InputError(
                f"The prompt has {len(prompt):,} tokens; the limit is {limit - 1:,}. Shorten it."
            )
        self.forgotten = len(turns) - len(self.turns)
        generator = self._generator_for(min(power_of_two(len(prompt) + self.sampling.max_new_tokens), limit))
        reply = generator.start(prompt, self.sampling)
        try:
            yield reply
            while not reply.finish_reason:
                generator.step()
                yield reply
        finally:
            if self.loaded.is_chat and self.max_turns != 0:
                turns = [*self.turns, (text, self.opening + reply.text)]
                self.turns = turns[-self.max_turns :] if self.max_turns else turns

    def _generator_for(self, length: int) -> Generator:
        """One serves every turn, and keeps its CUDA graphs, until a reply needs a larger KV cache."""
        if self._generator is None or self._generator.length < length:
            self._generator = Generator(self.loaded, 1, length)
        for interrupted in list(self._generator.active):
            self._generator.release(interrupted)
        return self._generator
