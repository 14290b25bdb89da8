"""Gaps between models, baselines and --predictions."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats

from pocketmind.errors import InputError
from pocketmind.scripts.score_model import main
from pocketmind.scripts.scoring.gaps import Scored, gaps, paired_interval
from tests.dataset.corpora import chat
from tests.helpers import read_jsonl, write_jsonl
from tests.scripts.parrot import GREETING, parrot


@pytest.fixture
def score(tmp_path, capsys):
    parrot().save(tmp_path / "full_sft_64.pth")

    def scores(*flags):
        main(["--out_dir", str(tmp_path), "--device", "cpu", *map(str, flags)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return scores


def gap_of(first, second, tokens):
    def scored(nats):
        return Scored("", {"loss": nats.sum() / tokens.sum()}, np.array([nats, tokens, tokens]))

    return gaps(scored(second), scored(first))


def test_on_records_of_one_length_the_interval_is_a_paired_t_tests():
    first, second = np.random.default_rng(0).gamma(9, size=(2, 7))
    expected = stats.ttest_rel(second / 5, first / 5).confidence_interval()
    assert gap_of(first, second, np.full(7, 5))["gap_interval"] == pytest.approx(list(expected), abs=1e-4)


def test_the_intervals_hold_the_true_gap_19_times_in_20():
    draw, of_loss, of_accuracy = np.random.default_rng(0), [], []
    for _ in range(1000):
        tokens = draw.integers(5, 200, 60)
        first = tokens * draw.uniform(1, 5, 60)
        low, high = gap_of(first, first + tokens * draw.normal(0.1, 0.2, 60), tokens)["gap_interval"]
        of_loss.append(low <= 0.1 <= high)
        low, high = paired_interval(*draw.multinomial(60, [0.2, 0.1, 0.7])[:2], 60)
        of_accuracy.append(low <= 0.1 <= high)
    assert (np.mean(of_loss), np.mean(of_accuracy)) == pytest.approx((0.95, 0.95), abs=0.02)


def test_an_adapter_is_scored_on_its_own_base(score, train, toy, tmp_path):
    adapter = train("lora", "a", "--learning_rate", 0.01).path
    flags = ("--data_path", toy.chats, "--replies", 0, "--max_seq_len", 96)
    base, adapted = score("--weight", toy.base, adapter, *flags, "--json")["models"]
    applied = score("--weight", toy.base, "--lora_name", adapter, *flags, "--json")
    assert (base["weight"], adapted["weight"]) == (str(toy.base), str(adapter)) and "gap" not in base
    assert adapted["loss"] == applied["loss"] and adapted["gap"] == adapted["loss"] - base["loss"]
    assert adapted["gap_interval"][0] < adapted["gap"] < adapted["gap_interval"][1] < 0
    assert f"{adapter} is better than {toy.base}" in score("--weight", toy.base, adapter, *flags)
    assert "cannot be told from" in score("--weight", toy.base, toy.base, *flags)
    beside_another = score("--weight", "full_sft", adapter, *flags, "--json")["models"][1]
    assert beside_another["loss"] == adapted["loss"]
    with pytest.raises(InputError, match="Name them too"):
        score("--weight", "full_sft", shutil.copy(adapter, tmp_path / "moved.pth"), *flags)


def test_predictions_give_each_verdict_and_the_baseline_stands_beside_them(score, tmp_path):
    records = [{"question": "Why?", "answer": answer} for answer in ("Because", "7", "7", "7")]
    records.append({"question": "你好", "answer": "Good morning, and how are you today?"})
    saved = tmp_path / "new" / "p.jsonl"
    flags = ["--data_path", write_jsonl(tmp_path / "a.jsonl", records), "--answers", "--predictions", saved]
    scores = score(*flags, "--json")
    assert (scores["answer_accuracy"], scores["answer_baseline"], scores["open_ended_records"]) == (
        0.25,
        0.75,
        1,
    )
    lines = read_jsonl(saved)
    assert [line["verdict"] for line in lines] == [True, False, False, False, None]
    assert [lines[4][key] for key in ("model", "prompt", "reply")] == ["full_sft", "你好", GREETING]
    assert lines[1]["expected"] == ["7"] and lines[1]["place"].endswith("a.jsonl, line 2")
    printed = score(*flags, "--weight", "full_sft", "full_sft_64")
    assert (
        "'7', scores 75.0%" in printed and "cannot be told from" in printed and len(read_jsonl(saved)) == 10
    )
    with pytest.raises(InputError, match="other than predictions"):
        score(*flags, "--predictions", tmp_path / "a.jsonl")


def test_open_ended_answers_get_no_accuracy(score, tmp_path):
    answers = ["Thanks!", "It is a fine day for a walk.", "今天天气很好，适合出去走走。"]
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("你好", answer)} for answer in answers])
    printed = score("--data_path", data, "--answers")
    assert "right answers" not in printed and "3 records are open-ended" in printed
    data = write_jsonl(data, [{"messages": chat("你好", GREETING)}])
    assert "full_sft gives 1 of those" in score("--data_path", data, "--answers")


def test_an_exams_picks_and_free_replies_are_predictions_too(score, tmp_path):
    exam = write_jsonl(
        tmp_path / "e.jsonl", [{"query": "q", "choices": ["a", "b"], "gold": g} for g in (0, 1, 1)]
    )
    scores = score("--exam", exam, "--replies", 2, "--predictions", tmp_path / "p.jsonl", "--json")
    lines = read_jsonl(tmp_path / "p.jsonl")
    assert [line["kind"] for line in lines] == ["exam"] * 3 + ["reply"] * 2 and scores["baseline"] == 2 / 3
    assert sum(line["expected"] == [line["reply"]] for line in lines) / 3 == scores["accuracy"]
    assert sum(line["verdict"] for line in lines[:3]) / 3 == scores["accuracy"]
