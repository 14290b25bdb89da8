"""A chat model's reasoning, its words and its tool calls: telling them apart, and whether it can think."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pocketmind.model.messages import ToolCall
from pocketmind.model.tokenizer import Tokenizer

_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_MOST_CALLS = 8  # that are run in one turn
NEVER_LEARNED = (
    "This model never learned to think: its training data had no <think> blocks. It answers without one. "
    'To teach it, fine-tune on conversations with "reasoning_content".'
)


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


def learned_to_think(origin: Mapping[str, Any], think_block: bool = False) -> bool | None:
    """By what the runs that made it noted of their data. None if one of them did not say."""
    found = [True if think_block else origin.get("thinks")]
    found += [learned_to_think(origin[key]) for key in ("parent", "adapter") if origin.get(key)]
    return True if any(found) else None if None in found else False


def start_of_thought(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """The fewest ids that commit a reply to a <think> block. Forbidding the last of them turns it off."""
    think, call = tokenizer.encode("<think>\n"), tokenizer.encode("<tool_call>\n")
    if think[0] != call[0] or "<tool_call>" not in tokenizer.decode(prompt):
        return think[:1]
    # This tokenizer spells the tags out, and a call must still be able to begin.
    return think[: next(i for i, (a, b) in enumerate(zip(think, call, strict=False)) if a != b) + 1]
