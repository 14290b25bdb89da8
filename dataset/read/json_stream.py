"""JSON records from a text of any size: one a line, pretty-printed, or in an array."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from pocketmind.dataset.read.lines import CHUNK_CHARS, UNDECODABLE, undecodable
from pocketmind.dataset.read.problems import (
    MAX_NESTING,
    MAX_RECORD_CHARS,
    BadRecord,
    cut_short,
    too_deep,
    too_large,
)

Rows = Iterator[tuple[int, Any]]  # the line that a record starts on, and its value or a BadRecord

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes a missing value as NaN
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a\x1e]*")  # a byte-order mark is left where files were joined


def parse_json_line(line: str) -> Iterator[Any]:
    """Its records, of which there is usually one, up to the first BadRecord."""
    position = _skip_separators(line, 0)
    try:
        while position < len(line):
            value, end = _decode(line, position)
            position = _skip_separators(line, end)
            if position < len(line) and line[position] != "{":
                raise BadRecord("not valid JSON", _JSON_REMEDY, f"extra text at column {position + 1}")
            yield value
    except json.JSONDecodeError as error:
        is_cut = not line.endswith("\n") and _ran_out(error)
        yield cut_short() if is_cut else _invalid(error, line, f"column {error.pos + 1}")
    except BadRecord as problem:
        yield problem


def read_json_values(text: TextIO) -> Rows:
    """Objects that follow one another, or the items of an array, however they are laid out."""
    window, in_array = _Window(text), False
    try:
        while first := window.skip_to_value():
            if first == ("]" if in_array else "["):
                in_array = not in_array
                window.advance(window.position + 1)
                continue
            line, indent = window.line, window.indent()
            try:
                yield line, window.take_value()
            except json.JSONDecodeError as error:
                if _ran_out(error):
                    raise EOFError from None
                error_line = line + window.text.count("\n", window.position, error.pos)
                problem = _invalid(error, window.text[window.position : error.pos + 1], "")
                problem.skippable = indent is not None
                yield error_line, problem
                in_array &= window.skip_to_line(f"{indent}{{")
            except BadRecord as problem:
                problem.skippable = (
                    indent is not None
                )  # on one long line, nothing shows where the next starts
                yield line, problem
                in_array &= window.skip_to_line(f"{indent}{{")
        if in_array:
            yield window.line, cut_short("the array has no closing ]")
    except EOFError:
        yield window.line, cut_short()
    except BadRecord as problem:
        yield window.line, problem


class _Window:
    """The part of a text that is in memory, with a position in it and that position's line number."""

    def __init__(self, source: TextIO) -> None:
        self.source, self.text, self.position, self.line = source, "\n", 1, 1

    def read_more(self) -> bool:
        # Doubling keeps the time linear for a record that spans many chunks.
        held = len(self.text) - self.position
        more = self.source.read(max(CHUNK_CHARS, min(held, MAX_RECORD_CHARS + 1 - held)))
        if more:
            keep = min(self.position, 80)  # enough to see the indent
            self.text, self.position = self.text[self.position - keep :] + more, keep
        return bool(more)

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def skip_to_value(self) -> str:
        """The first character of the next value, or nothing at the end of the text."""
        for _ in range(MAX_RECORD_CHARS // CHUNK_CHARS):
            self.advance(_skip_separators(self.text, self.position))
            if self.position < len(self.text) or not self.read_more():
                return self.text[self.position : self.position + 1]
        raise too_large(skippable=False)

    def indent(self) -> str | None:
        """The white space before the position, if nothing else is before it on its line."""
        _, newline, before = self.text[max(0, self.position - 80) : self.position].rpartition("\n")
        return before if newline and not before.strip() else None

    def take_value(self) -> Any:
        while True:
            try:
                value, end = _decode(self.text, self.position)
            except json.JSONDecodeError as error:
                if not _ran_out(error):
                    raise
                if len(self.text) - self.position > MAX_RECORD_CHARS:
                    raise too_large() from None
                if not self.read_more():
                    raise
            else:
                self.advance(end)
                return value

    def skip_to_line(self, start: str) -> bool:
        """Move to the next line that begins with `start`, or else to the end. Says if there was one."""
        while (found := self.text.find("\n" + start, self.position)) < 0:
            self.advance(max(self.position, len(self.text) - len(start)))
            if not self.read_more():
                self.advance(len(self.text))
                return False
        self.advance(found)
        return True


def _skip_separators(text: str, position: int) -> int:
    match = _BETWEEN_RECORDS.match(text, position)
    return match.end() if match else position


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise too_deep() from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadRecord("a number has thousands of digits", "Put it in quotes.") from None
    if text.find(UNDECODABLE, start, end) >= 0:
        raise undecodable()
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            level = [
                child
                for parent in level
                if isinstance(parent, dict | list)
                for child in (parent.values() if isinstance(parent, dict) else parent)
            ]
            if not level:
                break
        if any(isinstance(child, dict | list) for child in level):
            raise too_deep()
    return value, end


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether more text could fix it: the parser stopped in the last string, escape, word or number."""
    rest = error.doc[error.pos : error.pos + 16]
    return error.msg.startswith("Unterminated string") or bool(re.fullmatch(r"[\w\\.+-]{0,12}", rest))


_JSON_REMEDY = "Fix that record: strings need double quotes, and \\n for a line break."


def _invalid(error: json.JSONDecodeError, record: str, where: str) -> BadRecord:
    if UNDECODABLE in record:
        return undecodable()
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    return BadRecord("not valid JSON", _JSON_REMEDY, f"{reason} at {where}" if where else reason)
