"""A question that a record spreads over several fields: its parts, its copies and its options."""

import re
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from pocketmind.dataset.read.fields import Fields, as_list, as_text
from pocketmind.dataset.read.layouts import ANSWERS, BEFORE_QUESTION, EXPECTED, OPTIONS
from pocketmind.dataset.read.problems import BadRecord

_LETTERED = re.compile(r"\s*[(（]?([A-Za-z])\s*[)）.．、:：]\s*(.*)", re.DOTALL)
_SAYS_WHICH = {*ANSWERS, *EXPECTED, "label"} - {"a"}
_MATERIAL = ("input", "context", *BEFORE_QUESTION)  # what a question is about, and so may quote
_LEAST_COPIED_BYTES = 11  # a shorter text may be in another by chance


def whole_question(fields: Fields, asked: dict[str, str]) -> str:
    """What comes before the `asked` texts, those texts, each once, and the options."""
    if fields.old_rules:  # only a copy of a part of "prompt" was left out
        prompt = asked["prompt"] if next(iter(asked)) == "prompt" else ""
        kept = ("prompt", "input", "context")
        return "\n".join(
            text for key, text in asked.items() if key in kept or len(text) <= 10 or text not in prompt
        )
    if any(map(str.strip, asked.values())):
        before = {key: as_text(fields.take(key), key) for key in BEFORE_QUESTION if _is_text(fields.get(key))}
        asked = before | asked
    parts = {key: "".join(text.split()) for key, text in asked.items()}
    for key, part in list(parts.items())[::-1]:
        is_long = (
            key not in ("input", "context") and len(part.encode(errors="replace")) >= _LEAST_COPIED_BYTES
        )
        others = {name: text for name, text in parts.items() if name != key}
        if part in others.values() or any(
            is_long and part in text for name, text in others.items() if name not in _MATERIAL
        ):
            del parts[key]
    question = "\n".join(asked[key] for key in parts)
    options = options_of(fields)
    if not question.strip() or _lists(question, options):
        return question
    return f"{question}\n{_written(options)}"


def _is_text(value: Any) -> bool:
    return bool(value) and all(isinstance(line, str) for line in (value if type(value) is list else [value]))


def _lists(question: str, options: dict[str, str]) -> bool:
    """Whether it has them already, each after its letter."""
    return all(
        re.search(rf"{re.escape(label)}\W{{0,4}}{re.escape(text)}", question)
        for label, text in options.items()
    )


def options_of(fields: Fields) -> dict[str, str]:
    """Each option by its letter. They are in one field, or in the columns A, B, C and so on."""
    for key in OPTIONS:
        if fields.get(key) and (options := _by_letter(fields[key], key)):
            fields.take(key)
            return options
    has_columns = "a" in fields and "b" in fields
    if not has_columns or not any(
        re.fullmatch(r" ?[A-Ja-j]+ ?", str(fields.get(key))) for key in _SAYS_WHICH
    ):
        return {}
    columns = {letter: fields.take(letter.lower()) for letter in "ABCDEFGHIJ" if letter.lower() in fields}
    return {letter: as_text(text, letter) for letter, text in columns.items() if text != ""}


def _by_letter(value: Any, key: str) -> dict[str, str]:
    """Nothing, if they are something else, such as a request's settings."""
    with suppress(BadRecord):
        value = as_list(value, key) if isinstance(value, str) else value
    if isinstance(value, str):
        return {"": value}  # already written out
    if isinstance(value, dict) and all(isinstance(value.get(name), list) for name in ("label", "text")):
        value = dict(zip(map(str, value["label"]), value["text"], strict=False))  # ARC
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {
            str(item.get("label", item.get("key"))): item.get("text", item.get("value")) for item in value
        }
    elif isinstance(value, list) and len(value) <= len(ascii_uppercase):
        texts = dict(zip(ascii_uppercase, value, strict=False))
        matches = filter(None, map(_LETTERED.fullmatch, map(str, value)))
        lettered = {match[1].upper(): match[2] for match in matches}
        value = lettered if list(lettered) == list(texts) else texts
    if not isinstance(value, dict) or any(len(label) > 2 for label in value):
        return {}
    return {label: as_text(text, key) for label, text in value.items() if text is not None}


def _written(options: dict[str, str]) -> str:
    return "\n".join(f"{label}. {text}" if label else text for label, text in options.items())


def written_options(value: Any, key: str) -> str:
    return _written(_by_letter(value, key)) or as_text(value, key)


def as_letter(fields: Fields, answer: Any) -> Any:
    """An answer that is an option's position, counted from 0 as in MMLU, becomes that option's letter."""
    if not isinstance(answer, int | str) or len(str(answer)) > 2 or not str(answer).isdecimal():
        return answer
    options = options_of(fields)
    given = next((fields[key] for key in OPTIONS if isinstance(fields.get(key), list)), options.values())
    is_position = int(answer) < len(options) > 1 and answer not in given and str(answer) not in options
    return list(options)[int(answer)] if is_position else answer
