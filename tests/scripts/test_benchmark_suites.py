"""The suites that test_benchmark.py does not reach, each at its smallest."""

import json
import sys

import pytest
import torch
import torch.nn.functional as F

from pocketmind.model import load_model
from pocketmind.model.config import PRESETS
from pocketmind.scripts import benchmark
from pocketmind.scripts.benchmarks.contenders import Ours
from pocketmind.scripts.benchmarks.harness import Bench
from pocketmind.scripts.benchmarks.turns import take_turns
from pocketmind.trainer.speed.plan import MOST_TOKENS
from tests.helpers import read_jsonl


@pytest.fixture
def suite(toy, monkeypatch, capsys):
    def invoke(name, *flags):
        given = ["--suite", name, "--data_path", toy.text, "--tokenizer_path", toy.folder, "--json"]
        given += ["--device", "cpu", "--dtype", "float32", *flags]
        monkeypatch.setattr(sys, "argv", ["benchmark.py", *map(str, given)])
        benchmark.main()
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return invoke


def test_memory_sets_the_plan_beside_the_measured_peak(suite, monkeypatch):
    monkeypatch.setattr("pocketmind.scripts.benchmarks.memory.GRID", [("pretrain", "tiny", 2, 128, "")])
    (row,) = suite("memory")["rows"]
    assert row["planned_mb"] == pytest.approx(row["measured_mb"], rel=0.15)


def test_budgets_says_when_a_cell_does_not_fit(suite, monkeypatch):
    monkeypatch.setattr("pocketmind.scripts.benchmarks.budgets.TABLE", {"tiny": (1, (0.1, 0.1, 0.1, 0.001))})
    result = suite("budgets", "--steps", 1)
    assert [row["peak_mb"] <= row["budget_mb"] for row in result["rows"]] == [True, True, True, False]
    assert not result["all_fit"]


def test_context_gives_the_loss_by_position(suite, toy, train):
    path = train("pretrain", "a", "--max_seq_len", 16).path
    rows = suite("context", "--weight", path, "--windows", 1)["rows"]
    texts = [record["text"] for record in read_jsonl(toy.text)]
    ids = torch.tensor([i for text in texts for i in (1, *toy.tokenizer.encode(text), 2)])
    losses = F.cross_entropy(load_model(path).model(ids[None, :64])[0], ids[1:65], reduction="none")
    assert (rows[-1]["positions"], rows[-1]["plain"]) == ("48-63", pytest.approx(losses[48:].mean().item()))
    assert rows[-1]["yarn"] != rows[-1]["plain"]


def test_rl_takes_a_step_beside_trl(suite):
    flags = ["--d_model", 32, "--n_layers", 1, "--prompt_tokens", 4, "--reply_tokens", 4, "--rounds", 1]
    ours, theirs = suite("rl", *flags, "--batch_size", 1, "--num_generations", 2)["rows"]
    assert theirs["ours_is"] == pytest.approx(ours["tokens_per_s"] / theirs["tokens_per_s"])


def test_speed_covers_sft_and_decoding(suite, toy, monkeypatch):
    def in_this_process(makers, *given):  # test_benchmark.py has the short turns
        return take_turns({name: make() for name, make in makers.items()}, *given)

    monkeypatch.setattr("pocketmind.scripts.benchmarks.speed.take_short_turns", in_this_process)
    monkeypatch.setitem(PRESETS, "tiny", {"d_model": 32, "n_layers": 1, "n_heads": 1, "kv_heads": 1})
    result = suite("speed", "--sft_path", toy.chats, "--preset", "tiny", "--rounds", 1, "--use_compile", 0)
    rate = {row["contender"]: row["tokens_per_s"] for row in result["rows"]}
    assert result["sft_over_padded"] == rate["SFT, ours"] / rate["SFT, padded"]
    assert result["decoding_over_transformers"] == rate["decoding, ours"] / rate["decoding, transformers"]


def test_decoding_runs_alone(suite, monkeypatch):
    monkeypatch.setattr("pocketmind.scripts.benchmarks.decoding.NEW_TOKENS", 4)
    ours, theirs, *_ = suite("decoding", "--preset", "tiny", "--rounds", 1, "--use_compile", 0)["rows"]
    assert theirs["ours_is"] == ours["tokens_per_s"] / theirs["tokens_per_s"]


def test_our_contender_has_a_real_runs_micro_batches(toy, tmp_path):
    bench = Bench(tmp_path, toy.tokenizer, torch.device("cpu"), torch.float32)
    ours = Ours(bench, *toy.shape, "--tokenizer_path", toy.folder)
    assert ours.run.execution.plan.token_budget == MOST_TOKENS["cpu"]
