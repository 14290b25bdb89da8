"""Whether a model's own answers are right, and its tool calls the ones that the records make."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pocketmind.console import say
from pocketmind.dataset.prompts import Prompt, as_prompt
from pocketmind.dataset.read.reader import Reader, ReadOptions, find_files
from pocketmind.model.chat import ToolCall, encode_prompt
from pocketmind.model.generation.answer import parse_call, written_calls
from pocketmind.model.generation.episodes import Episode, play
from pocketmind.model.generation.generator import Generator
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.texts import room_for_tools
from pocketmind.model.generation.tools import Toolbox
from pocketmind.model.loading import LoadedModel
from pocketmind.scripts.scoring.confidence import wilson_interval
from pocketmind.trainer.rl.rewards import Attempt, answer_reward, is_well_formed


def read_prompts(
    paths: Sequence[str], options: ReadOptions, tools: Toolbox | None, limit: int | None
) -> list[Prompt]:
    options, reader, prompts = (
        replace(options, tools=tools.schemas if tools else ()),
        Reader(find_files(paths), options),
        [],
    )
    for prompt in reader.records(lambda fields: as_prompt(fields, options)):
        prompts.append(prompt)
        if len(prompts) == limit:
            break
    for line in [*reader.skipped.describe_remarks(reader.files), *reader.skipped.describe(reader.files)]:
        say(line)
    return prompts


def attempt_all(
    loaded: LoadedModel, prompts: Sequence[Prompt], tools: Toolbox | None, sampling: Sampling, slots: int
) -> list[Attempt]:
    episodes = [
        Episode(
            encode_prompt(loaded.tokenizer, loaded.chat_format, prompt.messages),
            replace(sampling, seed=(sampling.seed or 0) * len(prompts) + number),
            offered=prompt.tool_names,
        )
        for number, prompt in enumerate(prompts)
    ]
    room = room_for_tools(loaded, sampling) // 2 if tools else sampling.max_new_tokens
    length = max(len(episode.prompt) for episode in episodes) + room
    play(Generator(loaded, min(slots, len(episodes)), length), episodes, tools)
    return list(map(Attempt.of, prompts, episodes))


def score_answers(attempts: Sequence[Attempt], ran_tools: bool) -> dict[str, Any]:
    """An answer that needs a tool's result is judged only if tools were run."""
    judged = [a for a in attempts if a.prompt.expected and (ran_tools or not a.prompt.calls)]
    verdicts = {
        "answer": [answer_reward(attempt) == 1 for attempt in judged],
        "call": [_makes_the_records_calls(attempt) for attempt in attempts if attempt.prompt.calls],
        "format": list(map(is_well_formed, attempts)),
    }
    scores: dict[str, Any] = {}
    for name, right in verdicts.items():
        if right:
            scores[f"{name}_accuracy"] = sum(right) / len(right)
            scores[f"{name}_interval"] = wilson_interval(sum(right), len(right))
            scores[f"{name}_records"] = len(right)
    return scores


def _makes_the_records_calls(attempt: Attempt) -> bool:
    """In its first turn: the same tools and arguments, in any order."""

    def spelled(call: ToolCall | None) -> str:
        try:
            return json.dumps([call.name, json.loads(call.arguments)], sort_keys=True) if call else ""
        except (ValueError, RecursionError):
            return repr(call)

    made = map(parse_call, written_calls(attempt.turns[0]))
    return sorted(map(spelled, made)) == sorted(map(spelled, attempt.prompt.calls))
