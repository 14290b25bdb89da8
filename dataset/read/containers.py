"""Telling from a file's content how it holds its records, and reading plain text."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO, TextIO, cast

from pocketmind.dataset.read.json_stream import Rows, read_json_lines, read_json_values
from pocketmind.dataset.read.lines import UNDECODABLE, open_text, read_lines, undecodable
from pocketmind.dataset.read.parquet import read_parquet
from pocketmind.dataset.read.problems import BadRecord
from pocketmind.dataset.read.tables import find_header, no_header, read_table
from pocketmind.errors import InputError

TEXT_DOCUMENT_CHARS = 32_000  # a longer text file is cut into documents of about this size
_HEAD_BYTES = 1 << 16
_SAMPLE_BYTES = 4096  # few, because one damaged byte among them makes UTF-8 pass for something else
_MOST_ASCII_BLOCKS = (
    4096  # the size of the head. If nothing else has come by then, the file is taken for UTF-8
)
# The last four are seldom met, but without them such a file would pass for garbled Chinese.
_ENCODINGS = [
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "gb18030",
    "big5hkscs",
]
_ENCODINGS += ["cp1252", "cp1251", "cp932", "cp949", "euc_jis_2004"]
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or as text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"BZh91AY": "compressed with bzip2. Unpack it first",
    b"7z\xbc\xaf": "a 7z archive. Unpack it first",
    b"Rar!\x1a": "a RAR archive. Unpack it first",
    b"%PDF-": "a PDF. Save its text as a .txt file",
}
_JSON_OBJECT = r"""\{\s*(?:["'}]|\Z)"""
# A [ and then an object, a list of them, a string or the end. Markdown's [link](...) is none of these.
_JSON_ARRAY = re.compile(
    rf'\s*\[\s*(?:{_JSON_OBJECT}|\[\s*[\[{{]|"(?:[^"\\]|\\.)*(?:"\s*[,\]](?!\()|\Z)|\]?\s*\Z)'
)


def open_container(
    path: Path, raw: IO[bytes], text_key: str, asked_encoding: str | None
) -> tuple[str, str, Rows]:
    """The name of the file's format, its encoding, and its records as JSON values."""
    compressed = _peek(raw).startswith(b"\x1f\x8b")
    file = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if compressed else raw
    head, zipped = _peek(file), ", gzip" if compressed else ""
    if head.startswith(b"PAR1\x15"):
        return "Parquet" + zipped, "utf-8", read_parquet(path, file)
    for magic, explanation in _ARCHIVES.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {explanation}.")

    encoding = codecs.lookup(asked_encoding).name if asked_encoding else _detect_encoding(file, head)
    try:
        start = open_text(io.BytesIO(head), encoding).read().lstrip("\ufeff")
    except UnicodeError:  # UTF-16 with no byte-order mark, for which Python's codec has no default
        encoding += "-le"
        start = open_text(io.BytesIO(head), encoding).read()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    _refuse_what_is_not_data(path, start, suffix, is_whole=len(head) < _HEAD_BYTES)
    name, read = _choose_reader(path, start, suffix, text_key)
    return f"{name}, {encoding.upper()}{zipped}", encoding, read(open_text(file, encoding))


def _detect_encoding(file: IO[bytes], head: bytes) -> str:
    """ASCII looks the same in most encodings, so the sample starts just before the first byte that is not."""
    import chardet

    blocks, sample = iter(partial(file.read, _HEAD_BYTES), b""), head
    with suppress(EOFError):  # a cut gzip file: the reader will say on which line
        for block in islice(filterfalse(bytes.isascii, islice(blocks, _MOST_ASCII_BLOCKS)), 1):
            first = len(block) - len(block.lstrip(bytes(range(128))))
            sample = block[max(0, first // 4 * 4 - 256) :] + next(blocks, b"")
    file.seek(0)
    found = chardet.detect(
        sample,
        include_encodings=_ENCODINGS,
        no_match_encoding="utf-8",
        compat_names=False,
        max_bytes=_SAMPLE_BYTES,
    )
    # Where it cannot tell, strict decoding gives an error that names --encoding.
    return "utf-8" if found["encoding"] in (None, "ascii", "utf-8-sig") else str(found["encoding"])


def _peek(file: IO[bytes]) -> bytes:
    head = b""
    try:
        while len(head) < _HEAD_BYTES and (more := cast(io.BufferedIOBase, file).read1(_HEAD_BYTES)):
            head += more
    except EOFError:  # a cut gzip file: the reader will say on which line
        if not head:
            raise
    file.seek(0)
    return head


def _refuse_what_is_not_data(path: Path, start: str, suffix: str, is_whole: bool) -> None:
    opening = start.lstrip()[:200].lower()
    if not opening and is_whole:
        raise InputError(f"{path} is empty. If it is a download, fetch it again; otherwise leave it out.")
    if opening.startswith("version https://git-lfs"):
        raise InputError(
            f"{path}, line 1: this is a Git LFS pointer, not the data. Run `git lfs pull` in its repository, "
            "or fetch the file with scripts/download_data.py."
        )
    if opening.startswith(("<!doctype html", "<html")) or (opening.startswith("<?xml") and suffix != ".txt"):
        raise InputError(
            f"{path}, line 1: this is an HTML or XML page, not data: a download saved a web page or an "
            "error. Download it again from the raw file's link, or with scripts/download_data.py."
        )
    unprintable = start.count("\0") + start.count(UNDECODABLE)
    if "\0" in start and unprintable > len(start) / 50 and not re.match(rf"\s*\[?\s*{_JSON_OBJECT}", start):
        raise InputError(
            f"{path} is binary, not text. Give JSONL, JSON, CSV, Parquet or plain text, unpacked or in gzip. "
            "If it is UTF-16 text, add --encoding utf-16-le."
        )


def _choose_reader(
    path: Path, start: str, suffix: str, text_key: str
) -> tuple[str, Callable[[TextIO], Rows]]:
    """The content decides. The name only keeps a broken data file from passing as prose."""
    lines = [line for line in start.split("\n") if line.strip()][:20]
    whole_objects = sum(map(_is_json_object, lines))
    if _JSON_ARRAY.match(start):
        return "JSON array", read_json_values
    if re.match(rf"\s*{_JSON_OBJECT}", start):
        opens_a_block = lines[0].strip() == "{" or (len(lines) > 1 and lines[1][0] in ' \t"')
        if _is_json_object(lines[0]) or (len(lines) > 1 and not opens_a_block):
            return "JSONL", read_json_lines
        return "JSON objects", read_json_values
    if whole_objects > len(lines) / 2:
        return "JSONL", read_json_lines

    named_table = suffix in (".csv", ".tsv")
    if header := find_header(start.split("\n")[: 10 if named_table else 1], text_key, named_table):
        return "TSV" if header[1] == "\t" else "CSV", partial(read_table, *header)
    if named_table and lines:
        raise InputError(
            f"{path}, line 1: {undecodable() if UNDECODABLE in start else no_header(lines, text_key)}"
        )
    if suffix in (".jsonl", ".ndjson", ".json") or not lines:
        return "JSONL", read_json_lines
    if suffix == ".parquet":
        raise InputError(f"{path} is not a Parquet file (it starts {start[:40]!r}). Download it again.")
    return "plain text", _read_prose


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line.rstrip(", ")), dict)
    except (ValueError, RecursionError):
        return False


def _read_prose(text: TextIO) -> Rows:
    """The file as one document, or, if it is long, as several that end where a paragraph does."""
    lines: list[str] = []
    first_line = chars = 0
    for number, line in read_lines(text):
        if isinstance(line, BadRecord) or UNDECODABLE in line:
            yield number, line if isinstance(line, BadRecord) else undecodable()
            continue
        if lines or line.strip():
            first_line = first_line if lines else number
            lines.append(line.removeprefix("\ufeff"))
            chars += len(line)
        if chars > TEXT_DOCUMENT_CHARS * (1 if line.isspace() else 2):
            yield first_line, "".join(lines).rstrip("\n")
            lines, chars = [], 0
    if lines:
        yield first_line, "".join(lines).rstrip("\n")
