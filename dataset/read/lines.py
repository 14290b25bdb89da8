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
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# The last three are seldom met, but without them such a file would pass for garbled Chinese.
_MULTI_BYTE = ["gb18030", "big5hkscs", "cp932", "cp949", "euc_jis_2004"]
_SINGLE_BYTE = ["cp1252", "cp1251"]  # any bytes decode in these, also those of damaged UTF-8
_LEAST_CONFIDENCE = 0.01  # chardet is less sure than this when only a stray byte speaks for an encoding


def detect_encoding(head: bytes, is_json: bool = False) -> str:
    """Where chardet cannot tell, strict decoding gives an error that names the line."""
    import chardet

    choices = _UNICODE + _MULTI_BYTE + ([] if is_json else _SINGLE_BYTE)  # JSON is Unicode by definition
    found = chardet.detect(head, include_encodings=choices, no_match_encoding="utf-8", compat_names=False)
    # chardet rules UTF-8 out for one stray byte, however many characters speak for it.
    text = head.decode("utf-8", "replace")
    is_damaged = 0 < 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))
    is_doubtful = found["confidence"] < _LEAST_CONFIDENCE or is_damaged and b"\0" not in head
    is_utf8 = is_doubtful or found["encoding"] in (None, "ascii", "utf-8-sig")
    return "utf-8" if is_utf8 else str(found["encoding"])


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
