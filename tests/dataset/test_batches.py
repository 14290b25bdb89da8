import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketmind.dataset.batches import FileSource, Sample, collate_fn
from pocketmind.model import InputError
from pocketmind.trainer.distributed.processes import Processes


class Lengths:
    """All that choosing a step's samples needs of a corpus."""

    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)


def source_of(lengths, *args, **options):
    return FileSource(Lengths(lengths), Lengths([]), *args, **options)


def make_samples(lengths):
    draw = np.random.default_rng(0)
    return [
        Sample(i, [(draw.integers(1, 99, n + 1), draw.random(n + 1) < 0.6)]) for i, n in enumerate(lengths)
    ]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 300), max_size=40), st.integers(1, 2000), st.none() | st.integers(1, 9))
def test_collation_keeps_every_target_and_every_limit(lengths, budget, most):
    samples = make_samples(lengths)
    batches = collate_fn(samples, budget, most)
    assert sorted(i for batch in batches for i in batch.sample_ids) == list(range(len(samples)))
    assert sum(batch.filler for batch in batches) <= 0.032 * sum(lengths)
    for batch in batches:
        assert len(batch.tokens) <= budget or len(batch.lengths) == 1
        assert len(batch.lengths) <= (most or 40) and batch.lengths == sorted(batch.lengths, reverse=True)
        assert len(batch.layout.positions) == len(batch.tokens) == batch.layout.starts[-1]
        owners = np.repeat(range(len(batch.lengths)), batch.n_targets)
        found = list(zip(owners, batch.tokens[batch.scored], batch.targets, strict=True))
        sequences = [samples[i].sequences[0] for i in batch.sample_ids]
        assert found == [
            (n, ids[t - 1], ids[t])
            for n, (ids, flags) in enumerate(sequences)
            for t in range(1, len(ids))
            if flags[t]
        ]


@pytest.mark.parametrize("budget", [4096, 16384])
def test_a_runs_micro_batches_come_in_a_few_shapes(budget):
    draw, shapes = np.random.default_rng(0), set()
    for _ in range(40):
        lengths = draw.lognormal(5.4, 0.5, 256).clip(8, 512).astype(int).tolist()
        batches = collate_fn(make_samples(lengths), budget)
        shapes |= {(len(b.tokens), len(b.layout.starts), b.layout.longest) for b in batches}
    assert len(shapes) == len({size for size, _, _ in shapes}) <= 12


def test_each_epoch_is_its_own_shuffle_of_everything_in_any_order_of_asking():
    steps = source_of(np.ones(100), 16, seed=1)
    epochs = [[i for step in range(first, first + 7) for i in steps.indices(step)] for first in (1, 8)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(100)) and epochs[0] != epochs[1]
    assert source_of(np.ones(100), 16, seed=1).indices(9) == epochs[1][16:32]
    assert source_of(np.ones(100), 16, seed=2).indices(1) != epochs[0][:16]
    assert min(epochs[0][:16]) < 50 <= max(epochs[0][:16])  # both halves of a concatenated file


def test_drop_last():
    steps = source_of(np.ones(100), 16, seed=1, drop_last=True)
    assert (steps.steps_per_epoch, len(steps.indices(6))) == (6, 16)
    with pytest.raises(InputError, match="drop all 10"):
        source_of(np.ones(10), 16, seed=1, drop_last=True)


def test_the_curriculum_orders_the_first_epoch_only():
    lengths = np.random.default_rng(0).permutation(64)
    steps = source_of(lengths, 32, seed=1, curriculum=True)
    assert lengths[steps.indices(1) + steps.indices(2)].tolist() == list(range(64))
    assert lengths[steps.indices(3)].max() > 32


def test_processes_get_about_as_many_tokens():
    samples = make_samples([500, 20, 30, 250, 240, 10, 45])
    parts = [Processes(None, rank, 2).my_part(samples) for rank in (0, 1)]
    assert sorted(sum(sample.length for sample in part) for part in parts) == [545, 550]
