import json
import os
import re

import pytest
import yaml

from pocketmind.trainer.report.page import write_report
from pocketmind.trainer.report.svg_chart import Line, line_chart
from tests.browser import open_browser, watched_page
from tests.helpers import run, write_jsonl

MARKUP = '</td></title></svg><script>alert(1)</script><img src="x" onerror="alert(2)">&amp;'


def make_run(folder, steps=20, text="从前有座山", **settings):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"seed": 1, **settings}), encoding="utf-8")
    usual = {"lr": 5e-4, "grad_norm": 0.5, "tokens_per_s": 9000, "peak_memory_mb": 300}
    lines = [{"step": s, "loss": 2 + 6 / s, "elapsed_s": 200 * s, **usual} for s in range(1, steps + 1)]
    write_jsonl(folder / "metrics.jsonl", [*lines, {"step": steps, "val_loss": 2.75, "val_bpb": 1.25}])
    events = [
        {"step": 5, "kind": "out_of_memory", "message": text},
        {"step": 9, "kind": "sample", "prompt": text, "text": text},
    ]
    write_jsonl(folder / "events.jsonl", events)
    return folder


def report_of(folder):
    write_report([folder], folder / "report.html")
    return (folder / "report.html").read_text(encoding="utf-8")


def titles(page):
    return re.findall(r"<figure><h3>(.*?)</h3>", page)


def test_in_a_browser_everything_shows_and_text_stays_text(tmp_path):
    runs = [
        make_run(tmp_path / "a&b", text=MARKUP, note=MARKUP),
        make_run(tmp_path / "预训练", 40, note="plain"),
    ]
    write_report(runs, tmp_path / "both.html")
    with open_browser() as browser:
        page, addresses, surprises = watched_page(browser)
        page.goto((tmp_path / "both.html").as_uri())
        assert page.title() == "a&b · 预训练"
        assert page.locator("figure").count() == 6
        short, long = (line.bounding_box() for line in page.locator("figure").first.locator(".solid").all())
        assert short["height"] > 50 and long["width"] == pytest.approx(short["width"] * 39 / 19, rel=0.05)
        rows = [row.locator("td").all_text_contents() for row in page.locator("tr").all()]
        summary = page.locator("section").first.locator("dd").all_text_contents()
        assert summary == ["a&b", "20", "2.3", "2.75", "1.25", "2.75 at step 20", "1:06:40"]
        assert ["a&b", "5", "out of memory", MARKUP] in rows and ["a&b", "9", MARKUP] not in rows
        assert ["note", MARKUP, "plain"] in rows and ["seed", "1"] in rows
        assert page.locator("script, img").count() == 0
        page.get_by_role("link", name="Generated texts").click()
        assert ["a&b", "9", MARKUP] in [
            row.locator("td").all_text_contents() for row in page.locator("tr").all()
        ]
        assert page.locator("script, img").count() == 0
        assert (len(addresses), surprises) == (2, [])


def test_points_sit_where_the_axes_say():
    svg = line_chart("t", [Line("x", [(0, 2.0), (50, 6.0), (100, 4.0)], "red")], [], 100, from_zero=False)
    points = [tuple(map(float, p.split(","))) for p in re.search(r'points="(.*?)"', svg)[1].split()]
    heights = {
        label: float(y)
        for y, label in re.findall(r'class="grid" d="M\d+ ([\d.]+)H\d+"/><text.*?>(.*?)<', svg)
    }
    places = {label: float(x) for x, label in re.findall(r'<text x="([\d.]+)"[^>]*"middle">(.*?)<', svg)}
    assert [y for _, y in points] == [heights["2"], heights["6"], heights["4"]]
    assert [x for x, _ in points] == [places["0"], (places["40"] + places["60"]) / 2, places["100"]]
    assert heights["6"] < heights["2"]


def test_a_value_off_the_chart_is_an_arrow_and_not_a_point():
    lines = [
        Line("low", [(0, 0.7), (9, 0.6)], "red"),
        Line("high", [(0, 0.7), (5, 13.85), (9, 13.85)], "blue", True),
    ]
    svg = line_chart("t", lines, [], 9, from_zero=False, most_apart=3)
    heights = [float(point.split(",")[1]) for point in re.findall(r'points="(.*?)"', svg)[1].split()]
    assert svg.count("<circle") == 1 and svg.count("13.85, off the chart") == 2 and max(heights[1:]) < 0


def test_a_long_run_is_thinned_and_keeps_its_spike(tmp_path):
    write_jsonl(
        tmp_path / "metrics.jsonl", [{"step": s, "loss": 9 if s == 7777 else 2} for s in range(30_000)]
    )
    events = [
        {"step": s, "kind": kind, "text": f"at {s}."} for s in range(5000) for kind in ("skipped", "sample")
    ]
    write_jsonl(tmp_path / "events.jsonl", events)
    page = report_of(tmp_path)
    assert len(page) < 100_000
    assert min(float(p.split(",")[1]) for p in re.search(r'polygon points="(.*?)"', page)[1].split()) < 20
    samples = (tmp_path / "samples.html").read_text(encoding="utf-8")
    assert "at 0." in samples and "at 4999." in samples and "of 5,000" in page


def test_other_stages_and_values_that_cannot_be_drawn(tmp_path):
    lines = [
        {"step": 1, "loss": float("nan"), "grad_norm": float("inf"), "peak_memory_mb": None, "lr": 0.0},
        {"step": 2, "loss": 0.69, "accuracy": 0.5, "margin": -0.1, "expert_load": [0.4, 0.6], "novel": 3},
        {"step": 2, "val_loss": 0.7, "val_accuracy": 0.5},
    ]
    write_jsonl(tmp_path / "metrics.jsonl", lines)
    (tmp_path / "events.jsonl").write_text(json.dumps({"step": 1, "kind": "sample", "text": "\ud83d"}))
    page = report_of(tmp_path)
    expected = ["Loss", "Preference accuracy", "Reward margin", "Learning rate", "novel"]
    assert titles(page) == [*expected, f"Expert load, {tmp_path.name}"]
    assert not re.search(r"\b(nan|inf)\b", page.partition("</h1>")[2])


def test_a_run_in_progress(tmp_path):
    assert "No step has been logged" in report_of(tmp_path)
    folder = make_run(tmp_path / "run")
    before = report_of(folder)
    for name, half in (
        ("metrics", b'{"step": 21, "loss": 2.'),
        ("events", '{"step": 21, "text": "山'.encode()[:-1]),
    ):
        with (folder / f"{name}.jsonl").open("ab") as file:
            file.write(half)
    assert report_of(folder) == before


def test_the_command(tmp_path):
    def report(*flags, expect=0):
        done = run("scripts/report.py", "--out_dir", tmp_path, *flags, expect=expect, cwd=tmp_path)
        return done.stderr if expect else done.stdout.strip()

    assert "no runs" in report(expect=2)
    old, new = make_run(tmp_path / "pretrain_512"), make_run(tmp_path / "full_sft_512")
    os.utime(old / "metrics.jsonl", (0, 0))
    assert report() == str(new / "report.html")
    for name in ("pretrain", "pretrain_512.pth", old / "metrics.jsonl"):
        assert report(name) == str(old / "report.html")
    assert report("pretrain", make_run(tmp_path / "other" / "pretrain_512")) == str(
        tmp_path / "comparison.html"
    )
    assert "other/pretrain_512" in (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert "full_sft_512, pretrain_512" in report("dpo", expect=2)
    assert ".html" in report("--output", old / "metrics.jsonl", expect=2)
    make_run(tmp_path / "pretrain_768")
    assert "pretrain_512, pretrain_768" in report("pretrain", expect=2)
