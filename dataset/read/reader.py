"""The one reader that every command shares: paths -> files -> records."""

import glob
import gzip
import os
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from pocketmind.console import say, say_once
from pocketmind.dataset.read.containers import open_container
from pocketmind.dataset.read.documents import AS_THEY_ARE, CONVERTED
from pocketmind.dataset.read.fields import Fields, as_fields
from pocketmind.dataset.read.json_stream import parse_json_line
from pocketmind.dataset.read.named_fields import parse_fields, with_named_fields
from pocketmind.dataset.read.problems import BadRecord, EmptyRecord, Remark, Tally, cut_short
from pocketmind.dataset.read.records import convention
from pocketmind.errors import InputError
from pocketmind.hub_paths import hub_data, is_hub_path
from pocketmind.progress_bar import ProgressBar
from pocketmind.workers import map_in_processes, usable_cores

T = TypeVar("T")
U = TypeVar("U")
Row = tuple[int, str, int, Any]  # a file's number and format, a line, and what open_container found there

_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt", ".md", ".csv", ".tsv", ".parquet", ".gz", "")
_OF_A_DATA_SET = {".jsonl", ".ndjson", ".json", ".parquet", ".gz"}
_OUR_FOLDER = Path(__file__).resolve().parents[1]  # users' data lies there, beside our source
_BATCH_CHARS = 1 << 18
_BYTES_PER_PROCESS = 16_000_000  # less would not pay for starting one
_MOST_PROCESSES = 16  # one process reads, and cannot feed more than these
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.|$)", re.IGNORECASE)


@dataclass(frozen=True)
class ReadOptions:
    text_key: str = "text"
    encoding: str | None = None
    skip_bad_records: bool = False
    tools: tuple[str, ...] | None = None  # for prompts: the schemas of the tools at hand, if calls are wanted
    fields: tuple[str, ...] = ()  # each is ROLE=KEY
    # A run that began under release e6ab496 must get the tokens that it got then, or it could not resume.
    old_rules: bool = False

    def __post_init__(self) -> None:
        if parse_fields(self.fields) and self.text_key != "text":
            raise InputError("--text_key KEY means --fields text=KEY. Give one of the two flags.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"--encoding {self.encoding} is not a known encoding. Try utf-8, gb18030, big5 or utf-16."
            ) from None

    def fields_of(self, record: Any) -> Fields:
        if self.fields:
            return with_named_fields(record, self.text_key, self.fields)
        return as_fields(record, self.text_key, self.old_rules)

    @classmethod
    def from_flags(cls, args: Any) -> "ReadOptions":
        """Of a command's parsed flags, or of a TrainConfig."""
        return cls(args.text_key, args.encoding, args.skip_bad_records, fields=tuple(args.fields or ()))


DEFAULT_OPTIONS = ReadOptions()


def add_read_flags(parser: Any) -> None:
    """Add the flags of ReadOptions to a trainer.cli.command.Parser."""
    parser.add_argument("--text_key", default="text", help="the field or column that holds a document's text")
    parser.add_argument(
        "--fields",
        nargs="+",
        metavar="ROLE=KEY",
        help="which keys hold what, such as question=ask answer=reply",
    )
    parser.add_argument("--encoding", help="of the files, such as gb18030 or big5 (default: detected)")
    parser.add_switch(
        "--skip_bad_records", help="count and list bad records, instead of stopping at the first"
    )


def find_files(paths: Sequence[str], old_rules: bool = False) -> list[Path]:
    """The files that these files, folders and patterns name: each once, in the same order everywhere."""
    found: dict[Path, Path] = {}
    for given in map(str, paths):
        local = hub_data(given) if is_hub_path(given) else given
        path = Path(os.path.expanduser(local))  # noqa: PTH111 - Path's raises for an unknown user
        if given and os.path.exists(path):  # noqa: PTH110 - Path's raises for a name that is too long
            matches = [path]
        else:  # Windows' shells leave patterns to the program
            matches = sorted(map(Path, glob.glob(str(path), recursive=True)), key=Path.as_posix)  # noqa: PTH207
        if not given or not matches:
            raise InputError(
                f"Data file {given!r} not found (the current folder is {Path.cwd()}). Check the path, "
                "or fetch MiniMind's data with scripts/download_data.py. Other data on Hugging Face is "
                "written hf://datasets/OWNER/NAME/PATTERN."
            )
        for match in matches:
            for file in _data_files_in(match, old_rules) if match.is_dir() else [match]:
                if not file.is_file():
                    raise InputError(f"{file} is not a regular file. Save the data to a file, and give that.")
                found.setdefault(file.resolve(), file)
    if not found:
        raise InputError(
            f"No data files in {', '.join(map(str, paths)) or '--data_path'}. In a folder, these are read: "
            f"{' '.join(_DATA_SUFFIXES[:-1])}, documents and source code. Name any other file directly."
        )
    return list(found.values())


def _data_files_in(folder: Path, old_rules: bool) -> list[Path]:
    """Beside JSON or Parquet, a script or a paper is about the data, unless most files are such."""
    files: list[Path] = []
    left_out: list[Path] = []
    held = sorted(_walk(folder, {folder.resolve()}), key=Path.as_posix)
    data, documents = (
        [file.stat().st_size for file in held if file.suffix.lower() in kinds and file.is_file()]
        for kinds in (_OF_A_DATA_SET, {*AS_THEY_ARE, *CONVERTED})
    )
    are_most = not data or len(documents) > 2 * len(data) and sum(documents) > sum(data)
    is_data_set = folder.resolve() == _OUR_FOLDER or not are_most
    suffixes = {*_DATA_SUFFIXES} if is_data_set or old_rules else {*_DATA_SUFFIXES, *AS_THEY_ARE, *CONVERTED}
    for file in held:
        is_data = file.suffix.lower() in suffixes and not _ABOUT_THE_DATA.match(file.name)
        (files if is_data else left_out).append(file)
    if left_out:
        names = ", ".join(file.name for file in left_out[:5]) + (", ..." if len(left_out) > 5 else "")
        say_once(
            f"In {folder}, {len(left_out)} files do not look like data and are not read: {names}. "
            f'To read some, add a pattern such as "{folder.as_posix()}/**/*{left_out[-1].suffix}".'
        )
    return files


def _walk(folder: Path, roots: set[Path]) -> Iterator[Path]:
    """A link to a folder is followed, unless that folder is read anyway, or holds one that is."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise unreadable(folder, error) from error
    for entry in (entry for entry in entries if not entry.name.startswith((".", "__", "~$"))):
        if not entry.is_dir():
            yield entry
        elif not entry.is_symlink():
            yield from _walk(entry, roots)
        elif not any(
            entry.resolve().is_relative_to(root) for root in roots
        ) and not entry.absolute().is_relative_to(entry.resolve()):
            roots.add(entry.resolve())
            yield from _walk(entry, roots)


class Reader:
    """Streams the records of some files, and keeps account of what it found and what it left out."""

    def __init__(self, files: Sequence[Path], options: ReadOptions) -> None:
        self.files, self.options = files, options
        self.formats: dict[int, str] = {}  # by position in `files`
        self.skipped = Tally()
        self._first_problem = ""

    @cached_property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def records(self, convert: Callable[[Fields], T], progress: str | None = None) -> Iterator[T]:
        """`convert` of each record. It may raise BadRecord or EmptyRecord. `progress` labels the bar."""
        yield from self._converted(self._rows(progress), convert)
        self._check_not_empty()

    def batches(
        self, convert: Callable[[Fields], T], combine: Callable[[list[T]], U], processes: int, progress: str
    ) -> Generator[U, None, None]:
        """`combine` of each few hundred of those records, in order. 0 `processes` are one a core."""
        processes = min(processes or _MOST_PROCESSES, usable_cores(), self.size // _BYTES_PER_PROCESS)
        work = partial(_convert_batch, self.files, self.options, convert, combine)
        rows = _in_batches(self._rows(progress))
        results = map_in_processes(work, rows, processes) if processes > 1 else (work(each) for each in rows)
        with closing(results):
            for combined, formats, skipped, problem in results:
                for file_index, name in formats.items():
                    self.formats.setdefault(file_index, name)
                self._first_problem = self._first_problem or problem
                self.skipped.extend(skipped)
                yield from combined
        self._check_not_empty()

    def _check_not_empty(self) -> None:
        if not self.formats:
            causes = self.skipped.describe(self.files) or [
                f"{self.files[0]} holds none. Give a file with data."
            ]
            raise InputError("\n".join(["No usable records.", *causes, self._first_problem]).strip())

    def _rows(self, progress: str | None) -> Iterator[Row]:
        if progress and not sys.stderr.isatty():
            say(f"{progress} {self.size / 1e6:,.1f} MB ...")
        hidden = not progress or not sys.stderr.isatty()
        with ProgressBar(
            desc=progress, total=self.size, unit="B", unit_scale=True, leave=False, disable=hidden
        ) as bar:
            for file_index in range(len(self.files)):
                yield from self._file_rows(file_index, bar.update)

    def _file_rows(self, file_index: int, advance: Callable[[int], Any]) -> Iterator[Row]:
        path, options, line, done = self.files[file_index], self.options, 1, 0
        columns = [key.partition(".")[0] for keys in parse_fields(options.fields).values() for key in keys]
        try:
            with path.open("rb") as raw:
                container, encoding, rows = open_container(
                    path, raw, options.text_key, options.encoding, columns, options.old_rules
                )
                if encoding != "utf-8":
                    remark = f"the text is read as {encoding}. If it is in another encoding, give --encoding"
                    yield file_index, "", 1, Remark(remark)
                for count, (line, value) in enumerate(rows):
                    if count % 64 == 0:
                        advance(raw.tell() - done)
                        done = raw.tell()
                    yield file_index, container, line, value
            advance(path.stat().st_size - done)
        except EOFError:
            yield file_index, "", line, cut_short()
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(
                f"{path}, line {line} or later: the gzip data is damaged ({error}). Download it again."
            ) from None
        except OSError as error:
            raise unreadable(path, error) from error

    def _converted(self, rows: Iterable[Row], convert: Callable[[Fields], T]) -> Iterator[T]:
        text_key = self.options.text_key
        for file_index, container, line, found in rows:
            if isinstance(found, Remark):
                self.skipped.remark(str(found), (file_index, line))
                continue
            is_unparsed = container.startswith("JSONL") and isinstance(found, str)
            for value in parse_json_line(found) if is_unparsed else [found]:
                try:
                    if isinstance(value, Exception):
                        raise value
                    fields = self.options.fields_of(value)
                    fields.place = file_index, line
                    record = convert(fields)
                except EmptyRecord as empty:
                    self.skipped.add(str(empty), file_index, line)
                except BadRecord as problem:
                    self._skip_or_stop(problem, file_index, line)
                else:
                    if file_index not in self.formats:
                        self.formats[file_index] = f"{convention(fields, text_key)} ({container})"
                    for remark in fields.all_remarks() if len(fields) > 1 or fields.remarks else ():
                        self.skipped.remark(remark, fields.place)
                    yield record

    def _skip_or_stop(self, problem: BadRecord, file_index: int, line: int) -> None:
        message = f"{self.files[file_index]}, line {line}: {problem}"
        message += "" if message.endswith("\n") else " "  # a flag to copy has a line to itself
        if not problem.skippable:
            raise InputError(f"{message}The file cannot be read past this point.") from None
        if not self.options.skip_bad_records:
            raise InputError(f"{message}To leave such records out, add --skip_bad_records.") from None
        self.skipped.add(problem.cause, file_index, line)
        self._first_problem = self._first_problem or message


def _in_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, chars = [], 0
    for row in rows:
        batch.append(row)
        chars += len(str(row[-1])) + 32
        if chars >= _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _convert_batch(
    files: Sequence[Path],
    options: ReadOptions,
    convert: Callable[[Fields], T],
    combine: Callable[[list[T]], U],
    rows: list[Row],
) -> tuple[list[U], dict[int, str], Tally, str]:
    reader = Reader(files, options)
    records = list(reader._converted(rows, convert))
    return [combine(records)] if records else [], reader.formats, reader.skipped, reader._first_problem


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror or error}. Check the file and its permissions.")
