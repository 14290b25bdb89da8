"""Tokenize once: a corpus is kept under a name made of everything that its tokens depend on."""

import hashlib
import json
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from model.chat import ChatFormat
from model.errors import InputError, RunError
from model.files import atomic_write
from model.tokenizer import Tokenizer

from .corpus import CORPUS_VERSION, Corpus, write_corpus
from .encoding import DOCUMENTS, Encoded, Encoder, Rendered, encode_records, token_dtype
from .read.reader import DEFAULT_OPTIONS, Reader, ReadOptions, find_files, unreadable

_BATCH_CHARS = 1 << 17
_MAX_THREADS = 16  # one thread reads, and cannot feed more than these
_CLOCK_TICK_S = 2  # the coarsest file times in use, FAT's


def build_corpus(
    paths: Sequence[str],
    encoder: Encoder,
    tokenizer: Tokenizer,
    chat_format: ChatFormat,
    cache_dir: Path,
    options: ReadOptions = DEFAULT_OPTIONS,
    num_workers: int = 0,
) -> Corpus:
    """Open the cached tokens of these files, or make them with `num_workers` threads (0: one a core)."""
    files = find_files(paths)
    identities = [_identity(file) for file in files]
    recipe = [
        CORPUS_VERSION,
        _content_digests(files, identities, cache_dir),
        [file.suffixes[-2:] for file in files],  # the name settles a few doubtful formats
        [tokenizer.fingerprint, tokenizer.start_id, tokenizer.end_id],
        None if encoder == DOCUMENTS else asdict(chat_format),
        asdict(options),
    ]
    folder = cache_dir / f"{encoder.name}-{hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:20]}"

    corpus = _open(folder, files)
    if corpus is None:
        with _building(folder) as partial:
            if _open(folder, files) is None:  # or another process built it while we waited
                reader = Reader(files, options)
                records = reader.records(lambda f: encoder.render(f, options, chat_format), "Tokenizing")
                batches = _encode_in_threads(tokenizer, records, num_workers)
                write_corpus(partial, batches, encoder, reader, token_dtype(tokenizer))
                for file, identity in zip(files, identities, strict=True):
                    if _identity(file) != identity:
                        raise InputError(f"{file} changed while it was read. Wait until it is complete.")
                shutil.rmtree(folder, ignore_errors=True)  # a damaged one
                partial.rename(folder)
        corpus = Corpus(folder, files)
    for line in corpus.skipped.describe(files):
        print(line, file=sys.stderr, flush=True)
    return corpus


def _open(folder: Path, files: list[Path]) -> Corpus | None:
    try:
        return Corpus(folder, files)
    except (OSError, ValueError, KeyError, TypeError):
        return None


@contextmanager
def _building(folder: Path) -> Iterator[Path]:
    """Wait to be the only builder of `folder`, and yield an empty folder that can be renamed to it."""
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The system frees a killed process's lock, so a partial folder whose lock is free is a leftover.
        for leftover in folder.parent.glob("*.partial"):
            with suppress(Timeout), FileLock(leftover.with_suffix(".lock"), timeout=0):
                shutil.rmtree(leftover, ignore_errors=True)
        with FileLock(folder.with_suffix(".lock")):
            partial.mkdir(exist_ok=True)
            try:
                yield partial
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise RunError(
            f"Could not write the token cache in {folder.parent}: {error.strerror or error}. It needs about "
            "as much space as the data. Free some, or choose another --out_dir, and run the command again."
        ) from error


def _encode_in_threads(tokenizer: Tokenizer, records: Iterable[Rendered], threads: int) -> Iterator[Encoded]:
    """Encode in order. The library lets go of Python's lock as it works, so threads fill the cores."""
    threads = min(threads or usable_cores(), _MAX_THREADS)
    pending: deque[Future[Encoded]] = deque()
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its own pool would ignore --num_workers
    try:
        with ThreadPoolExecutor(threads) as pool:
            for batch in _batches(records):
                pending.append(pool.submit(encode_records, tokenizer, batch))
                if len(pending) > 2 * threads:  # reading waits for encoding, so memory stays flat
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        if before is None:
            os.environ.pop("TOKENIZERS_PARALLELISM", None)
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = before


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _batches(records: Iterable[Rendered]) -> Iterator[list[Rendered]]:
    batch: list[Rendered] = []
    chars = 0
    for record in records:
        batch.append(record)
        for sequence in record.sequences:
            chars += sum([len(content) for content, _ in sequence if isinstance(content, str)]) + 32
        if chars >= _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _identity(file: Path) -> list[int]:
    """What any write to a file changes, even one that puts its date back."""
    stat = file.stat()
    return [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


def _content_digests(files: list[Path], identities: list[list[int]], cache_dir: Path) -> list[str]:
    """Hash each file, unless it is untouched since it was last hashed: a gigabyte takes a second or more."""
    notes_path = cache_dir / f"digests-v{CORPUS_VERSION}.json"
    notes: dict[str, str] = {}
    with suppress(OSError, ValueError, TypeError):
        notes = dict(json.loads(notes_path.read_text(encoding="utf-8")))
    known, digests = len(notes), []
    for file, identity in zip(files, identities, strict=True):
        key = f"{file.resolve()} {identity}"
        # A file written just now could be written again within the same tick of the clock.
        settled = time.time() - max(identity[2:]) / 1e9 > _CLOCK_TICK_S
        digests.append(notes.get(key) or _hash_file(file))
        if settled:
            notes[key] = digests[-1]
    if len(notes) > known:
        with suppress(RunError, OSError), atomic_write(notes_path) as out:  # the notes only save time
            out.write(json.dumps(notes).encode())
    return digests


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise unreadable(path, error) from error
    return digest.hexdigest()
