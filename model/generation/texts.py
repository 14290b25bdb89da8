"""The short ways to get text from a model: the library's `generate` and `respond`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from pocketmind.console import say
from pocketmind.errors import InputError
from pocketmind.model.chat import encode_prompt, parse_messages
from pocketmind.model.generation.answer import final_words
from pocketmind.model.generation.episodes import MAX_TURNS, Episode, play
from pocketmind.model.generation.generator import Generator, Reply
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.tools import MOST_RESULT_CHARACTERS, Tool, Toolbox
from pocketmind.model.loading import LoadedModel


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
    episodes = [Episode(prompt, own) for prompt, own in zip(prompts, samplings, strict=True)]
    length = max(map(len, prompts)) + _room(loaded, max(s.max_new_tokens for s in samplings))
    play(Generator(loaded, min(slots, len(prompts)), length, cuda_graphs=cuda_graphs), episodes)
    return [episode.replies[0] for episode in episodes]


def _room(loaded: LoadedModel, wanted: int) -> int:
    return min(wanted, max(loaded.model.config.context_len, 8192))


def room_for_tools(loaded: LoadedModel, sampling: Sampling) -> int:
    """The tokens that may follow a prompt, over all its turns."""
    return _room(loaded, MAX_TURNS * (sampling.max_new_tokens + MOST_RESULT_CHARACTERS // 2))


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
    loaded: LoadedModel,
    messages: str | Sequence[Mapping[str, Any]],
    sampling: Sampling | None = None,
    *,
    tools: Tool | Sequence[Tool] = (),
) -> str:
    """The assistant's answer to one question, or to a list of {"role": ..., "content": ...}.

    `tools` are functions, .py files of them, or "calculator". They run when the model calls them, and
    the final answer is returned.
    """
    turns = parse_messages(
        [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    )
    sampling = sampling or Sampling()
    if not tools:
        prompt = encode_prompt(loaded.tokenizer, loaded.chat_format, turns)
        return generate_replies(loaded, [prompt], sampling)[0].text
    toolbox = Toolbox([tools] if isinstance(tools, str | Path) or callable(tools) else tools)
    prompt = encode_prompt(loaded.tokenizer, loaded.chat_format, toolbox.offered_in(turns))
    episode = Episode(prompt, sampling)
    play(Generator(loaded, 1, len(prompt) + room_for_tools(loaded, sampling)), [episode], toolbox)
    for use in chain.from_iterable(episode.uses):
        say(str(use))
    return final_words(episode.texts[-1])
