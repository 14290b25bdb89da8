"""One conversation with a model: what was said, and how much of it the model still reads."""

from collections.abc import Generator as Stream
from itertools import chain

from pocketmind.errors import InputError
from pocketmind.model.chat import Message, encode_prompt
from pocketmind.model.generation.decoding import power_of_two
from pocketmind.model.generation.episodes import Episode, play
from pocketmind.model.generation.generator import Generator, Reply
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.texts import room_for_tools
from pocketmind.model.generation.tools import Toolbox
from pocketmind.model.loading import LoadedModel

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
        tools: Toolbox | None = None,
    ) -> None:
        self.loaded, self.sampling, self.max_turns, self.tools = loaded, sampling, max_turns, tools
        self.open_thinking = open_thinking and loaded.is_chat
        self.opening = "<think>\n" if self.open_thinking else ""  # the prompt already holds it
        self.system = [] if system is None else [Message("system", system)]
        self.turns: list[list[Message]] = []  # each from its question to its answer, oldest first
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
            messages = [*self.system, *chain.from_iterable(self.turns), Message("user", text)]
            messages = self.tools.offered_in(messages) if self.tools else messages
            ids = encode_prompt(tokenizer, self.loaded.chat_format, messages, self.open_thinking)
            if len(ids) <= room or not self.turns:
                return ids
            self.turns = self.turns[1:]

    def stream(self, text: str) -> Stream[Reply, None, None]:
        """Yield the reply after each token. However it ends, what was written joins the history."""
        prompt, generator = self._begin(text, self.sampling.max_new_tokens)
        reply = generator.start(prompt, self.sampling)
        try:
            yield reply
            while not reply.finish_reason:
                generator.step()
                yield reply
        finally:
            self._remember([Message("user", text), Message("assistant", self.opening + reply.text)])

    def answer_with_tools(self, text: str) -> Episode:
        """The calls and their results join the history too, or the model would learn from it to guess."""
        prompt, generator = self._begin(text, room_for_tools(self.loaded, self.sampling))
        episode = Episode(prompt, self.sampling, self.open_thinking)
        play(generator, [episode], self.tools)
        turn = [Message("user", text)]
        for words, uses in zip(episode.texts, [*episode.uses, []], strict=True):
            turn += [Message("assistant", words), *(Message("tool", use.result) for use in uses)]
        self._remember(turn)
        return episode

    def _remember(self, turn: list[Message]) -> None:
        if self.loaded.is_chat and self.max_turns != 0:
            self.turns = [*self.turns, turn][-(self.max_turns or 0) :]

    def _begin(self, text: str, room: int) -> tuple[list[int], Generator]:
        """One generator serves every turn, and keeps its CUDA graphs, until a larger KV cache is needed."""
        turns, limit = self.turns, max(HARD_LIMIT, self.context_len)
        prompt = self.prompt_for(text)
        if len(prompt) >= limit:
            self.turns = turns
            raise InputError(
                f"The prompt has {len(prompt):,} tokens; the limit is {limit - 1:,}. Shorten it."
            )
        self.forgotten = len(turns) - len(self.turns)
        length = min(power_of_two(len(prompt) + room), limit)
        if self._generator is None or self._generator.length < length:
            self._generator = Generator(self.loaded, 1, length)
        self._generator.release_all()
        return prompt, self._generator
