"""The commands of docs/poems.md, on a few made-up poems: random characters in the four forms."""

import json
import random

import pytest

from examples.poems import FORMS, form_of
from tests.helpers import read_jsonl, run
from tests.test_readme import commands

FIVE, SEVEN = "一二三四五，六七八九十。", "一二三四五六七，八九十百千萬億。"


@pytest.mark.parametrize(
    ("couplets", "form"),
    [
        ([FIVE] * 2, "五言絕句"),
        ([SEVEN] * 2, "七言絕句"),
        ([FIVE] * 4, "五言律詩"),
        ([SEVEN] * 4, "七言律詩"),
        ([FIVE] * 3, None),
        ([FIVE, SEVEN], None),
        ([FIVE, FIVE[1:]], None),
        ([FIVE, FIVE.replace("三", "\ufffd")], None),
        ([FIVE, FIVE[:-1]], None),
    ],
)
def test_a_form_is_the_number_and_length_of_the_lines(couplets, form):
    assert form_of("\n".join(couplets)) == form


def test_the_pages_commands_run_and_no_test_title_is_trained_on(tmp_path):
    draw, folder = random.Random(0), tmp_path / "chinese-poetry/全唐诗"

    def words(count):
        return "".join(draw.choices("春夏秋冬山水風月花鳥", k=count))

    shapes = [*FORMS.values(), (6, 3)] * 60
    poems = [
        {"title": words(6), "paragraphs": [f"{words(size)}，{words(size)}。" for _ in range(couplets)]}
        for size, couplets in shapes
    ]
    folder.mkdir(parents=True)
    (folder / "poet.tang.0.json").write_text(json.dumps(poems))
    short = {"trainer/train_": ["--max_steps", 2, "--use_compile", 0, "--d_model", 16, "--n_layers", 1]}
    for program, script, *flags in commands("docs/poems.md"):
        if program == "python" and script != "-m":
            if "judge" in flags:
                tests = tmp_path / "dataset/poems/test.jsonl"
                unseen = {test["title"] for test in read_jsonl(tests)}
                tests.write_bytes(b"".join(tests.read_bytes().splitlines(keepends=True)[:2]))
            flags = [flag.replace("_128", "_16") for flag in flags] + short.get(script[:14], [])
            done = run(script, *flags, cwd=tmp_path, env={"POCKETMIND_INSTALLED": "1"})
    assert "0 of 2 poems have the form" in done.stdout
    trained = {row["question"].partition("：")[2] for row in read_jsonl(tmp_path / "dataset/poems/sft.jsonl")}
    assert len(unseen) == 200 and trained and not trained & unseen
