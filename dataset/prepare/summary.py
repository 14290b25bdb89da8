"""What a run would train on, as numbers: the facts behind scripts/inspect_data.py."""

from collections import Counter
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pocketmind.dataset.prepare.corpus import Corpus
from pocketmind.dataset.prepare.dedup import first_copies
from pocketmind.dataset.prepare.fitting import FittedCorpus
from pocketmind.dataset.prepare.mixing import Mixture, Samples
from pocketmind.dataset.prepare.preparing import Prepared, leaks, parts_of
from pocketmind.model.tokenizer import Tokenizer

_SHOWN = 5
_BLOCK = 1 << 16  # records at a time, so that memory stays flat


def describe(data: Prepared) -> dict[str, Any]:
    """Token counts are those after --dedup and after fitting to the length, the held-out part included."""
    whole, corpora = data.whole, [part.corpus for part in data.whole]
    first = first_copies(corpora) if data.first_copies is None else data.first_copies
    is_first = first == np.arange(len(first))
    left = slice(None) if data.first_copies is None else is_first
    lengths = np.concatenate([corpus.lengths for corpus in corpora])[left]
    positions = lengths.max(axis=1) - 1  # [records]
    overlong = int(np.count_nonzero(positions > whole[0].max_seq_len))
    tokens, supervised = sum(part.token_count() for part in whole), sum(map(supervised_tokens, whole))
    skipped = sum((Counter(corpus.skipped.counts) for corpus in corpora), Counter[str]())
    given = [part for part in parts_of(data.validation) if part.corpus not in corpora]  # by --val_path
    overlap = sum(leaks(Mixture(whole, (), ()), part)[0] for part in given)
    return {
        "kind": corpora[0].kind,
        "formats": {str(path): name for corpus in corpora for path, name in corpus.formats.items()},
        "records": len(positions),
        "skipped": skipped.total(),
        "skipped_by_cause": skipped,
        "samples": sum(map(len, whole)),
        "tokens": tokens,
        "supervised_tokens": supervised,
        "supervised_share": supervised / tokens,
        "max_seq_len": whole[0].max_seq_len,
        "overlong_records": overlong,
        "overlong_share": overlong / len(positions),
        "dropped_records": len(positions) - sum(part.record_count() for part in whole),
        "lost_tokens": int(lengths.sum()) - tokens,
        "median_length": int(np.median(positions)),
        "longest": int(positions.max()),
        "histogram": _histogram(positions),
        "duplicates": int(np.count_nonzero(~is_first)),
        "largest_groups": _largest_groups(corpora, first),
        "validation_records": sum(part.record_count() for part in parts_of(data.validation)),
        "validation_overlap": overlap,
    }


def _largest_groups(corpora: list[Corpus], first: NDArray[np.int64]) -> list[dict[str, Any]]:
    """Of copies, each with the places of its first few."""
    starts, sizes = np.cumsum([0, *map(len, corpora)]), np.bincount(first[first >= 0], minlength=1)

    def place(record: int) -> str:
        number = int(np.searchsorted(starts, record, side="right")) - 1
        return corpora[number].place(record - starts[number])

    return [
        {"records": int(sizes[group]), "places": list(map(place, np.flatnonzero(first == group)[:_SHOWN]))}
        for group in np.argsort(-sizes, kind="stable")[:_SHOWN]
        if sizes[group] > 1
    ]


def supervised_tokens(samples: FittedCorpus) -> int:
    corpus, total = samples.corpus, 0
    for first in range(0, len(samples), _BLOCK):
        records, offsets = (
            samples.records[first : first + _BLOCK],
            samples.offsets[first : first + _BLOCK, None],
        )
        starts = corpus.starts[records] + offsets + 1  # a sample's first token is never predicted
        ends = starts + (corpus.lengths[records] - offsets - 1).clip(max=samples.max_seq_len)
        for start, end in zip(starts.ravel().tolist(), ends.ravel().tolist(), strict=True):
            total += int(np.count_nonzero(corpus.supervised[start:end]))
    return total


def _histogram(positions: Any) -> list[dict[str, int]]:
    """Records by length, in bins that double."""
    shortest, longest = (max(4, (int(n) - 1).bit_length()) for n in (positions.min(), positions.max()))
    limits = [2**power for power in range(shortest, longest + 1)]
    counts = np.diff([np.count_nonzero(positions <= limit) for limit in limits], prepend=0)
    return [{"up_to": limit, "records": int(count)} for limit, count in zip(limits, counts, strict=True)]


def spread(samples: Samples, count: int) -> list[int]:
    """The numbers of some samples from across the data."""
    return [int(index) for index in np.linspace(0, len(samples) - 1, min(count, len(samples)))]


def examples(samples: Samples, tokenizer: Tokenizer, count: int) -> list[list[list[dict[str, Any]]]]:
    """Each sequence of a sample is a list of texts that carry loss or do not."""
    shown = []
    for index in spread(samples, count):
        sequences = []
        for ids, supervised in samples[index]:
            runs = groupby(zip(ids.tolist(), supervised.tolist(), strict=True), key=lambda pair: pair[1])
            sequences.append(
                [{"text": tokenizer.decode(i for i, _ in run), "supervised": flag} for flag, run in runs]
            )
        shown.append(sequences)
    return shown
