"""What a run would train on, as numbers: the facts behind scripts/inspect_data.py."""

from itertools import groupby
from typing import Any

import numpy as np

from model.tokenizer import Tokenizer

from .fitting import FittedCorpus

_BLOCK = 1 << 16  # records at a time, so that memory stays flat


def describe(samples: FittedCorpus, training: FittedCorpus, validation: FittedCorpus) -> dict[str, Any]:
    """Counts for `samples`, which are all of the data. Token counts are those after fitting to the length."""
    corpus = samples.corpus
    positions = corpus.lengths.max(axis=1) - 1  # [records]
    overlong = int(np.count_nonzero(positions > samples.max_seq_len))
    tokens = samples.token_count()
    supervised = supervised_tokens(samples)
    held_out = validation.corpus.split_hash[validation.records[validation.offsets == 0]]
    return {
        "kind": corpus.kind,
        "formats": {str(path): name for path, name in corpus.formats.items()},
        "records": len(corpus),
        "skipped": corpus.skipped.total,
        "skipped_by_cause": corpus.skipped.counts,
        "samples": len(samples),
        "tokens": tokens,
        "supervised_tokens": supervised,
        "supervised_share": supervised / tokens,
        "max_seq_len": samples.max_seq_len,
        "overlong_records": overlong,
        "overlong_share": overlong / len(corpus),
        "dropped_records": len(corpus) - samples.record_count(),
        "lost_tokens": len(corpus.tokens) - tokens,
        "median_length": int(np.median(positions)),
        "longest": int(positions.max()),
        "histogram": _histogram(positions),
        "duplicates": len(corpus) - len(np.unique(corpus.content_hash)),
        "validation_records": len(held_out),
        "validation_overlap": int(np.isin(held_out, corpus.split_hash[training.records]).sum()),
    }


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


def examples(samples: FittedCorpus, tokenizer: Tokenizer, count: int) -> list[list[list[dict[str, Any]]]]:
    """Samples from across the data. Each of their sequences is a list of texts that carry loss or do not."""
    shown = []
    for index in np.linspace(0, len(samples) - 1, min(count, len(samples)), dtype=int):
        sequences = []
        for ids, supervised in samples[index]:
            runs = groupby(zip(ids.tolist(), supervised.tolist(), strict=True), key=lambda pair: pair[1])
            sequences.append(
                [{"text": tokenizer.decode(i for i, _ in run), "supervised": flag} for flag, run in runs]
            )
        shown.append(sequences)
    return shown
