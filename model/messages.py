"""The messages of a conversation, and reading them from OpenAI's and MiniMind's JSON."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pocketmind.errors import InputError

ROLES = ("system", "user", "assistant", "tool")
_ROLE_ALIASES = {"developer": "system", "function": "tool"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON text


@dataclass(unsafe_hash=True)  # never changed, but freezing it would slow reading a data set by a tenth
class Message:
    role: str  # one of ROLES
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tools: tuple[str, ...] = ()  # JSON schemas, rendered in the system turn whichever message has them
    trained: bool = True  # False for an assistant's turn that is only context


def parse_messages(messages: Any, tools: Any = None) -> list[Message]:
    """Check a list of {"role": ..., "content": ...}. `tools` are the schemas given beside it, if any."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('the messages must be a list of one or more {"role": ..., "content": ...}')
    parsed = []
    for number, message in enumerate(messages, 1):
        try:
            parsed.append(message if isinstance(message, Message) else _parse_message(message))
        except InputError as error:
            raise InputError(f"{error} (message {number})") from None
    if tools:
        parsed[0] = replace(parsed[0], tools=_parse_tools(tools))
    return parsed


def with_tools(messages: Sequence[Message], schemas: tuple[str, ...]) -> list[Message]:
    """A conversation that names no tools of its own is offered these."""
    if any(message.tools for message in messages):
        return list(messages)
    return [replace(messages[0], tools=schemas), *messages[1:]]


def tool_name(schema: str) -> str:
    about = json.loads(schema)
    function = about.get("function")
    return str((function if isinstance(function, dict) else about).get("name"))


def _parse_message(message: Any) -> Message:
    if not isinstance(message, dict):
        raise InputError('a message must be an object with "role" and "content"')
    role, content = message.get("role"), message.get("content")
    if len(message) == 2 and role in ROLES and isinstance(content, str):  # nearly every message
        return Message(role, content)
    if not isinstance(role, str):
        raise InputError(f'a message needs a "role": one of {", ".join(ROLES)}')
    role = role.strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in ROLES:
        raise InputError(f"a role must be one of {', '.join(ROLES)} (found {role[:40]!r})")

    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    calls = _json_list(message.get("tool_calls") or message.get("function_call"), "tool_calls")
    tools = _parse_tools(message.get("tools") or message.get("functions"))
    if not isinstance(reasoning, str):
        raise InputError('"reasoning_content" must be a string')
    if isinstance(content, list):
        parts = _parse_parts(content)
        content, reasoning = "".join(parts["text"]), reasoning + "".join(parts["reasoning"])
        calls += [call for text in parts["tool_call"] for call in _json_list(text, "tool_calls")]
    elif content is None and (calls or reasoning or tools):
        content = ""
    if not isinstance(content, str):
        raise InputError('a message needs a "content": a string, or a list of text parts')
    trained = message.get("weight", message.get("loss_weight")) != 0 or role != "assistant"
    return Message(role, content, reasoning, tuple(map(_parse_call, calls)), tools, trained)


def _parse_parts(parts: list[Any]) -> dict[str, list[str]]:
    """The texts of a content list, by kind. OpenAI keeps each under "text", LLaMA-Factory under "value"."""
    texts: dict[str, list[str]] = {"text": [], "reasoning": [], "tool_call": []}
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type") or "text")
        kind = "text" if kind in ("input_text", "output_text") else kind
        text = fields["text"] if fields.get("text") is not None else fields.get("value")
        if kind not in texts:
            raise InputError(f"this model reads only text parts (found the type {kind[:40]!r})")
        if not isinstance(text, str):
            raise InputError('a content part needs a "text" that is a string')
        texts[kind].append(text)
    return texts


def _json_list(value: Any, field: str) -> list[dict[str, Any]]:
    """A list of objects. MiniMind stores it as a JSON string, and some sets leave out the list."""
    if not value:
        return []
    if isinstance(value, str):
        try:
            value = json.loads(value) or []
        except (ValueError, RecursionError):
            raise InputError(f'"{field}" is a string, so it must hold valid JSON') from None
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f'"{field}" must be a list of objects')
    return list(items)


def _parse_tools(tools: Any) -> tuple[str, ...]:
    return tuple(json.dumps(tool, ensure_ascii=False) for tool in _json_list(tools, "tools"))


def _parse_call(call: dict[str, Any]) -> ToolCall:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError('a tool call needs a "name"')
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(function["name"], text)
