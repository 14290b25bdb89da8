"""The held-out split. It goes by content, so neither the seed nor the order in a file matters.

A conversation goes by a hash of its first question, and is held out if that is among the lowest `fraction` of
all possible hashes. So it is on the same side in every stage, whatever else the stage's files hold.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pocketmind.dataset.fitting import FittedCorpus
from pocketmind.errors import InputError

SPLIT_VERSION = 2  # a run stores it. Under 1, a record went by all of its text, as a plain document does
_SAMPLES_PER_RECORD = 4


def hold_out(
    samples: FittedCorpus, fraction: float = 0.02, at_most: int = 512, version: int = SPLIT_VERSION
) -> tuple[FittedCorpus, FittedCorpus]:
    """Split into (train, validation). Validation has one record at least, and `at_most`."""
    if not 0 <= fraction < 1:
        raise InputError(f"The held-out fraction must be at least 0 and under 1, not {fraction}.")
    questions = samples.corpus.question_hash[samples.records] * (version > 1)  # [samples]
    hashes = np.where(questions > 0, questions, samples.corpus.split_hash[samples.records])
    wanted, is_start = max(1, round(fraction * samples.record_count())), samples.offsets == 0
    reserved = held = np.zeros(len(samples), dtype=bool)
    if fraction > 0 and at_most > 0 and len(samples) and hashes.min() != hashes.max():
        if questions.any():
            reserved = (hashes < fraction * 2.0**64) & (hashes != hashes.max())
            groups, sizes = np.unique(hashes[reserved & is_start], return_counts=True)
            reserved &= np.isin(hashes, groups[sizes <= wanted])  # not a greeting that most chats open with
            wanted = max(1, int(np.count_nonzero(reserved & is_start)))
        among = reserved if reserved.any() else np.ones(len(samples), dtype=bool)
        held = _lowest(hashes, among, is_start, min(at_most, wanted), _SAMPLES_PER_RECORD * at_most)
    # Questions past `at_most` are not used here. But a stage with a smaller file may validate on them.
    train = samples.take(~held & ~(reserved & (questions > 0)))
    return train, replace(samples.take(held), changes=(), drop_warning=None)


def _lowest(
    hashes: NDArray[np.uint64],
    among: NDArray[np.bool_],
    is_start: NDArray[np.bool_],
    records: int,
    samples: int,
) -> NDArray[np.bool_]:
    """The samples of the lowest hashes, within both limits: a book makes many. Equal ones stay together."""
    rank = min(int(np.count_nonzero(among)) - 1, 64 * records)  # higher ones need no sorting
    candidates = np.flatnonzero(among & (hashes <= np.partition(hashes[among], rank)[rank]))
    groups, group_of, sizes = np.unique(hashes[candidates], return_inverse=True, return_counts=True)
    copies = np.bincount(group_of[is_start[candidates]], minlength=len(groups))
    chosen = []
    for group in np.flatnonzero(groups != hashes.max()):  # something is always left to train on
        if copies[group] <= records and sizes[group] <= samples:
            chosen.append(group)
            records, samples = records - copies[group], samples - sizes[group]
        if not records:
            break
    held = np.zeros(len(hashes), dtype=bool)
    held[candidates[np.isin(group_of, chosen or [sizes.argmin()])]] = True
    return held
