"""Bytes -> numbered lines of text, strictly decoded and in bounded memory."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO, TextIO

from pocketmind.dataset.read.problems import MAX_RECORD_CHARS, BadRecord, cut_short, too_large

# Undecodable bytes become this character, which no decoded text holds. So the record that has them
# can be named and skipped, where an exception would have ended the whole file.
UNDECODABLE = "\udc80"
CHUNK_CHARS = 1 << 16
_MAX_BLANK_LINES = 1_100_000  # Excel may write all of its 1,048,576 rows
_BLANK = re.compile(r"[\s,;\ufeff]*")  # a table's empty row too


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    try:  # half a character, as left by cutting a string in Java or JavaScript, harms nothing else
        return "\ufffd", codecs.lookup_error("surrogatepass")(error)[1]
    except UnicodeError:
        return UNDECODABLE, error.end


codecs.register_error("pocketmind.mark", _mark_undecodable)


def open_text(file: IO[bytes], encoding: str) -> io.TextIOWrapper:
    """A text view of `file` in which every kind of line end reads as a newline."""
    return io.TextIOWrapper(file, encoding, errors="pocketmind.mark", newline=None)


def undecodable() -> BadRecord:
    return BadRecord(
        "some bytes are not valid text",
        "Name the file's encoding: --encoding utf-8, gb18030 (Chinese Windows), big5, cp1252 or utf-16-le, "
        "for example.",
    )


def read_lines(text: TextIO) -> Iterator[tuple[int, str | BadRecord]]:
    number = blank_lines = blank_chars = 0
    try:
        while line := text.readline(MAX_RECORD_CHARS + 1):
            number += 1
            is_blank = _BLANK.fullmatch(line)
            blank_lines, blank_chars = (blank_lines + 1, blank_chars + len(line)) if is_blank else (0, 0)
            if blank_lines > _MAX_BLANK_LINES or blank_chars > MAX_RECORD_CHARS:
                cause = f"over the limit of {_MAX_BLANK_LINES:,} blank lines in a row, or of their size"
                yield number, BadRecord(cause, "Remove them.", skippable=False)
            if len(line) <= MAX_RECORD_CHARS:
                yield number, line
                continue
            yield number, too_large()
            while line and not line.endswith("\n"):
                line = text.readline(CHUNK_CHARS)
    except EOFError:  # from gzip
        yield number + 1, cut_short()
