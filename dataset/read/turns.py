"""Turns, in whichever tool's spelling -> OpenAI's. parse_messages then says what is wrong with one."""

import json
import re
from contextlib import suppress
from typing import Any

from pocketmind.dataset.read.fields import (
    SWITCHES,
    Fields,
    as_list,
    as_text,
    has_text,
    is_ignored,
    is_switched_off,
    tidy,
)
from pocketmind.dataset.read.layouts import find_layout
from pocketmind.dataset.read.problems import BadRecord
from pocketmind.model.messages import ROLES

_CALL = "tool_call"
_ROLES = {
    **dict.fromkeys(("human", "prompter", "用户"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "助手"), "assistant"),
    **dict.fromkeys(("function_call", "tool_calls"), _CALL),
    **dict.fromkeys(("observation", "tool_response", "tool_result", "function_response", "ipython"), "tool"),
    "function": "tool",
}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text", "message")
_READ = {"reasoning_content", "reasoning", "tool_calls", "function_call", "tools", "functions", *SWITCHES}
_NOT_TEXT = {"id", "name", "type", "tool_call_id"}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_WRITTEN_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_WRAPPED_RESULT = re.compile(r"<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)


def read_turns(items: Any, key: str, record: Fields) -> list[Any]:
    """A list of messages; of exchanges, as objects or as pairs; or of texts that take turns."""
    turns: list[Any] = []
    for number, item in enumerate(as_list(items, key)):
        if isinstance(item, dict):
            plain = len(item) == 2 and item.get("role") in ROLES[:3] and isinstance(item.get("content"), str)
            turns += [item] if plain else _from_object(tidy(item), key, record)
        elif isinstance(item, list) and len(item) == 2 and not any(isinstance(half, dict) for half in item):
            turns += [said("user", as_text(item[0], key)), said("assistant", as_text(item[1], key))]
        elif isinstance(item, str):
            turns.append(said(("user", "assistant")[number % 2], item))
        else:
            remedy = 'Write it like {"role": ..., "content": ...}, or [question, answer].'
            raise BadRecord(
                f'an item of "{key}" is neither a message nor a pair', remedy, f"item {number + 1}"
            )
    return turns


def said(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def turns_in(value: Any, key: str, record: Fields) -> list[Any] | None:
    """The turns of a field that could also have been one text. None if it is one."""
    may_be_json = key.startswith(
        ("prompt", "chosen", "rejected")
    )  # in a table's cell. An answer may be about JSON
    if isinstance(value, str) and may_be_json and re.match(r'\[?\{"(role|from|content)":', value):
        with suppress(BadRecord):
            value = as_list(value if value[0] == "[" else f"[{value}]", key)
    if isinstance(value, dict):
        return read_turns([value], key, record)
    if isinstance(value, list) and not (value and all(isinstance(line, str) for line in value)):
        return read_turns(value, key, record)
    if isinstance(value, str) and key in ("prompt", "chosen", "rejected") and "\n\nAssistant:" in value:
        before, *parts = _SPEAKER.split(value)  # a transcript, as in Anthropic's HH-RLHF
        if not before and parts[0] == "Human":
            roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[0::2])
            return list(map(said, roles, parts[1::2]))
    return None


def _from_object(turn: dict[str, Any], key: str, record: Fields) -> list[Any]:
    role_key, content_key = (next((k for k in keys if k in turn), "") for keys in (_ROLE_KEYS, _CONTENT_KEYS))
    if not role_key and (layout := find_layout(tuple(turn), (), pair=False)) and layout.answer:
        asking = [name for name in layout.question if turn.get(name, "") != ""]
        turns = [said("system", as_text(turn["system"], "system"))] if turn.get("system") else []
        turns.append(said("user", "\n".join(as_text(turn[name], name) for name in asking)))
        turns.append(said("assistant", as_text(turn[layout.answer], layout.answer)))
        read = {"system", *asking, layout.answer, *SWITCHES}
    else:
        turns = _from_message(turn, turn.get(role_key), turn.get(content_key))
        read = {role_key, content_key, *_READ, *_NOT_TEXT}
    record.remarks += tuple(
        is_ignored(f"{key}[].{name}") for name in turn.keys() - read if has_text(turn[name])
    )
    turns[-1]["weight"] = int(not is_switched_off(turn))
    return turns


def _from_message(turn: dict[str, Any], role: Any, content: Any) -> list[Any]:
    if isinstance(role, str):
        role = role.strip().lower().replace("-", "_")
        role = _ROLES.get(role, role)
    message = {name: turn[name] for name in _READ - SWITCHES if name in turn}
    parts = [tidy(part) for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    spans = (
        [tidy(span) for span in turn.get("train_detail", ()) if isinstance(span, dict)]
        if isinstance(turn.get("train_detail"), list)
        else []
    )
    are_parts = (
        parts
        and len(parts) == len(content)
        and all("type" in p and ("text" in p or "value" in p) for p in parts)
    )
    if role == "assistant" and any(map(is_switched_off, spans + (parts if are_parts else []))):
        remedy = 'Here a whole turn is learned or not: split it, or give it "weight": 0.'
        raise BadRecord("a part of an answer is marked as not to be learned", remedy)

    if role == _CALL and not are_parts:
        role = "assistant"
        if isinstance(content, str) and "</think>" in content and content.startswith("<think>"):
            message["reasoning"], _, content = content.removeprefix("<think>").partition("</think>")
        if isinstance(content, str) and content.lstrip().startswith("<tool_call>"):  # already written out
            content = _WRITTEN_CALL.findall(content) or content
        message["tool_calls"], content = content or message.get("tool_calls"), ""
    elif (
        isinstance(content, list)
        and content
        and role != "tool"
        and all(isinstance(line, str) for line in content)
    ):
        content = as_text(content, "content")
    elif are_parts:
        role, content = "assistant" if role == _CALL else role, parts
    elif isinstance(content, int | float) or (role == "tool" and isinstance(content, dict | list)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif role == "tool" and isinstance(content, str) and not _WRAPPED_RESULT.sub("", content) and content:
        return [
            said("tool", result) for result in _WRAPPED_RESULT.findall(content)
        ]  # the chat format wraps them

    for name in ("tool_calls", "function_call"):
        if message.get(name):
            message[name] = _objects(message[name], _clean_call)
    for name in ("tools", "functions"):
        if message.get(name):
            message[name] = clean_tools(message[name])
    return [{**message, "role": role, "content": content}]


def clean_tools(tools: Any) -> Any:
    return _objects(tools, lambda tool: tool)


def _objects(value: Any, clean: Any) -> Any:
    """A list of objects, of which the list or any object may be JSON text. Only Arrow pads with nulls."""
    value = _decoded(value) if isinstance(value, str) else without_nulls(value)
    if not isinstance(value, list | dict):
        return value
    items = map(_decoded, value if isinstance(value, list) else [value])
    return [clean(item) if isinstance(item, dict) else item for item in items]


def _clean_call(call: dict[str, Any]) -> dict[str, Any]:
    function = _decoded(call.get("function") or call)
    if not isinstance(function, dict):
        return call
    arguments = next(
        (function[key] for key in ("arguments", "parameters", "args", "input") if key in function), None
    )
    if isinstance(arguments, str) and arguments.lstrip().startswith('"'):  # encoded twice, or more
        decoded = _decoded(arguments)
        arguments = decoded if isinstance(decoded, dict) else arguments
    return {"name": function.get("name"), "arguments": arguments}


def _decoded(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        while isinstance(value, str):
            value = json.loads(value)
    return value


def without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that its column has anywhere, with null for those it lacked."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value if value is None or isinstance(value, str | int | float | bytes) else str(value)
