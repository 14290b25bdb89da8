"""The statistics against scipy's, and what a ranking says of runs that are made up."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

from pocketmind.trainer.report import ranking
from pocketmind.trainer.report.history import History, read_histories
from pocketmind.trainer.report.page import write_report
from pocketmind.trainer.report.ranking import Setting, rank, settings_of, t_quantile
from pocketmind.trainer.report.status import Facts, Status
from pocketmind.trainer.report.write_up import write_up
from tests.browser import open_browser
from tests.helpers import run, write_jsonl

FACTS = Facts(1234, given=["learning_rate", "seed"], code=["c0de"], tokenizer="t", inputs="i", held_out="h")
FINISHED = Status("finished", 10, 10, elapsed_s=61, ending="steps", rollbacks=0)


def history(score, metric="val_loss", status=FINISHED, facts=FACTS, **settings):
    return History("run", status, settings, {metric: [(0, 9.0), (10, score)]}, [], [], [], Path(), facts)


def grid(scores, name="learning_rate", **more):
    return [
        Setting({name: v}, {i: history(x, **more) for i, x in enumerate(row)}) for v, row in scores.items()
    ]


def make_run(folder, score, facts=FACTS, **settings):
    facts.save(folder)
    FINISHED.save(folder)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
    lines = [{"step": step, "loss": score + 1 / step, "tokens": 99 * step} for step in range(1, 11)]
    write_jsonl(folder / "metrics.jsonl", [*lines, {"step": 10, "val_loss": score}])
    return folder


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 9, 29, 500])
def test_the_t_quantile_is_scipys(degrees):
    assert t_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-6)


@pytest.mark.parametrize(("count", "seeds"), [(2, 2), (2, 3), (2, 8), (3, 3), (6, 3)])
def test_equal_settings_are_told_apart_in_one_trial_of_twenty_at_most(count, seeds):
    draw, calls, trials = np.random.default_rng(0), 0, 1000
    for trial in range(trials):
        scores = 3 + 0.05 * draw.normal(size=seeds) + 0.01 * draw.normal(size=(count, seeds))
        ranked = rank(grid(dict(enumerate(scores.tolist()))))
        calls += (called := "too close to call" not in ranked.verdict)
        if trial < 25:
            best, *others = scores[np.argsort(scores.mean(1))]
            tests = [stats.ttest_rel(other, best) for other in others]
            assert called == all(test.pvalue < 0.05 for test in tests)
            for setting, test in zip(ranked.settings[1:], tests, strict=True):
                assert setting.gap_interval == pytest.approx(tuple(test.confidence_interval()), abs=1e-6)
    assert (0.03 if count == 2 else 0) <= calls / trials < 0.07


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ({1: [3, 4, 5], 2: [2.9, 3.89, 4.91]}, "learning_rate=2 is better than learning_rate=1, by 0.1."),
        ({1: [3, 4, 5], 2: [3.1, 4.11, 5.09]}, "learning_rate=2 is worse than learning_rate=1, by 0.1."),
        ({1: [3, 4, 5], 2: [3.3, 3.9, 5.1]}, "by 0.1, which is too close to call with 3 seeds."),
        ({1: [3], 2: [8]}, "too close to call with 1 seed."),
        ({1: [3, 4], 2: [3, 4]}, "exactly the same scores"),
        ({1: [4, 4.01], 2: [3, 3], 3: [5, 5.01]}, "learning_rate=2 is better than every other setting"),
        ({1: [4, 4.01], 2: [3, 3], 3: [3.1, 8]}, "learning_rate=2 leads learning_rate=3"),
        ({1: [3, 4]}, "only one setting"),
    ],
)
def test_the_verdict(scores, verdict):
    assert verdict in rank(grid(scores)).verdict


def test_a_reward_is_better_when_higher():
    ranked = rank(grid({1: [0.2, 0.3], 2: [0.7, 0.801]}, metric="val_reward"))
    assert ranked.verdict.startswith("learning_rate=2 is better") and ranked.settings[1].gap < 0


@pytest.mark.parametrize(
    ("scores", "note"),
    [({1: 3, 2: 4}, "lower"), ({3: 3, 2: 4, 1: 5}, "higher"), ({1: 4, 2: 3, 3: 4}, None)],
)
def test_the_edge_of_the_grid(scores, note):
    def said(scores, name="learning_rate", seeds=2):
        return str(rank(grid({value: [score] * seeds for value, score in scores.items()}, name)))

    assert re.findall(r"edge of its grid: try a (\w+)", said(scores)) == [note] * bool(note)
    assert "too close" in said(scores, seeds=1) and "edge" not in said(scores, seeds=1)
    assert "edge" not in said({0.0: 3, 0.1: 4}, "dropout")  # there is none lower
    assert "edge" not in said({1.0: 3, 0.5: 4}, "alpha")  # or higher
    assert "edge" not in said({1: 3, 2: 3})  # a tie has no best


@pytest.mark.parametrize(
    ("change", "remark"),
    [
        ({"status": replace(FINISHED, state="diverged")}, "diverged (seed 2)"),
        ({"status": replace(FINISHED, rollbacks=2)}, "rolled back 2x (seed 2)"),
        ({"events": [{"kind": "shortened"}]}, "samples cut short (seed 2)"),
        ({"facts": replace(FACTS, inputs="other")}, "its runs differ in inputs"),
        ({"settings": {"batch_size": 9}}, "its runs differ in batch_size"),
    ],
)
def test_a_setting_wins_only_if_all_its_runs_ran_as_set(change, remark):
    settings = grid({1: [3, 3.1, 3], 2: [1, 1.1, 1], 3: [4, 4.1, 4]})
    settings[1].runs[2] = replace(settings[1].runs[2], **change)
    ranked = rank(settings)
    assert [row[0][-1] for row in ranked.table[1:]] == ["1", "3", "2"]
    assert [row[-1] for row in ranked.table[1:]] == ["", "", remark]
    assert ranked.verdict.startswith("learning_rate=1 is better") or "3 is worse" in ranked.verdict


def test_runs_that_differ_only_in_memory_flags_or_in_a_newer_default_are_one_setting():
    assert Setting({}, {0: history(3), 1: history(3, max_memory="4GB", on_policy=False)}).differences == []


def test_a_score_is_that_of_the_weights_that_the_run_ended_with():
    stale, patient = history(3), history(10, patience=2)
    stale.series["val_loss"].pop()  # there was no room for its last validation
    assert [ranking._score(each, "val_loss") for each in (stale, patient)] == [None, 9]


def test_scores_that_mean_different_things_are_not_compared():
    settings = grid({1: [3, 3], 2: [4, 4]})
    settings[1].runs[0].facts = replace(FACTS, held_out="other")
    ranked = rank(settings)
    assert ranked.verdict.startswith("No verdict") and [s.gap for s in ranked.settings] == [None, None]
    pairs = [Setting({"beta": b}, {0: history(b, "val_accuracy", beta=b)}) for b in (0.1, 0.5)]
    assert (rank(pairs).metric, rank(pairs).settings[0].values) == ("val_accuracy", {"beta": 0.5})


def test_runs_made_by_hand_are_grouped_by_what_was_chosen_and_by_their_code(tmp_path):
    def labels(*folders):
        return {setting.label: list(setting.runs) for setting in settings_of(read_histories(folders))}

    a1, a2 = (make_run(tmp_path / f"a{s}_8", 3, seed=s, log_interval=s, learning_rate=1) for s in (1, 2))
    derived = make_run(tmp_path / "a3_8", 3, seed=3, batch_size=5, learning_rate=1)
    assert labels(a1, a2, derived) == {"batch_size=32": [1, 2], "batch_size=5": [3]}
    b1, copy = (make_run(tmp_path / name, 3, seed=1, learning_rate=2) for name in ("b1_8", "copy_8"))
    edited = make_run(tmp_path / "gelu-seed=3_8", 3, replace(FACTS, code=["ed17"]), seed=3, learning_rate=1)
    assert labels(a1, a2, b1) == {"learning_rate=1": [1, 2], "learning_rate=2": [1]}
    assert labels(a1, a2, edited) == {"code=a": [1, 2], "code=gelu": [3]}
    assert labels(b1, copy) == {"run=b1_8": [1], "run=copy_8": [1]}
    assert "\nb1_8 and copy_8 repeat a" in str(rank(settings_of(read_histories([a1, b1, a2, copy]))))
    longer = make_run(tmp_path / "a4_8", 3, seed=4, learning_rate=1)
    write_jsonl(longer / "events.jsonl", [{"step": 5, "kind": "extend", "message": "Extended"}])
    assert labels(a1, a2, longer) == {"extended_at=never": [1, 2], "extended_at=5": [4]}
    assert "different code" in str(rank(settings_of(read_histories([b1, edited]))))

    said = run("scripts/report.py", a1, a2, b1).stderr
    assert str(rank(settings_of(read_histories([a1, a2, b1])))) in said
    assert (tmp_path / "comparison-figure.png").read_bytes().startswith(b"\x89PNG")


def test_lora_and_full_fine_tuning_are_two_settings(train):
    runs = [train(stage, stage, "--seed", seed).folder for seed, stage in enumerate(("sft", "lora"))]
    assert [setting.label for setting in settings_of(read_histories(runs))] == ["stage=sft", "stage=lora"]


def test_on_a_phone_the_interval_shows_and_the_title_is_words(tmp_path):
    names = [f"sft-learning_rate={i // 2}-seed={i % 2}-0a1b2c_8" for i in range(4)]
    runs = [
        make_run(tmp_path / name, i * i, seed=i % 2, learning_rate=i // 2) for i, name in enumerate(names)
    ]
    write_report(runs, tmp_path / "sft-learning_rate.html")
    write_report(runs[:1], tmp_path / "one.html")
    with open_browser() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 700})
        page.goto((tmp_path / "sft-learning_rate.html").as_uri())
        box = page.locator(".ranking td", has_text=" to ").bounding_box()
        assert box["x"] + box["width"] <= 360 and page.title() == "sft-learning_rate: 4 runs"
        page.goto((tmp_path / "one.html").as_uri())
        assert page.title() == "sft-learning_rate=0-seed=0"


@pytest.mark.parametrize("seeds", [1, 3])
def test_twelve_runs_have_twelve_colours(tmp_path, seeds):
    runs = [make_run(tmp_path / str(i), i, seed=i % seeds, learning_rate=i // seeds) for i in range(12)]
    write_report(runs, tmp_path / "all.html")
    assert len(set(re.findall('<g color="(.*?)"', (tmp_path / "all.html").read_text("utf-8")))) == 12


@pytest.mark.filterwarnings("ignore:Glyph")  # a machine may have no Chinese font
def test_text_stays_text_in_the_csv_and_the_figure(tmp_path):
    words = ["=1+1", "@SUM(A1)", "-2+3", "1-2", '诗,"词"', "a$_{$"]
    table, _, svg = write_up(
        rank(grid({w: [i, i + 0.5] for i, w in enumerate(words)}, "text_key")), tmp_path / "x"
    )
    assert table.read_bytes().startswith(b"\xef\xbb\xbf")
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [row["text_key"] for row in rows[::2]] == [*(f"'{word}" for word in words[:4]), *words[4:]]
    assert [float(row["val_loss"]) for row in rows] == [i / 2 for i in range(12)]
    assert "text_key=a$_{$" in svg.read_text("utf-8")
