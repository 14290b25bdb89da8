"""--dedup: which records are copies of an earlier one, exactly or nearly."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pocketmind.dataset.encoding import Encoder, Rendered
from pocketmind.dataset.prepare.corpus import Corpus, file_digests
from pocketmind.dataset.read.reader import Reader, ReadOptions
from pocketmind.errors import import_extra
from pocketmind.files import atomic_write
from pocketmind.model.chat import ChatFormat

DEDUP = ("off", "exact", "near")
SIMILAR = 0.6  # the fraction of their shingles (Jaccard's index) that near-copies share
_HASHES = 128  # in a signature. Two agree at each with that same probability
_ANSWER_HASHES = 16  # two questions on one passage are no copies: their answers must be half as alike too
_STOCK = 10  # prompts that hold a line, for it to count as a template's
_BATCH_BYTES = 1 << 20
_BLOCK = 2048  # pairs compared at once: few enough to stay in the processor's cache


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
    for band in signatures.view(np.uint64).T[: _HASHES // 4]:
        earlier = _first_equal(np.ascontiguousarray(band))
        candidates = np.flatnonzero(earlier < first)
        for block in np.split(candidates, range(_BLOCK, len(candidates), _BLOCK)):
            agree = signatures.take(block, 0) == signatures.take(earlier[block], 0)  # [pairs, hashes]
            whole, answers = agree[:, :_HASHES].sum(1, np.uint8), agree[:, _HASHES:].sum(1, np.uint8)
            alike = block[(whole >= SIMILAR * _HASHES) & (answers >= SIMILAR / 2 * _ANSWER_HASHES)]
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

        def records(progress: str) -> Iterator[Rendered]:
            return Reader(corpus.files, options).records(
                lambda f: encoder.render(f, options, chat_format), progress
            )

        def signatures(texts: Sequence[bytes], hashes: int) -> NDArray[np.uint16]:
            matrix = rensa.RMinHash.digest_matrix_from_flat_token_hashes(*_shingles(texts), hashes, 0)
            return np.array(matrix.to_rows(), np.uint32).astype("<u2")

        stock = set() if corpus.can_split else _stock_lines(records("Finding stock lines in"))
        with atomic_write(path) as file:
            for batch in _batches(_words(record, stock) for record in records("Finding near-copies in")):
                wholes, answers = zip(*batch, strict=True)
                parts = signatures(wholes, _HASHES), signatures(answers, _ANSWER_HASHES)
                file.write(np.hstack(parts).tobytes())
        with atomic_write(path.with_suffix(".sha256")) as file:
            file.write(_digest(path))
    return np.asarray(np.memmap(path, "<u2", mode="r")).reshape(len(corpus), _HASHES + _ANSWER_HASHES)


def _is_whole(path: Path) -> bool:
    checksum = path.with_suffix(".sha256")
    return path.exists() and checksum.exists() and checksum.read_bytes() == _digest(path)


def _digest(path: Path) -> bytes:
    return file_digests([path], path.with_suffix(".digests"))[0].encode()


def _asking_lines(record: Rendered) -> Iterator[str]:
    """Role names, a system prompt and tools would make any two short chats alike."""
    for content, carries_loss in record.sequences[0]:
        if isinstance(content, str) and not carries_loss and not content.startswith("system\n"):
            yield from content.removeprefix("user\n").removeprefix("assistant\n").split("\n")


def _stock_lines(records: Iterable[Rendered]) -> set[int]:
    """So would an instruction that many share."""
    counts = Counter(line for record in records for line in {*map(hash, _asking_lines(record))})
    return {line for line, count in counts.items() if count >= _STOCK}


def _words(record: Rendered, stock: set[int]) -> tuple[bytes, bytes]:
    """All that is its own, and its answers alone. A document has only the first."""
    asked = list(_asking_lines(record))
    learned = "".join(
        text for sequence in record.sequences for text, loss in sequence if loss and isinstance(text, str)
    )
    texts = "".join(line for line in asked if hash(line) not in stock) + learned, learned if asked else ""
    whole, answers = ("".join(text.casefold().split()).encode("utf-8", "replace").ljust(8) for text in texts)
    return whole, answers


def _batches(records: Iterable[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record[0]) + _HASHES
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _shingles(texts: Sequence[bytes]) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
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
