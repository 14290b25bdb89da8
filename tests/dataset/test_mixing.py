"""--data_weights."""

import random
from collections import Counter

import numpy as np
import pytest

from pocketmind.dataset.bpe import learn_tokenizer
from pocketmind.dataset.prepare.fitting import fit_samples
from pocketmind.dataset.prepare.mixed_source import MixedSource
from pocketmind.dataset.prepare.mixing import Mixture
from pocketmind.errors import InputError
from tests.dataset.corpora import corpus_of
from tests.helpers import read_jsonl, write_jsonl
from tests.trainer.interference import assert_identical, stop_at


@pytest.mark.parametrize("seed", range(5))
def test_shares_hold_throughout_and_a_step_follows_from_its_number(tmp_path, seed):
    draw, parts = random.Random(seed), []
    for number, longest in enumerate((200, 20, 60)):
        records = ["x " * draw.randint(1, longest) for _ in range(draw.choice((3, 40, 400)))]
        parts.append(fit_samples(corpus_of(write_jsonl(tmp_path / f"{number}.jsonl", records)), 128, "split"))
    mixture = Mixture(parts, "abc", [draw.uniform(0.5, 6) for _ in parts])
    steps = [MixedSource(mixture, mixture, 8, seed, 0).indices(step) for step in range(1, 4)]
    source = MixedSource(mixture, mixture, 8, seed, 0)
    order = [source.indices(step) for step in range(1, 301)]
    assert order[:3] == steps and MixedSource(mixture, mixture, 8, seed, 0).indices(300) == order[-1]
    assert source.indices(2) == order[1] and {*map(len, order)} == {8}

    seen = np.concatenate(order)
    owner = np.searchsorted(mixture.starts, seen, side="right") - 1
    for number, share in enumerate(mixture.shares):
        own = np.cumsum(mixture.lengths[seen] * (owner == number))
        assert np.abs(own - share * np.cumsum(mixture.lengths[seen])).max() <= 128  # one sample, at any point
        times = Counter(seen[owner == number])
        assert max(times.values()) - min(times[i] for i in range(*mixture.starts[number : number + 2])) <= 1


def source_of(lengths, weights):
    parts = [np.rec.fromarrays([each], names="lengths") for each in lengths]
    mixture = Mixture(parts, "abc", weights)
    return MixedSource(mixture, mixture, 64, 5, 1)


def test_the_order_is_that_of_merging_whole_streams_as_stored_runs_did():
    draw = np.random.RandomState(0)
    lengths = [draw.randint(1, 2000, count) for count in (900, 3, 50)]
    source, due = source_of(lengths, [6, 1, 3]), []
    for number, (own, share) in enumerate(zip(lengths, (0.6, 0.1, 0.3), strict=True)):
        tokens, its_pass = 0, 0
        while tokens < share * 4e6:
            for index in np.random.RandomState([5, its_pass, 1, number]).permutation(len(own)):
                due.append(((tokens + own[index] / 2) / share, source.train.starts[number] + index))
                tokens += own[index]
            its_pass += 1
    expected = [index for _, index in sorted(due)][: 50 * 64]
    assert [index for step in range(1, 51) for index in source.indices(step)] == expected
    assert source.steps_per_epoch == -(-sum(time < sum(map(sum, lengths)) for time, _ in due) // 64)


def test_a_tiny_source_is_shuffled_only_for_the_steps_that_are_taken():
    source = source_of([np.full(10**5, 10**3), np.array([7, 9])], [9, 1])
    source.indices(1), source.indices(source.steps_per_epoch)
    assert source._streams[1].shuffled.cache_info().misses < 5000  # of an epoch's 625,000 passes


@pytest.fixture
def halves(toy, tmp_path):
    def split(stage):
        records = read_jsonl({"pretrain": toy.text, "dpo": toy.pairs}.get(stage, toy.chats))
        return [
            write_jsonl(tmp_path / f"{n}.jsonl", part)
            for n, part in enumerate((records[:34], records[34:40]))
        ]

    return split


@pytest.mark.parametrize("stage", ["pretrain", "dpo", "grpo"])
def test_a_mixed_run_reports_each_source_and_resumes_exactly(train, halves, capsys, stage):
    flags = ["--data_path", *halves(stage), "--data_weights", 1, 9, "--max_steps", 7]
    whole = train(stage, "a", *flags)
    said = capsys.readouterr().err
    assert "a share of 90.0%" in said and "1.jsonl will be seen" in said and "0.jsonl will be" not in said
    name, last = (
        "val_reward" if stage == "grpo" else "val_loss",
        read_jsonl(whole.folder / "metrics.jsonl")[-1],
    )
    one, other = last[f"{name}_by_source"]
    assert min(one, other) < last[name] < max(one, other)
    assert "Held out, by source" in (whole.folder / "report.html").read_text(encoding="utf-8")

    train(stage, "b", *flags, expect=143, before_step=stop_at(3))
    with pytest.raises(InputError, match="data_weights"):
        train(stage, "b", *flags, "--data_weights", 2, 1)
    assert_identical(train(stage, "b", *flags).weights, whole.weights)


def test_each_source_has_its_own_cache_and_its_own_held_out_loss(train, halves, toy, capsys):
    first, second = halves("pretrain")
    same = ["--restart", "--max_steps", 1]
    one, other = (write_jsonl(p.with_stem(f"val{p.stem}"), read_jsonl(p)[:4]) for p in (first, second))
    alone = [
        train("pretrain", "a", *same, "--data_path", data, "--val_path", held_out).val_losses[0]
        for data, held_out in ((first, one), (second, other))
    ]
    capsys.readouterr()
    mixed = ["--data_path", first, second, "--data_weights", 3, 1]

    def first_line(*held_out):
        return read_jsonl(
            train("pretrain", "a", *same, *mixed, "--val_path", *held_out).folder / "metrics.jsonl"
        )[0]

    assert first_line(one, other)["val_loss_by_source"] == pytest.approx(alone)
    for_both = first_line(other)
    assert for_both["val_loss"] == pytest.approx(alone[1]) and len(for_both["val_loss_by_source"]) == 2
    assert "Tokenizing" not in capsys.readouterr().err


def test_a_tokenizer_samples_by_the_weights(tmp_path):
    draw = random.Random(0)
    letters = {"large": ("abcdef", 2000), "small": ("uvwxyz", 50)}
    paths = [
        str(
            write_jsonl(
                tmp_path / f"{name}.jsonl", ["".join(draw.choices(alphabet, k=30)) for _ in range(count)]
            )
        )
        for name, (alphabet, count) in letters.items()
    ]
    sizes = [
        len(learn_tokenizer(paths, 300, weights=w, sample_mb=0.1).encode("uvwxyzzyxwvu"))
        for w in ((), (1, 9))
    ]
    assert sizes[0] == 12 and sizes[1] < 9


@pytest.mark.parametrize(
    ("flags", "says"), [([1], "one weight"), ([1, 0], "above 0"), ([1, 1, "--curriculum"], "undo")]
)
def test_bad_weights_are_refused(train, halves, flags, says):
    with pytest.raises(InputError, match=says):
        train("sft", "a", "--data_path", *halves("sft"), "--data_weights", *flags)
