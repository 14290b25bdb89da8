"""From one record, in whichever convention, to documents, a conversation or a preference pair."""

import json
import re
from dataclasses import replace
from typing import Any

from model.chat import Message, parse_messages
from model.errors import InputError
from model.messages import ROLES
from model.tokenizer import END_TOKEN, START_TOKEN

from .problems import BadRecord, EmptyRecord


class Fields(dict[str, Any]):
    """A record, with keys in lower case and no nulls."""

    __slots__ = ("original", "place")
    original: Any  # as the file has it
    place: tuple[int, int]  # the number of its file, and its line


_TURN_LISTS = ("conversations", "messages", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem")
_ANSWERS = ("output", "response", "completion", "answer")
MAIN_FIELDS = frozenset({"text", "chosen", "rejected", *_TURN_LISTS, *_QUESTIONS, *_ANSWERS})
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
}
_MARKERS = re.compile(f"{re.escape(START_TOKEN)}|{re.escape(END_TOKEN)}")
_OLD_MARKERS = re.compile("</?s>")
_CHAT_EXAMPLE = '{"conversations": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}'


def as_fields(value: Any, text_key: str) -> Fields:
    if not isinstance(value, dict | str):
        found = f"found {repr(value)[:40]}"
        raise BadRecord("a record is not a JSON object", 'Write it like {"text": ...}.', found)
    fields = Fields(_tidy(value) if isinstance(value, dict) else {text_key.lower(): value})
    fields.original = value
    return fields


def _tidy(fields: dict[str, Any]) -> dict[str, Any]:
    tidy = {key.strip().lower(): value for key, value in fields.items() if value is not None}
    if len(tidy) < len(fields):  # of "text" and "Text", the exact spelling wins
        tidy.update({key: fields[key] for key in tidy if fields.get(key) is not None})
    return tidy


def _first(fields: Fields, keys: tuple[str, ...]) -> str | None:
    """Which of `keys` the record has. A table gives every row every column, so prefer a filled one."""
    blank = None
    for key in keys:
        if key in fields:
            if fields[key] != "":
                return key
            blank = blank or key
    return blank


def convention(fields: Fields, text_key: str) -> str | None:
    """The name of the convention that a record follows, if it is one that we know."""
    if text_key != "text" and text_key.lower() in fields:
        return "text"
    if "chosen" in fields or "rejected" in fields:
        return "preference pairs"
    if key := _first(fields, _TURN_LISTS):
        turns = fields[key]
        if isinstance(turns, list) and turns and isinstance(turns[0], dict) and "from" in _tidy(turns[0]):
            return "ShareGPT conversations"
        return "OpenAI messages" if key == "messages" else "MiniMind conversations"
    if _first(fields, (*_QUESTIONS, "input")) and _first(fields, _ANSWERS):
        return "Alpaca instructions" if "instruction" in fields else "questions and answers"
    return "text" if text_key.lower() in fields else None


def _wrong_fields(fields: Fields, cause: str, remedy: str) -> BadRecord:
    names = ", ".join(repr(key[:30]) for key in list(fields)[:10])
    return BadRecord(cause, remedy, f"its fields with a value: {names or 'none'}")


def as_documents(fields: Fields, text_key: str) -> list[str]:
    """The texts of a record: one, unless it holds several marked documents."""
    if text_key.lower() in fields:
        documents = _unmark(_as_text(fields[text_key.lower()], text_key))
    elif convention(fields, text_key) and text_key == "text":
        parts = [part for m in _any_conversation(fields) for part in (m.reasoning, m.content)]
        documents = ["\n".join(part for part in parts if part)]
    else:
        remedy = f'Write it like {{"{text_key}": ...}}, or name the field that has the text with --text_key.'
        raise _wrong_fields(fields, f'a record has no "{text_key}"', remedy)
    documents = [text for text in documents if text and not text.isspace()]
    if not documents:
        raise EmptyRecord("the text is empty")
    return documents


def _unmark(text: str) -> list[str]:
    """Lines of pretrain_hq.jsonl bring their own markers. In other text, a marker is just text."""
    bare = text.strip()
    if bare.startswith(START_TOKEN) and END_TOKEN in bare or bare.endswith(END_TOKEN):
        return _MARKERS.split(bare)
    if bare.startswith("<s>") and bare.endswith("</s>"):
        return _OLD_MARKERS.split(bare)
    return [text]


def as_conversation(fields: Fields, text_key: str) -> list[Message]:
    found = _first(fields, _TURN_LISTS) or convention(fields, "text") or convention(fields, text_key)
    if found == "text":
        raise BadRecord(
            "this is plain text, and fine-tuning learns from the answers in conversations",
            f"Give plain text to trainer/train_pretrain.py, or write each record like {_CHAT_EXAMPLE}.",
        )
    if found is None:
        remedy = f'Write it like {_CHAT_EXAMPLE}, or with "instruction" and "output".'
        raise _wrong_fields(fields, "a record has no conversation", remedy)
    messages = _any_conversation(fields)
    if not any(map(_is_answer, messages)):
        raise EmptyRecord("the conversation has no answer from the assistant")
    return messages


def as_messages(fields: Fields, text_key: str) -> list[Message]:
    """A record's conversation, which need have no answer. Plain text is a user's message."""
    if convention(fields, text_key) == "text" and (text_key != "text" or not _first(fields, _QUESTIONS)):
        return [Message("user", _as_text(fields[text_key.lower()], text_key))]
    if not convention(fields, text_key) and not _first(fields, (*_QUESTIONS, "input")):
        raise _wrong_fields(fields, "a record has no prompt", 'Write it like {"prompt": ..., "gt": ...}.')
    return _any_conversation(fields)


def as_pair(fields: Fields) -> tuple[list[Message], list[Message], int]:
    """The chosen and the rejected conversation, and how many opening messages they share."""
    if "chosen" not in fields or "rejected" not in fields:
        remedy = 'Write it like {"prompt": ..., "chosen": ..., "rejected": ...}.'
        raise _wrong_fields(fields, 'a preference pair needs both "chosen" and "rejected"', remedy)
    if fields["chosen"] in ("", []) or fields["rejected"] in ("", []):
        raise EmptyRecord("one side of the pair is empty")
    chosen, rejected = _side(fields, "chosen"), _side(fields, "rejected")
    if chosen == rejected:
        raise EmptyRecord("the two sides of the pair are identical")
    shared = 0
    while chosen[shared : shared + 1] == rejected[shared : shared + 1]:
        shared += 1
    if not any(map(_is_answer, chosen[shared:])) or not any(map(_is_answer, rejected[shared:])):
        raise EmptyRecord("one side of the pair is empty")
    if chosen[shared].role != "assistant" or rejected[shared].role != "assistant":
        remedy = "Make them the same up to an answer from the assistant."
        raise BadRecord("the two sides of the pair have different prompts", remedy, f"message {shared + 1}")
    chosen[:shared] = rejected[:shared] = [replace(message, trained=False) for message in chosen[:shared]]
    return chosen, rejected, shared


def _is_answer(message: Message) -> bool:
    has_text = message.content.strip() or message.tool_calls or message.reasoning
    return message.role == "assistant" and message.trained and bool(has_text)


def _any_conversation(fields: Fields) -> list[Message]:
    """A record's conversation. Of a preference pair, that is the chosen side."""
    answer = _first(fields, _ANSWERS)
    if "chosen" in fields and answer is None:
        return _side(fields, "chosen")
    turns = _opening_turns(fields)
    if answer and not _first(fields, _TURN_LISTS):
        turns += _as_turns(fields[answer], "assistant", answer)
    return _parse(fields, turns)


def _side(fields: Fields, key: str) -> list[Message]:
    turns = _as_turns(fields[key], "assistant", key)
    if not turns or not isinstance(turns[0], dict) or turns[0].get("role") == "assistant":
        prompt = _opening_turns(fields)
        if not prompt:
            raise _wrong_fields(fields, "an answer has no prompt", 'Add a "prompt" to the record.')
        turns = prompt + turns
    return _parse(fields, turns)


def _opening_turns(fields: Fields) -> list[Any]:
    """The record's list of turns, or else its history and its question."""
    if key := _first(fields, _TURN_LISTS):
        return [_as_turn(turn) for turn in _as_list(fields[key], key)]
    turns: list[Any] = []
    for exchange in _as_list(fields.get("history", []), "history"):
        if isinstance(exchange, list) and len(exchange) == 2:
            turns += _as_turns(exchange[0], "user", "history") + _as_turns(
                exchange[1], "assistant", "history"
            )
        elif isinstance(exchange, dict):
            turns.append(_as_turn(exchange))
        else:
            raise BadRecord('an item of "history" is not a pair', "Write it like [[question, answer], ...].")
    keys = [key for key in (_first(fields, _QUESTIONS), _first(fields, ("input", "context"))) if key]
    keys = [key for key in keys if fields[key] != ""] or keys[:1]
    if len(keys) == 2:
        return [*turns, {"role": "user", "content": "\n".join(_as_text(fields[key], key) for key in keys)}]
    return turns + (_as_turns(fields[keys[0]], "user", keys[0]) if keys else [])


def _as_turns(value: Any, role: str, key: str) -> list[Any]:
    """A field that holds a list of messages, one message, or just what `role` says."""
    if (
        isinstance(value, str)
        and key in ("prompt", "chosen", "rejected")
        and re.match(r'\[?\{"(role|from|content)":', value)
    ):
        value = _as_list(value if value[0] == "[" else f"[{value}]", key)  # from a table's cell
    if isinstance(value, list | dict):
        return [_as_turn(turn) for turn in (value if isinstance(value, list) else [value])]
    return [{"role": role, "content": _as_text(value, key)}]


def _as_turn(turn: Any) -> Any:
    """One message in OpenAI's spelling. What is wrong with it is left for parse_messages to say."""
    if not isinstance(turn, dict) or (
        len(turn) == 2 and turn.get("role") in ROLES and isinstance(turn.get("content"), str)
    ):
        return turn
    turn = _tidy(turn)
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if isinstance(role, str):
        role = role.strip().lower()
        role = _SHAREGPT_ROLES.get(role, role)
    if role == "function_call":
        return {"role": "assistant", "tool_calls": content}
    if isinstance(content, list):
        parts = [_tidy(part) if isinstance(part, dict) else {} for part in content]
        if all("type" in part and ("text" in part or "value" in part) for part in parts):
            return {**turn, "role": role, "content": parts}
    if isinstance(content, int | float) or (role == "tool" and isinstance(content, dict | list)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {**turn, "role": role, "content": content}


def _parse(fields: Fields, turns: list[Any]) -> list[Message]:
    if not turns:
        raise EmptyRecord("the conversation is empty")
    try:
        messages = parse_messages(turns, fields.get("tools") or fields.get("functions"))
    except InputError as error:
        cause, _, detail = str(error).partition(" (")
        raise BadRecord(cause, "Mend that record.", detail.replace(") (", ", ").removesuffix(")")) from None
    system = fields.get("system") or fields.get("system_prompt")
    if system and messages[0].role != "system":
        messages.insert(0, Message("system", _as_text(system, "system")))
    return messages


def _as_text(value: Any, key: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):  # a spreadsheet's reading of "42"
        return str(value)
    raise BadRecord(f'"{key}" is not a string', "Put the text in double quotes.", f"found {repr(value)[:40]}")


def _as_list(value: Any, key: str) -> list[Any]:
    """A list, which a table's cell holds as JSON text."""
    try:
        value = json.loads(value or "[]") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        remedy = "In a table, write the cell with json.dumps."
        raise BadRecord(
            f'"{key}" is neither a list nor a list in JSON', remedy, f"found {value[:40]!r}"
        ) from None
    if not isinstance(value, list):
        raise BadRecord(f'"{key}" is not a list', "Put its items in [...].", f"found {repr(value)[:40]}")
    return value
