"""Defaults that follow the data: the batch, the length and the held-out split."""

import random

import numpy as np
import pytest

import pocketmind
from pocketmind.dataset.encoding import CONVERSATIONS, DOCUMENTS, PAIRS
from pocketmind.dataset.prepare.preparing import Request, prepare
from pocketmind.dataset.prompts import PROMPTS
from pocketmind.dataset.read.reader import DEFAULT_OPTIONS
from pocketmind.model import InputError
from pocketmind.model.chat import MINIMIND2
from pocketmind.trainer import reference
from pocketmind.trainer.cli.flags import make_config
from pocketmind.trainer.recipes import with_enough_steps
from pocketmind.trainer.rl import rollouts
from pocketmind.trainer.stage import stages
from tests.conftest import chat, sentence
from tests.helpers import read_jsonl, write_jsonl
from tests.trainer.interference import assert_identical, run_stage, stop_at


@pytest.mark.parametrize(
    ("samples", "given", "token_limit", "expected"),
    [
        (1_400_000, {}, np.inf, (32, 8)),
        (25_600, {}, np.inf, (32, 8)),
        (5000, {}, np.inf, (25, 2)),
        (250, {}, np.inf, (2, 1)),
        (250, {"epochs": 4}, np.inf, (10, 1)),
        (30, {}, np.inf, (1, 1)),
        (1_400_000, {"max_minutes": 1}, 80_000, (8, 1)),
        (250, {"recipe": "fast"}, np.inf, (2, None)),
        (250, {"batch_size": 32}, np.inf, (32, 8)),
        (250, {"max_steps": 500}, np.inf, (32, 8)),
    ],
)
def test_a_default_batch_leaves_a_hundred_steps(samples, given, token_limit, expected):
    config = with_enough_steps(
        make_config(stages()["pretrain"], given), np.full(samples, 100), 1, token_limit
    )
    assert (config.batch_size, config.accumulation_steps) == expected


def test_a_small_folder_gets_a_step_for_each_sample_and_resumes(toy, tmp_path, capsys):
    flags = ["--data_path", toy.text, "--out_dir", tmp_path, "--tokenizer_path", toy.folder, *toy.shape]
    assert [run_stage("pretrain", flags, stop_at(5)), run_stage("pretrain", flags)] == [143, 0]
    said = capsys.readouterr().err
    assert "Finished 59 steps" in said and "keeps the settings" not in said


@pytest.fixture
def long_answers(tmp_path):
    draw = random.Random(0)
    answers = [" ".join(sentence(draw) for _ in range(draw.choice([1, 1, 5, 60]))) for _ in range(60)]
    return write_jsonl(
        tmp_path / "long.jsonl", [{"conversations": chat(str(i), a)} for i, a in enumerate(answers)]
    )


def test_the_default_length_keeps_the_answers(toy, long_answers, tmp_path):
    def length_of(name, **more):
        settings = {"from_weight": toy.base, "out_dir": tmp_path, "max_steps": 1, "batch_size": 1}
        result = pocketmind.train("sft", data_path=long_answers, save_weight=name, **settings, **more)
        return make_config(stages()["sft"], {"config": result.folder / "config.yaml"}).max_seq_len

    def kept(length):
        data = prepared(toy, tmp_path, long_answers, CONVERSATIONS, val_fraction=0, max_seq_len=length).train
        return sum(int(data[i][0][1].sum()) for i in range(len(data)))

    length = length_of("a")
    assert kept(length - 64) < 0.99 * kept(10**6) <= kept(length) and length > 640
    assert length_of("given", max_seq_len=512) == length_of("stretched", yarn_factor=2) == 512
    assert 512 <= length_of("tight", max_memory="4MB", device="cpu", dtype="float32") < length


def prepared(toy, folder, path, encoder, most_held_out=512, **flags):
    request = {"data_weights": (), "val_path": (), "val_fraction": 0.02, "max_seq_len": 512, "dedup": "off"}
    request = Request([str(path)], overlong="truncate", num_workers=1, **request | flags)
    return prepare(
        request, encoder, toy.tokenizer, MINIMIND2, folder / "cache", DEFAULT_OPTIONS, most_held_out
    )


def test_a_question_is_on_the_same_side_in_every_stage(toy, tmp_path):
    draw = random.Random(0)
    questions = [i % 2500 for i in range(3000)]  # some open two dialogues
    chats = [chat(f"question {i}", sentence(draw, 4)) + chat("and?", sentence(draw, 4)) for i in questions]
    pairs = [{"chosen": turns[:2], "rejected": chat(turns[0]["content"], "no")} for turns in chats]
    files = {
        CONVERSATIONS: [{"conversations": turns} for turns in chats],
        DOCUMENTS: [{"messages": turns} for turns in chats],
        PROMPTS: [{"conversations": turns} for turns in chats[:1500]],
        PAIRS: pairs[:700],
    }
    trained, held = set(), set()
    for encoder, records in files.items():
        data = prepared(toy, tmp_path, write_jsonl(tmp_path / "a.jsonl", records), encoder, most_held_out=32)
        assert 5 < len(data.validation) <= 32 and len(data.train) > 0.96 * len(records)
        trained |= {questions[i] for i in data.train.records}
        held |= {questions[i] for i in data.validation.records}
    assert not trained & held


def test_a_greeting_that_opens_most_chats_is_never_held_out(toy, tmp_path):
    records = [{"conversations": chat("你好" if i % 10 else f"q{i}", f"a{i}")} for i in range(300)]
    data = prepared(
        toy, tmp_path, write_jsonl(tmp_path / "a.jsonl", records), CONVERSATIONS, val_fraction=0.85
    )
    assert len(data.train) >= 270 and len(data.validation) > 15


def test_held_out_records_inside_the_training_folder_are_left_out(toy, tmp_path):
    (tmp_path / "d").mkdir()
    write_jsonl(tmp_path / "d/train.jsonl", read_jsonl(toy.text)[:50])
    held_out = str(write_jsonl(tmp_path / "d/val.jsonl", read_jsonl(toy.text)[45:]))
    data = prepared(toy, tmp_path, tmp_path / "d", DOCUMENTS, val_path=[held_out])
    assert (len(data.train), len(data.validation)) == (
        45,
        15,
    ) and "20 are in the held" in data.train.summary()
    with pytest.raises(InputError, match="Nothing is left"):
        prepared(toy, tmp_path, held_out, DOCUMENTS, val_path=[held_out])


def test_dpo_in_limited_time_scores_only_the_pairs_that_it_reaches(train, monkeypatch):
    flags, scored, score = ["--batch_size", 2, "--max_steps", 15, "--val_fraction", 0], [], reference._score
    usual = train("dpo", "usual", *flags)
    monkeypatch.setattr(
        reference, "_score", lambda model, batch: scored.extend(batch.samples) or score(model, batch)
    )
    train("dpo", "a", *flags, "--max_minutes", 10**6, expect=143, before_step=stop_at(3))
    assert len(scored) == 6
    timed = train("dpo", "a", *flags, "--max_minutes", 10**6)
    assert timed.losses == pytest.approx(usual.losses, abs=1e-4) and len(scored) == 30
    assert_identical(timed.weights, train("dpo", "whole", *flags, "--max_minutes", 10**6).weights)


@pytest.mark.parametrize("fails", ["True", "not next(calls) % 2"])
def test_a_tool_that_always_raises_fails_the_run(train, tmp_path, monkeypatch, capsys, fails):
    tool = "import itertools\ncalls = itertools.count()\ndef look(word: str):\n    assert not ({}), 'no key'"
    (tmp_path / "tool.py").write_text(tool.format(fails))
    play = rollouts.play

    def play_and_call(generator, episodes, tools, turns):  # the toy model cannot write a call
        play(generator, episodes, tools, turns)
        for episode in episodes:
            episode.uses.append([tools.use('{"name": "look", "arguments": {"word": "a"}}')])

    monkeypatch.setattr(rollouts, "play", play_and_call)
    if fails == "True":
        with pytest.raises(pocketmind.RunError, match="look failed in all.*no key"):
            train("agent", "a", "--tools", tmp_path / "tool.py")
    else:
        train("agent", "a", "--tools", tmp_path / "tool.py")
    assert capsys.readouterr().err.count("The tool look failed, and") == 1


def test_a_step_many_times_the_size_of_a_mixture_is_refused(train, toy):
    with pytest.raises(InputError, match="Lower --batch_size"):
        train(
            "pretrain", "a", "--data_path", toy.text, toy.chats, "--data_weights", 1, 1, "--batch_size", 10**7
        )
