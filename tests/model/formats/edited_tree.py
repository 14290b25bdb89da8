"""A copy of the source, for tests that change the model as a user does."""

import shutil

from tests.helpers import ROOT


def copy_source(tree):
    for name in (
        "pocketmind",
        "model",
        "dataset",
        "trainer",
        "scripts",
    ):  # no data: a user's corpus may be in dataset/
        for file in (ROOT / name).rglob("*.py"):
            copy = tree / file.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    shutil.copy(ROOT / "eval_model.py", tree)
    return tree


def replace_in_model(tree, old, new):
    files = [file for file in (tree / "model").rglob("*.py") if file.parent.name != "formats"]
    holders = [file for file in files if old in file.read_text("utf-8")]
    assert holders, f"no file of the model holds {old}"
    for file in holders:
        file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")
