"""The benchmark's method. Nothing here asserts a speed."""

import json
import math
import multiprocessing
import os
import signal
import time
from dataclasses import astuple
from functools import partial
from pathlib import Path

import pytest
import torch

from pocketmind.scripts.benchmarks.recipes import climb, share_needed
from pocketmind.scripts.benchmarks.scaling import fit
from pocketmind.scripts.benchmarks.turns import Rounds, take_short_turns, take_turns
from pocketmind.trainer.scaling import ScalingLaw
from tests.helpers import linux_only, run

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


@pytest.mark.parametrize("best", [(8e-3, 16), (2.5e-4, 1), (1e-3, 2)])
def test_the_search_goes_on_until_its_best_setting_is_surrounded(best):
    tried = []

    def losses(settings):
        tried.extend(settings)
        return [math.log(rate / best[0]) ** 2 + math.log(batch / best[1]) ** 2 for rate, batch in settings]

    assert climb(losses, (1e-3, 2)) == best
    assert {(best[0] / 2, best[1]), (best[0] * 2, best[1]), (best[0], best[1] * 2)} <= set(tried)
    assert len(tried) == len(set(tried))


@pytest.mark.parametrize(
    ("true", "expected"), [(0.2, 0.2), (0.9, 0.9), (0.01, "under 0.04"), (9, "over 2.67")]
)
def test_the_share_needed_is_interpolated_and_never_extrapolated(true, expected):
    def loss_at(share):
        return 5 - math.log(share)

    assert share_needed(loss_at, loss_at(true), 1 / 3, loss_at(1 / 3)) == pytest.approx(expected)


@pytest.fixture
def benchmark(toy):
    def invoke(suite, *flags, expect=0):
        given = ["--suite", suite, "--data_path", toy.text, "--tokenizer_path", toy.folder, "--json"]
        done = run(
            "scripts/benchmark.py", *given, "--device", "cpu", "--dtype", "float32", *flags, expect=expect
        )
        return done.stderr if expect else json.loads(done.stdout)

    return invoke


def test_parts_compares_a_variant_with_the_default(benchmark):
    flags = ["--preset", "tiny", "--use_compile", 0, "--rounds", 1, "--only"]
    (row,) = benchmark("parts", *flags, "separate")["rows"]
    assert (row["variant"], row["against"]) == ("separate QKV and gate/up", "default")
    assert "whole logits" in benchmark("parts", *flags, "logitz", expect=2)


def test_each_variant_of_the_fast_recipe_changes_the_run(benchmark):
    rows = benchmark("fast", "--widths", 16, "--tokens", 2000, "--use_compile", 0)["rows"]
    assert len({row["loss"] for row in rows}) == len(rows) == 12


def test_the_scaling_fit_recovers_a_known_law():
    law = ScalingLaw(scale=6.0, a=0.2, alpha=0.7, beta=0.12)
    points = [
        (width, tokens, law.loss(width, tokens)) for width in (32, 64, 256) for tokens in (3e5, 1e6, 4e6)
    ]
    assert astuple(fit(points)) == pytest.approx(astuple(law), rel=0.01)


def test_scaling_fits_the_runs_that_it_made(benchmark):
    result = benchmark("scaling", "--widths", 32, 64, "--tokens", 500, 3000, "--use_compile", 0)
    losses = {(row["width"], row["tokens"]): row["loss"] for row in result["rows"]}
    assert losses[32, 3000] < losses[32, 500] and result["worst_miss"] < 0.3


def test_recipes_reports_the_best_classic_setting_that_it_tried(benchmark, toy):
    flags = ["--val_path", toy.text, "--widths", 16, "--tokens", 600, "--rate", 0.02, "--use_compile", 0]
    result = benchmark("recipes", *flags)
    (row,) = result["rows"]
    best = min((run for run in result["runs"] if run["recipe"] == "classic"), key=lambda run: run["loss"])
    assert (row["classic_rate"], row["classic_batch"]) == (best["rate"], best["batch"])
    assert row["classic_loss"] < math.log(toy.tokenizer.vocab_size)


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


@linux_only
def test_dedup_counts_what_it_planted(benchmark):
    own, *planted, timed = benchmark("dedup", "--planted", 20, "--sizes_mb", 0.02)["rows"]
    assert len(planted) == 3 and all(row["removed"] > 0.5 for row in planted) and timed["dedup_cpu_s"] > 0
    assert own["removed"] < 1
