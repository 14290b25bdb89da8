"""The benchmark's method. Nothing here asserts a speed."""

import json
import math
import multiprocessing
import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from pocketmind.scripts.benchmarks.race import Result, around, descend, search
from pocketmind.scripts.benchmarks.turns import Rounds, take_short_turns, take_turns
from tests.helpers import run

CPU = torch.device("cpu")
can_pause = pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")


def test_a_ratio_is_taken_round_by_round():
    ratio = Rounds([2, 100, 30, 7]) / Rounds([1, 50, 10, 0])
    assert (ratio.values, ratio.median, ratio.spread) == ([2, 2, 3], 2, 0.5)


def test_whole_turns_warm_up_then_alternate():
    order = []
    contenders = {name: lambda i, name=name: order.append(f"{name}{i}") or i for name in "ab"}
    rates = take_turns(contenders, 2, CPU)
    assert order == ["a0", "b0", "b1", "a1", "a2", "b2"]
    assert len(rates["a"].values) == 2 and min(rates["a"].values) > 0


def diarist(path, name, fail=False):
    def work(index):
        if fail:
            raise ValueError("the contender's own error")
        for _ in range(20):
            with Path(path).open("a") as diary:
                diary.write(f"{index} {name} {os.getpid()}\n")
            time.sleep(0.02)
        return 1

    return work


@can_pause
def test_short_turns_interleave_within_a_round(tmp_path):
    rates = take_short_turns({name: partial(diarist, tmp_path / "diary", name) for name in "ab"}, 1, CPU)
    lines = [line.split() for line in (tmp_path / "diary").read_text().splitlines()]
    names = "".join(name for index, name, _ in lines if index == "1")
    assert sorted(names) == ["a"] * 20 + ["b"] * 20 and "ab" in names and "ba" in names
    assert len({os.getpid(), *(int(pid) for *_, pid in lines)}) == 3
    assert [len(found.values) for found in rates.values()] == [1, 1]


@can_pause
def test_a_failing_contender_leaves_no_paused_process(tmp_path):
    before = multiprocessing.active_children()
    with pytest.raises(ValueError, match="own error"):
        take_short_turns({"a": partial(diarist, tmp_path / "diary", "a", fail=True)}, 1, CPU)
    assert multiprocessing.active_children() == before


@pytest.fixture
def benchmark(toy):
    def invoke(suite, *flags, expect=0):
        given = ["--suite", suite, "--data_path", toy.text, "--tokenizer_path", toy.folder, "--json"]
        done = run(
            "scripts/benchmark.py", *given, "--device", "cpu", "--dtype", "float32", *flags, expect=expect
        )
        return done.stderr if expect else json.loads(done.stdout)

    return invoke


def test_the_race_brackets_the_baselines_loss_on_the_same_held_out_text(benchmark):
    small = ["--d_model", 16, "--n_layers", 1, "--use_compile", 0, "--search", 0, "--seeds", 1]
    small += ["--tokens_per_parameter", 1, "--batch_size", 4, "--learning_rate", 0.02, "--fraction", 0.15]
    result = benchmark("race", *small)
    (row,) = result["rows"]
    assert row["ours_loss"] <= row["baseline_loss"] < row["shorter_loss"] < math.log(320)
    ends = sorted(row["baseline_s"] / row[name] for name in ("ours_s", "shorter_s"))
    assert ends[0] <= row["times_sooner"] <= ends[1] and row["fewer_tokens"] > 1
    assert result["tokens"] == pytest.approx(result["parameters"], rel=0.1)


def test_the_search_ends_at_a_setting_whose_neighbours_are_all_worse():
    tried = descend(lambda lr, batch: math.log2(lr / 0.004) ** 2 + math.log2(batch / 4) ** 2, (0.001, 16))
    assert min(tried, key=tried.get) == (0.004, 4)
    assert {(0.002, 4), (0.008, 4), (0.004, 2), (0.004, 8)} < set(tried)


def test_a_batch_that_is_best_on_equal_tokens_but_slow_is_not_the_baseline_for_time():
    def loss(tokens, lr, batch):
        return 3 - 0.1 * math.log2(tokens) + math.log2(lr / 0.004) ** 2 + 0.02 * math.log2(batch)

    searches = search(loss, lambda batch: min(batch, 4) ** 0.5, 1000, (0.001, 16))
    assert [min(tried, key=tried.get) for tried in searches] == [(0.004, 1), (0.004, 4)]


@pytest.mark.parametrize("first", [0.2, 0.5, 2])
def test_our_two_runs_lie_on_either_side_of_the_target(first):
    short, long = around(lambda fraction: Result(1 / fraction, fraction, []), 1.7, first)
    assert short.loss > 1.7 >= long.loss and long.tokens == pytest.approx(1.25 * short.tokens)


def test_the_headline_is_the_speed_suite_on_made_up_text(tmp_path):
    flags = ["--preset", "tiny", "--rounds", 1, "--use_compile", 0, "--device", "cpu"]
    table = run("scripts/benchmark.py", "--suite", "headline", *flags, "--output", tmp_path / "r.json").stdout
    result = json.loads((tmp_path / "r.json").read_text())
    rate = {row["contender"]: row["tokens_per_s"] for row in result["rows"]}
    assert result["ours_over_padded"] == rate["ours"] / rate["padded"] and result["padding"] < 0.05
    assert result["ours_over_current_minimind"] == rate["ours"] / rate["padded to 340, compiled"]
    assert all(f"| {name} | {value:,.0f} |" in table for name, value in rate.items())
    if os.environ.get("LLAMA_CPP_BIN"):
        assert (
            result["decoding_over_llama_cpp_q8_0"]
            == rate["decoding, ours int8"] / rate["decoding, llama.cpp q8_0"]
        )
