"""--dedup: which records are copies of an earlier one, exactly or nearly."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model.chat import ChatFormat
from model.errors import import_extra
from model.files import atomic_write

from .corpus import Corpus
from .digests import file_digests
from .encoding import Encoder, Rendered
from .read.reader import Reader, ReadOptions

DEDUP = ("off", "exact", "near")
SIMILAR = 0.6  # the fraction of their shingles (Jaccard's index) that near-copies share
_HASHES = 128  # in a signature. Two agree at each with that same probability
_BATCH_BYTES = 1 << 20
_BLOCK = 1 << 16  # pairs compared at once


def first_copies(
    corpora: Sequence[Corpus], signatures: Sequence[NDArray[np.uint16]] = ()
) -> NDArray[np.int64]:
    """Numbering the records of all the corpora in turn: for each, the first of its group of copies."""
    first = _first_equal(np.concatenate([corpus.loose_hash for corpus in corpora]))
    if signatures:
        _join_near_copies(first, np.concatenate(signatures) if len(signatures) > 1 else signatures[0])
    while (first != first[first]).any():  # a copy of a copy
        first = first[first]
    return first


def _join_near_copies(first: NDArray[np.int64], signatures: NDArray[np.uint16]) -> None:
    """Comparing every pair would never end. But near-copies almost surely agree on some band of four hashes,
    which sorting finds, and only those are compared in full."""
    for band in signatures.view(np.uint64).T:
        earlier = _first_equal(np.ascontiguousarray(band))
        candidates = np.flatnonzero(earlier < first)
        for block in np.split(candidates, range(_BLOCK, len(candidates), _BLOCK)):
            alike = block[(signatures[block] == signatures[earlier[block]]).mean(1) >= SIMILAR]
            first[alike] = earlier[alike]


def _first_equal(values: NDArray[Any]) -> NDArray[np.int64]:
    _, firsts, group = np.unique(values, return_index=True, return_inverse=True)
    return firsts[group].astype(np.int64)


def minhash(
    corpus: Corpus, encoder: Encoder, options: ReadOptions, chat_format: ChatFormat
) -> NDArray[np.uint16]:
    """[records, hashes]. The low 16 bits of each are enough, and are kept beside the corpus's tokens."""
    rensa = import_extra("rensa", "--dedup near")
    path = corpus.folder / f"minhash-{rensa.RMinHash.ALGORITHM_VERSION}.bin"
    if not _is_whole(path):
        records = Reader(corpus.files, options).records(
            lambda fields: _words(encoder.render(fields, options, chat_format)), "Finding near-copies in"
        )
        with atomic_write(path) as file:
            for batch in _batches(records):
                matrix = rensa.RMinHash.digest_matrix_from_flat_token_hashes(*_shingles(batch), _HASHES, 0)
                file.write(np.array(matrix.to_rows(), np.uint32).astype("<u2").tobytes())
        with atomic_write(path.with_suffix(".sha256")) as file:
            file.write(_digest(path))
    return np.asarray(np.memmap(path, "<u2", mode="r")).reshape(len(corpus), _HASHES)


def _is_whole(path: Path) -> bool:
    checksum = path.with_suffix(".sha256")
    return path.exists() and checksum.exists() and checksum.read_bytes() == _digest(path)


def _digest(path: Path) -> bytes:
    return file_digests([path], path.with_suffix(".digests"))[0].encode()


def _words(record: Rendered) -> bytes:
    """What its author wrote. Role names, a system prompt and tools would make any two short chats alike."""
    texts = [
        content if carries_loss else content.removeprefix("user\n").removeprefix("assistant\n")
        for sequence in record.sequences
        for content, carries_loss in sequence
        if isinstance(content, str) and (carries_loss or not content.startswith("system\n"))
    ]
    return "".join("".join(texts).casefold().split()).encode("utf-8", "replace").ljust(8)


def _batches(texts: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _shingles(texts: list[bytes]) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """The eight bytes from each character on: about three Chinese characters, or eight letters.

    So no language has to be cut into words. Returns them end to end, and where each text's begin.
    """
    data, ends = b"".join(texts), np.cumsum([len(text) for text in texts])
    is_start = np.frombuffer(data, np.uint8) & 0xC0 != 0x80  # UTF-8's other bytes are 10xxxxxx
    is_start[ends[:, None] - np.arange(1, 8)] = False  # these would run into the next text
    starts = np.flatnonzero(is_start)
    windows: NDArray[np.uint64] = np.ndarray(len(data) - 7, "<u8", data, strides=1)[starts]
    windows *= np.uint64(0x9E3779B97F4A7C15)  # the library expects hashes: every bit must be mixed in
    windows ^= windows >> np.uint64(32)
    return windows, np.searchsorted(starts, [0, *ends]).astype(np.uint64)
