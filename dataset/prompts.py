"""Records as prompts, for the commands in which the model writes the answer itself."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pocketmind.dataset.corpus import Corpus
from pocketmind.dataset.encoding import Encoder, Rendered, first_question
from pocketmind.dataset.read.fields import Fields
from pocketmind.dataset.read.named_fields import with_named_fields
from pocketmind.dataset.read.problems import EmptyRecord
from pocketmind.dataset.read.reader import ReadOptions
from pocketmind.dataset.read.records import as_messages
from pocketmind.model.chat import ChatFormat, Marker, Message, ToolCall, render_chat
from pocketmind.model.generation.answer import final_words
from pocketmind.model.messages import tool_name, with_tools

_LONGEST_CHECKABLE = 100  # characters. A longer answer has too many right wordings to look for
_MARKED_RESULT = re.compile(
    r"^####(?!#)(.+)\Z|\\boxed\{((?:[^{}]|\{[^{}]*\})+)\}", re.MULTILINE
)  # GSM8K, MATH
_PLACEHOLDER = "无"  # what MiniMind's RL records have where the answer would be


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    expected: tuple[str, ...]  # the values that a right answer holds; none if the record does not say
    calls: tuple[ToolCall, ...]  # those that the record's own answer begins with
    record: dict[str, Any]  # as it stands in the file
    place: str = ""

    @property
    def tool_names(self) -> set[str]:
        return {tool_name(schema) for message in self.messages for schema in message.tools}


def as_prompt(fields: Fields, options: ReadOptions, place: str = "") -> Prompt:
    """A conversation without its last answer. Where tools may be called, without that answer's calls too."""
    record = fields.original if isinstance(fields.original, dict) else dict(fields)
    for key in ("answer", "solution"):  # several wordings, or whatever a user's reward needs
        if isinstance(fields.get(key), list | dict):
            fields[key] = ""
    fields.pop("label", None)  # that judges the record's own answer, which is not learned here
    messages = as_messages(fields, options.text_key)
    fields.used.update(fields)  # they all reach the reward
    asks = ("user", "tool") if options.tools is None else ("user",)
    end = max((i + 1 for i, message in enumerate(messages) if message.role in asks), default=0)
    if not end or not any(message.content.strip() for message in messages[:end]):
        raise EmptyRecord("the record has no question")
    asked, rest = messages[:end], messages[end:]
    answer = rest[-1].content if rest and rest[-1].role == "assistant" and rest[-1].trained else ""
    asked = with_tools(asked, options.tools) if options.tools else asked
    prompt = Prompt(asked, _expected(fields, answer), rest[0].tool_calls if rest else (), record, place)
    if options.tools and (lacking := prompt.tool_names - {*map(tool_name, options.tools)}):
        raise EmptyRecord(
            f"it offers the tool {min(lacking)[:60]}. To keep it, give --tools a file with that function"
        )
    return prompt


def _expected(fields: Fields, answer: str) -> tuple[str, ...]:
    of_verl = fields.get("reward_model")
    given = [
        fields.get("gt"),
        fields.get("ground_truth"),
        isinstance(of_verl, dict) and of_verl.get("ground_truth") or None,
    ]
    values = next((value for value in given if value not in (None, "")), None)
    if isinstance(values, str) and values.startswith("["):  # a list, from a table's cell
        with suppress(ValueError, RecursionError):
            values = json.loads(values)
    if values is None:
        said = [
            fields[key] for key in ("answer", "solution") if isinstance(fields.get(key), str | int | float)
        ]
        text = final_words(str(said[0]) if said else "" if answer == _PLACEHOLDER else answer)
        text = [text, *map("".join, _MARKED_RESULT.findall(text))][-1]
        values = [text] if len(text) <= _LONGEST_CHECKABLE else []
    values = values if isinstance(values, list) else [values]  # anything else is for a user's own reward
    return tuple(
        filter(None, (str(value).strip() for value in values if isinstance(value, str | int | float)))
    )


def _render(fields: Fields, options: ReadOptions, chat_format: ChatFormat) -> Rendered:
    """With an empty answer, so that its length is about the prompt's. The record itself is kept beside it."""
    prompt = as_prompt(fields, options)
    pieces = render_chat(chat_format, [*prompt.messages, Message("assistant", "")])
    pieces = [(content, False) for content, _ in pieces[:-2]] + [(Marker.END, True)]
    original = json.dumps(prompt.record, default=str).encode()
    return Rendered([pieces], original=original, question=first_question(prompt.messages))


PROMPTS = Encoder("prompts", can_split=False, sequences_per_sample=1, render=_render)


def read_prompt(corpus: Corpus, record: int, options: ReadOptions) -> Prompt:
    fields = with_named_fields(json.loads(corpus.original(record)), options.text_key, options.fields)
    return as_prompt(fields, options, corpus.place(record))
