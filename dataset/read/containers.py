"""Telling from a file's content how it holds its records, and reading tables and plain text."""

import csv
import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, TextIO, cast

from model.errors import InputError

from .charset import UNDECODABLE, choose_encoding, open_text, undecodable
from .json_stream import Rows, read_json_lines, read_json_values, read_lines
from .parquet import read_parquet
from .problems import MAX_RECORD_CHARS, BadRecord, cut_short, too_large
from .records import MAIN_FIELDS

TEXT_DOCUMENT_CHARS = 32_000  # a longer text file is cut into documents of about this size
_HEAD_BYTES = 1 << 16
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


def open_container(path: Path, raw: IO[bytes], text_key: str, asked_encoding: str | None) -> tuple[str, Rows]:
    """The name of the file's format, and its records as JSON values."""
    compressed = _peek(raw).startswith(b"\x1f\x8b")
    file = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if compressed else raw
    head, zipped = _peek(file), ", gzip" if compressed else ""
    if head.startswith(b"PAR1\x15"):
        return "Parquet" + zipped, read_parquet(path, file)
    for magic, explanation in _ARCHIVES.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {explanation}.")

    encoding = choose_encoding(head, asked_encoding)
    start = open_text(io.BytesIO(head), encoding).read().lstrip("\ufeff")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    _refuse_what_is_not_data(path, start, suffix, is_whole=len(head) < _HEAD_BYTES)
    name, read = _choose_reader(path, start, suffix, text_key)
    return f"{name}, {encoding.upper()}{zipped}", read(open_text(file, encoding))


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
    if header := _find_header(start.split("\n")[: 10 if named_table else 1], text_key, named_table):
        return "TSV" if header[1] == "\t" else "CSV", partial(_read_table, *header)
    if named_table and UNDECODABLE in start:
        raise InputError(f"{path}, line 1: {undecodable()}")
    if named_table and lines:
        raise InputError(
            f'{path}, line 1: no "{text_key}" column in the header {lines[0][:100]!r}. Add a header, '
            "name the text's column with --text_key, or call the columns instruction, input and output."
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


def _find_header(lines: list[str], text_key: str, named_table: bool) -> tuple[int, str] | None:
    """How many lines come before a table's header, such as a title, and what separates its fields."""
    known = MAIN_FIELDS | {text_key.lower()}
    for number, line in enumerate(lines):
        for delimiter in "\t,;|" if named_table else "\t,;":
            cells = [cell.strip().strip('"').strip() for cell in line.split(delimiter)]
            # A sentence can hold "text" between two commas, but a program puts no space after them.
            spaced = f"{delimiter} " in line
            like_prose = spaced or any(len(cell) > 40 for cell in cells)
            if (
                len(cells) > 1
                and known & {cell.lower() for cell in cells}
                and (named_table or not like_prose)
            ):
                return number, f"{delimiter} " if spaced else delimiter
        only_cell = line.strip().strip('"')
        if only_cell == text_key or (named_table and only_cell.lower() in known):
            return number, "\x1f"  # one column: no comma in it separates anything
    return None


def _read_table(lines_before_header: int, separator: str, text: TextIO) -> Rows:
    csv.field_size_limit(MAX_RECORD_CHARS)
    problems: list[BadRecord] = []
    row_chars = 0

    def lines() -> Iterator[str]:
        nonlocal row_chars
        for number, line in read_lines(text):
            if isinstance(line, BadRecord) or UNDECODABLE in line:
                problems.append(line if isinstance(line, BadRecord) else undecodable())
            if isinstance(line, BadRecord) or number <= lines_before_header:
                line = "\n"
            row_chars += len(line)
            if row_chars > MAX_RECORD_CHARS:
                problems.append(too_large(skippable=False))
                return
            yield line.removeprefix("\ufeff")

    rows = csv.reader(lines(), delimiter=separator[0], skipinitialspace=len(separator) > 1, strict=True)
    header: list[str] = []
    while True:
        number, row_chars, cells = rows.line_num + 1, 0, []
        try:
            cells = next(rows)
        except StopIteration:
            if not problems:
                return
        except csv.Error as error:
            remedy = 'Put the field in double quotes, and write each " inside it twice.'
            unclosed = "end of data" in str(error)
            problems.append(
                cut_short("or a quote is never closed") if unclosed else BadRecord("a stray quote", remedy)
            )
        if problems:
            yield number, problems[0]
            problems.clear()
        elif not "".join(cells).strip() or cells == header:
            continue
        elif not header:
            header = cells
            names = [name.strip().lower() for name in header]
            if twice := [name for name in MAIN_FIELDS if names.count(name) > 1]:
                yield number, BadRecord("two columns have one name", "Rename one.", twice[0], skippable=False)
        elif any(header[len(cells) :]) or any(cells[len(header) :]):
            remedy = "Put double quotes around a field that holds the delimiter or a line break."
            detail = f"{len(cells)} for {len(header)}"
            yield number, BadRecord("a row's fields do not match the header's", remedy, detail)
        else:
            yield number, dict(zip(header, cells, strict=False))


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
