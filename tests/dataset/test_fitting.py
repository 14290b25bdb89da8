import random
import re

import numpy as np
import pytest

from pocketmind.dataset.bpe import learn_tokenizer
from pocketmind.dataset.encoding import CONVERSATIONS, DOCUMENTS, PAIRS
from pocketmind.dataset.prepare.cache import build_corpus
from pocketmind.dataset.prepare.fitting import fit_samples
from pocketmind.dataset.prepare.preparing import hold_out
from pocketmind.dataset.sample.generate import write_sample
from pocketmind.errors import InputError
from pocketmind.model.chat import MINIMIND2, encode_chat, parse_messages
from pocketmind.model.tokenizer import Tokenizer
from tests.dataset.corpora import TEXTS, chat, corpus_of, small_tokenizer
from tests.helpers import read_jsonl, reference_file, write_jsonl

DOCS = [{"text": f"{number}:" + TEXTS[number % 4] * (number % 7)} for number in range(200)]
CHATS = [
    chat(TEXTS[1] * (number % 5) + "?", f"answer {number}", "more?", TEXTS[0] * 3) for number in range(20)
]


@pytest.fixture
def build(tmp_path):
    return lambda records, *args: corpus_of(write_jsonl(tmp_path / "data.jsonl", records), *args)


def sequences(samples):
    return [sequence for index in range(len(samples)) for sequence in samples[index]]


def contents(samples):
    return {tuple(ids) for ids, _ in sequences(samples)}


@pytest.mark.parametrize("max_seq_len", [1, 2, 7, 64, 10_000])
def test_splitting_predicts_every_token_exactly_once(build, max_seq_len):
    corpus = build([*DOCS[:20], {"text": "<s>a</s><s>b</s>"}])
    samples = fit_samples(corpus, max_seq_len, "split")
    pieces = sequences(samples)
    predicted = np.concatenate([ids[flags] for ids, flags in pieces])
    assert predicted.tolist() == corpus.tokens[corpus.tokens != 1].tolist()
    assert samples.lengths.tolist() == [len(ids) - 1 for ids, _ in pieces]
    assert samples.lengths.max() <= max_seq_len
    assert all(flags.any() and not flags[0] for _, flags in pieces)


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
def test_cutting_and_dropping_match_a_naive_loop_at_every_length(build, overlong):
    corpus = build([{"conversations": turns} for turns in CHATS], CONVERSATIONS)
    whole = [encode_chat(small_tokenizer(), MINIMIND2, parse_messages(turns)) for turns in CHATS]
    for length in range(1, max(len(ids) for ids, _ in whole) + 1):
        expected = [
            (ids[: length + 1], flags[: length + 1])
            for ids, flags in whole
            if any(flags[: length + 1]) and (overlong == "truncate" or len(ids) <= length + 1)
        ]
        if not expected:
            with pytest.raises(InputError, match="Use --max_seq_len") as error:
                fit_samples(corpus, length, overlong)
            suggested = int(re.search(r"Use --max_seq_len (\d+)", str(error.value))[1])
            assert len(fit_samples(corpus, suggested, "drop")) >= 19
            continue
        samples = fit_samples(corpus, length, overlong)
        assert [(ids.tolist(), flags.tolist()) for ids, flags in sequences(samples)] == expected
        if dropped := len(whole) - len(expected):
            assert f"{dropped} were dropped" in samples.summary()


def test_the_summary_counts_what_was_cut(build):
    corpus = build([{"text": "~" * 9}, {"text": "~" * 30}, {"text": ""}])  # 11 and 32 tokens
    assert fit_samples(corpus, 10, "split").summary() == (
        "2 records, 5 samples, 43 tokens\n"
        "Of the records read, 1 skipped: the text is empty; 1 longer than 10 were split into 4 pieces"
    )
    assert "1 were truncated to 10, losing 21 tokens" in fit_samples(corpus, 10, "truncate").summary()


def test_conversations_are_never_split(build):
    with pytest.raises(InputError, match="truncate or drop"):
        fit_samples(build([{"conversations": CHATS[0]}], CONVERSATIONS), 64, "split")


def test_a_pair_that_is_identical_once_cut_is_dropped(build):
    same = "~" * 100
    records = [
        {"prompt": "q", "chosen": "a" + same, "rejected": "b"},
        {"prompt": "q", "chosen": same + "a", "rejected": same + "b"},
    ]
    samples = fit_samples(build(records, PAIRS), 80, "truncate")
    (chosen, _), (rejected, _) = samples[0]
    assert (len(samples), samples.sequences_per_sample, len(chosen)) == (1, 2, 81)
    assert samples.lengths.tolist() == [80 + len(rejected) - 1]


def test_the_held_out_records_depend_on_content_alone(build):
    _, validation = hold_out(fit_samples(build(DOCS), 999, "split"), 0.1)
    assert len(validation) == 20
    assert validation.records.min() < 100 < validation.records.max()  # not the file's tail
    shuffled = random.Random(0).sample(DOCS, len(DOCS))
    assert contents(hold_out(fit_samples(build(shuffled), 999, "split"), 0.1)[1]) == contents(validation)


def test_copies_and_pieces_of_a_record_stay_on_one_side(build):
    samples = fit_samples(build(DOCS * 3), 16, "split")
    training, validation = hold_out(samples, 0.1)
    assert len(training) + len(validation) == len(samples)
    assert validation.record_count() == 60
    assert not set(training.records % 200) & set(validation.records % 200)


def test_pairs_with_one_prompt_stay_on_one_side(build):
    records = [{"prompt": f"q{n % 20}", "chosen": f"a{n}", "rejected": "b"} for n in range(100)]
    training, validation = hold_out(fit_samples(build(records, PAIRS), 99, "drop"), 0.2)
    assert 5 <= len(validation) <= 40
    assert not set(training.records % 20) & set(validation.records % 20)


@pytest.mark.parametrize(
    ("records", "fraction", "at_most", "held"),
    [
        (DOCS[:2], 0.001, 512, 1),
        (DOCS[:2], 0.99, 512, 1),
        (DOCS[:2] * 50, 0.01, 512, 50),
        (DOCS[:1] * 5, 0.5, 512, 0),
        (DOCS, 0, 512, 0),
        (DOCS, 0.5, 7, 7),
    ],
)
def test_the_size_of_the_held_out_set(build, records, fraction, at_most, held):
    training, validation = hold_out(fit_samples(build(records), 999, "split"), fraction, at_most)
    assert (len(training), len(validation)) == (len(records) - held, held)


def warnings_for(records, encoder, tokenizer, folder):
    path = write_jsonl(folder / "some.jsonl", records)
    corpus = build_corpus([str(path)], encoder, tokenizer, MINIMIND2, folder / "cache")
    return fit_samples(corpus, 512, "truncate").warnings(tokenizer)


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
def test_dropping_over_a_fifth_names_a_length_that_keeps_them(build, overlong):
    def fitted(long_ones, length=128):
        chats = [chat(TEXTS[0] * (20 + n if n < long_ones else 1), f"{TEXTS[2]}{n}") for n in range(20)]
        return fit_samples(build([{"conversations": c} for c in chats], CONVERSATIONS), length, overlong)

    assert not fitted(4).warnings(small_tokenizer())
    training, validation = hold_out(fitted(5), 0.5)
    (warning,) = training.warnings(small_tokenizer())
    assert "5 of the 20 records" in warning and not validation.warnings(small_tokenizer())
    assert not fitted(5, int(re.search(r"--max_seq_len (\d+)", warning)[1])).changes
    assert not validation.take([]).warnings(small_tokenizer())


def test_a_tokenizer_that_never_saw_the_language_is_reported(tmp_path):
    greek = [{"text": f"Η άνοιξη ήρθε στο ποτάμι, και τα παιδιά παίζουν {n}"} for n in range(20)]
    (warning,) = warnings_for(greek, DOCUMENTS, small_tokenizer(), tmp_path)
    assert "1.0 bytes per token" in warning and "train_tokenizer.py" in warning
    assert not warnings_for(greek, DOCUMENTS, learn_tokenizer([str(tmp_path / "some.jsonl")]), tmp_path)


@pytest.mark.parametrize("era", [2, 3])
def test_miniminds_tokenizers_raise_no_alarm_in_either_language(tmp_path, era):
    tokenizer = Tokenizer.load(reference_file(f"minimind/minimind{era}"))
    for name, encoder in (("pretrain_val", DOCUMENTS), ("sft_val", CONVERSATIONS)):
        records = read_jsonl(reference_file(f"data/{name}.jsonl"))
        for is_chinese in (True, False):
            some = [record for record in records if ("的" in str(record)) == is_chinese][:30]
            assert not warnings_for(some, encoder, tokenizer, tmp_path)


def test_the_quick_start_raises_no_alarm(tmp_path):
    sample = write_sample(tmp_path)
    tokenizer = learn_tokenizer([str(sample.words)])
    for path, encoder in ((sample.pretrain, DOCUMENTS), (sample.sft, CONVERSATIONS)):
        assert not warnings_for(read_jsonl(path)[:200], encoder, tokenizer, tmp_path)
