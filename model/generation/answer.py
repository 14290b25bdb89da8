"""Telling apart, in a chat model's text, its reasoning, its words and its tool calls."""

import json
import re
from dataclasses import dataclass

from pocketmind.model.messages import ToolCall

_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_MOST_CALLS = 8  # that are run in one turn


@dataclass(frozen=True)
class Answer:
    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


def split_answer(text: str, finished: bool, has_tools: bool) -> Answer:
    """As `text` grows, each part only grows, so a stream never has to take anything back."""
    if not finished and "<think>".startswith(text):
        return Answer()
    reasoning = ""
    if text.startswith("<think>"):
        reasoning, closed, text = text.removeprefix("<think>").partition("</think>")
        reasoning = (reasoning if closed or finished else _before(reasoning, "</think>")).strip("\n")
        text = text.lstrip("\n")
    if not has_tools:
        return Answer(reasoning, text)
    if not finished:
        return Answer(reasoning, _before(text, "<tool_call>").rstrip("\n"))

    calls = []

    def take_call(match: re.Match[str]) -> str:
        if (call := parse_call(match[1])) is None:
            return match[0]  # a small model often writes broken JSON, and then it stays text
        calls.append(call)
        return ""

    text = _TOOL_CALL.sub(take_call, text)
    return Answer(reasoning, text.rstrip("\n") if calls else text, tuple(calls))


def parse_call(text: str) -> ToolCall | None:
    """What stands between a call's tags."""
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", {})
    as_text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(call["name"], as_text)


def written_calls(text: str) -> list[str]:
    """Every attempt at a call in a finished text, broken or unclosed ones too. A thought calls nothing."""
    parts = split_answer(text, finished=True, has_tools=False).content.split("<tool_call>")[1:]
    return [part.partition("</tool_call>")[0].strip() for part in parts[:_MOST_CALLS]]


def final_words(text: str) -> str:
    """What a finished text says to the user: neither its thought nor its calls."""
    return split_answer(text, finished=True, has_tools=False).content.partition("<tool_call>")[0].strip()


def _before(text: str, tag: str) -> str:
    """The text up to `tag`, or up to an ending that may yet become it."""
    if tag in text:
        return text.partition(tag)[0]
    return next((text[:-size] for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), text)
