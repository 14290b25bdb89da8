"""Bytes to text: which encoding a file is in, and how undecodable bytes show."""

import codecs
import io
import re
from typing import IO

from .problems import BadRecord

# Undecodable bytes become this character, which no decoded text holds. So the record that has them
# can be named and skipped, where an exception would have ended the whole file.
UNDECODABLE = "\udc80"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    ("\ufeff".encode("gb18030"), "gb18030"),
)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_ENOUGH_TO_JUDGE = 16  # characters outside ASCII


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
        "If the file is not UTF-8, name its encoding: --encoding gb18030 (Chinese Windows), big5, "
        "cp1252 or utf-16-le, for example.",
    )


def choose_encoding(head: bytes, asked: str | None) -> str:
    """The encoding of a file that starts with `head`. When in doubt, UTF-8: it fails loudly."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    as_utf8 = codecs.getincrementaldecoder("utf-8")("pocketmind.mark").decode(head)
    errors, others = as_utf8.count(UNDECODABLE), len(_NOT_ASCII.findall(as_utf8))
    if others >= _ENOUGH_TO_JUDGE and errors == 0 and "\0" not in as_utf8:
        return "utf-8"  # no accident, and so --encoding can serve a folder of mixed files
    if asked and codecs.lookup(asked).name not in ("utf-16", "utf-32"):
        return asked
    if re.match(rb"(?:[^\0]\0){2}", head):
        return "utf-16-le"
    if re.match(rb"(?:\0[^\0]){2}", head):
        return "utf-16-be"
    if asked:  # with no byte-order mark, take Windows' order
        return codecs.lookup(asked).name + "-le"
    return "gb18030" if errors > others / 4 and _reads_as_chinese(head) else "utf-8"


def _reads_as_chinese(head: bytes) -> bool:
    """Big5, Japanese and Korean files often decode as GB18030 too, but not into everyday Chinese."""
    text = codecs.getincrementaldecoder("gb18030")("replace").decode(head)
    codes = [character.encode("gb18030") for character in _NOT_ASCII.findall(text)]
    # GB2312's rows: A1 and A3 are punctuation, B0 to D7 the common characters. Korean stops at C8.
    rows = [code[0] for code in codes if len(code) == 2 and code[1] >= 0xA1]
    common = sum(row in (0xA1, 0xA3) or 0xB0 <= row <= 0xD7 for row in rows)
    beyond_korean = sum(0xC9 <= row <= 0xD7 for row in rows)
    return len(codes) >= _ENOUGH_TO_JUDGE and common >= 0.85 * len(codes) and beyond_korean >= 0.2 * common
