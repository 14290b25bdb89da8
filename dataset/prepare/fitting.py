"""A corpus fitted to a length. Only positions are computed: no token is copied."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pocketmind.dataset.prepare.corpus import Corpus, combined_fingerprint
from pocketmind.errors import InputError
from pocketmind.model.tokenizer import Tokenizer

OVERLONG = ("split", "truncate", "drop")
_RECORDS_MEASURED = 30_000
_MOST_DROPPED = 0.2  # of the records, before a warning
# MiniMind's tokenizers, and ours trained on both languages, give 2.6 to 4.1 bytes a token on Chinese and
# English, and over 2.1 on tool schemas. One that never saw the language gives 1.0 to 1.8.
_FEWEST_BYTES_PER_TOKEN = 1.8
_SAMPLES_MEASURED = 256


@dataclass(frozen=True, eq=False)
class FittedCorpus:
    """Sample i is record `records[i]` from token `offsets[i]` on, for at most max_seq_len + 1 tokens."""

    corpus: Corpus
    max_seq_len: int
    records: NDArray[np.int32]  # [samples]
    offsets: NDArray[np.int32]  # [samples]
    changes: tuple[str, ...] = ()  # what fitting cut or dropped, in words
    drop_warning: str | None = None  # if it dropped so much that the length is probably a mistake
    copies: int | None = None  # the records that --dedup removed

    def __len__(self) -> int:
        return len(self.records)

    @property
    def sequences_per_sample(self) -> int:
        return self.corpus.sequences_per_sample

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """[samples] input positions, over all of a sample's sequences. A last token is only predicted."""
        remaining = self.corpus.lengths[self.records] - self.offsets[:, None] - 1
        lengths: NDArray[np.int64] = remaining.clip(max=self.max_seq_len).sum(axis=1, dtype=np.int64)
        return lengths

    @property
    def epoch_lengths(self) -> NDArray[np.int64]:
        return self.lengths

    @property
    def files(self) -> list[Path]:
        return self.corpus.files

    @property
    def fingerprint(self) -> str:
        """After --dedup it also covers which records are left."""
        if self.copies is None:
            return self.corpus.fingerprint
        return combined_fingerprint([self.corpus.fingerprint, hashlib.sha256(self.records.data).hexdigest()])

    def longest_sequence(self) -> int:
        return min(self.max_seq_len, int(self.corpus.lengths[self.records].max()) - 1)

    def record_of(self, index: int) -> tuple[Corpus, int]:
        return self.corpus, int(self.records[index])

    def __getitem__(self, index: int) -> list[tuple[NDArray[np.int64], NDArray[np.bool_]]]:
        """For each sequence, its ids [length] and whether each is predicted [length]."""
        corpus, record, offset = self.corpus, self.records[index], int(self.offsets[index])
        sequences = []
        for start, length in zip(
            corpus.starts[record].tolist(), corpus.lengths[record].tolist(), strict=True
        ):
            span = slice(start + offset, start + min(length, offset + self.max_seq_len + 1))
            supervised = corpus.supervised[span].copy()
            supervised[0] = False  # the piece before predicted it
            sequences.append((corpus.tokens[span].astype(np.int64), supervised))
        return sequences

    def take(self, indices: Sequence[int] | NDArray[Any]) -> "FittedCorpus":
        """The samples at these positions, or where this mask is true."""
        chosen = np.asarray(indices) if len(indices) else np.zeros(0, dtype=np.int64)
        return replace(self, records=self.records[chosen], offsets=self.offsets[chosen])

    def record_count(self) -> int:
        return int(np.count_nonzero(self.offsets == 0))

    def token_count(self) -> int:
        """Markers included. The token that two pieces share counts once."""
        return int(self.lengths.sum()) + self.record_count() * self.sequences_per_sample

    def summary(self) -> str:
        counts = f"{self.record_count():,} records, {len(self):,} samples, {self.token_count():,} tokens"
        skipped = [f"{count:,} skipped: {cause}" for cause, count in self.corpus.skipped.counts.items()]
        notes = "; ".join([*skipped, *self.changes])
        return f"{counts}\nOf the records read, {notes}" if notes else counts

    def bytes_per_token(self, tokenizer: Tokenizer) -> float:
        """Markers aside. From samples spread over the data, so a huge corpus costs no more."""
        chosen = np.linspace(0, len(self) - 1, min(len(self), _SAMPLES_MEASURED), dtype=int)
        sizes = tokenizer.token_bytes()[np.concatenate([ids for i in chosen for ids, _ in self[i]])]
        return float(sizes.sum() / max(1, np.count_nonzero(sizes)))

    def warnings(self, tokenizer: Tokenizer) -> list[str]:
        """What would make a run on this data poor without making it fail, each with its remedy."""
        found = [self.drop_warning] if self.drop_warning else []
        if len(self) and (measured := self.bytes_per_token(tokenizer)) < _FEWEST_BYTES_PER_TOKEN:
            found.append(
                f"WARNING: the tokenizer suits {_named(self.corpus)} badly: {measured:.1f} bytes per token, "
                "where 3 to 4 is usual, so training is slower and less text fits in a sample. Train a "
                "tokenizer on this data too (trainer/train_tokenizer.py --data_path ... --out_dir NEW), "
                "and pretrain with it: weights work only with the tokenizer that they were trained with."
            )
        return found


def fit_samples(
    corpus: Corpus, max_seq_len: int, overlong: str, among: NDArray[np.bool_] | None = None
) -> FittedCorpus:
    """Make every sequence fit max_seq_len input positions, by splitting, truncating or dropping.

    `among` [records] is what --dedup has left.
    """
    if overlong not in OVERLONG:
        raise InputError(f"--overlong must be one of {', '.join(OVERLONG)}, not {overlong!r}.")
    if overlong == "split" and not corpus.can_split:
        raise InputError(
            f"--overlong split does not suit {corpus.kind}: a piece would hold an answer without its "
            "question. Use truncate or drop, or raise --max_seq_len."
        )
    if not 1 <= max_seq_len < 2**31 - 1:
        raise InputError(f"--max_seq_len must be a positive number of tokens, not {max_seq_len}.")
    positions = corpus.lengths.max(axis=1) - 1  # [records]
    too_long = positions > max_seq_len
    needed = positions if overlong == "drop" else corpus.needed - 1
    copies = None if among is None else len(corpus) - int(np.count_nonzero(among))
    kept = (needed <= max_seq_len) & (True if among is None else among)
    if not kept.any():
        what = (
            "is too long" if overlong == "drop" else "is cut before its answer, so nothing could be learned"
        )
        raise InputError(
            f"At --max_seq_len {max_seq_len} every record of {corpus.files[0]} {what}. "
            f"Use --max_seq_len {_length_for(positions)}, which holds 95% of them whole."
        )

    records = np.flatnonzero(kept).astype(np.int32)
    offsets = np.zeros(len(records), dtype=np.int32)
    dropped, changed = len(corpus) - len(records) - (copies or 0), int(np.count_nonzero(too_long & kept))
    changes, drop_warning = [f"{copies:,} were copies, and are removed"] if copies else [], None
    if overlong == "split" and changed:
        # Neighbouring pieces share one token: the last target of one is the first input of the next.
        pieces = -(-positions // max_seq_len) * kept  # [records]
        records = np.repeat(records, pieces[kept])
        first_piece = (pieces.cumsum() - pieces).astype(np.int32)
        offsets = (np.arange(len(records), dtype=np.int32) - first_piece[records]) * np.int32(max_seq_len)
        changes.append(
            f"{changed:,} longer than {max_seq_len} were split into {pieces[too_long].sum():,} pieces"
        )
    elif changed:
        lost = (corpus.lengths[too_long & kept] - 1 - max_seq_len).clip(min=0).sum(dtype=np.int64)
        changes.append(f"{changed:,} were truncated to {max_seq_len}, losing {lost:,} tokens")
    if dropped:
        why = f"longer than {max_seq_len}" if overlong == "drop" else f"no answer within {max_seq_len} tokens"
        changes.append(f"{dropped:,} were dropped ({why})")
        if dropped / len(corpus) > _MOST_DROPPED:
            drop_warning = (
                f"WARNING: {dropped:,} of the {len(corpus):,} records of {_named(corpus)} "
                f"({dropped / len(corpus):.0%}) were dropped: {why}. To keep them, use --max_seq_len "
                f"{_length_for(positions[needed > max_seq_len])}, which holds at least 95% of them whole."
            )
    if overlong == "split" and max_seq_len == 1:  # only so short a piece can be just the next start marker
        has_target = corpus.supervised[corpus.starts[records, 0] + offsets + 1]
        records, offsets = records[has_target], offsets[has_target]
    return FittedCorpus(corpus, max_seq_len, records, offsets, tuple(changes), drop_warning, copies)


def _length_for(positions: NDArray[Any]) -> int:
    """A round length that holds 95% of these records whole. The very longest should not decide it."""
    return -(-int(np.quantile(positions, 0.95, method="higher")) // 64) * 64


def _named(corpus: Corpus) -> str:
    return str(corpus.files[0]) + (" and the other files" if len(corpus.files) > 1 else "")


def length_for_answers(corpora: Sequence[Corpus], overlong: str) -> int:
    """A round length that keeps 99% of the tokens that carry loss. Large files are judged by a part."""
    needed = np.zeros(1)  # [length] how many of those tokens need a sequence so long
    for corpus in corpora:
        stride = -(-len(corpus) // _RECORDS_MEASURED)
        spans = zip(corpus.starts[::stride].flat, corpus.lengths[::stride].flat, strict=True)
        for start, length in spans:
            carries_loss = corpus.supervised[start : start + length] * stride
            needed = np.pad(needed, (0, length - len(needed))) if length > len(needed) else needed
            if overlong == "drop":  # then they all need the whole record to fit
                needed[length - 1] += carries_loss.sum()
            else:
                needed[:length] += carries_loss
    return -(-int(np.searchsorted(needed.cumsum(), 0.99 * needed.sum())) // 64) * 64
