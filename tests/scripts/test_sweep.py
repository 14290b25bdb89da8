"""Sweeps of real runs. tests/trainer/test_ranking.py has the statistics."""

import json
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from scipy import stats

import pocketmind
from pocketmind.model.loading import read_weights
from pocketmind.scripts.sweep import main
from pocketmind.scripts.sweeping.inputs import Inputs
from pocketmind.scripts.sweeping.training import Progress, find_devices
from pocketmind.scripts.sweeping.trials import make_trials
from pocketmind.trainer.report.status import read_facts, read_status
from pocketmind.trainer.stage import stages
from tests.helpers import FIXTURES, ROOT, command, linux_only, read_jsonl, run, write_jsonl
from tests.model.formats.models import export


@pytest.fixture
def flags(toy, tmp_path):
    short = ["--max_steps", 4, "--batch_size", 4, "--accumulation_steps", 1, "--max_seq_len", 64]
    return ["pretrain", "--data_path", toy.text, "--out_dir", tmp_path / "out", *toy.shape, *short]


@pytest.fixture
def sweep(capfd):
    def call(*flags):
        capfd.readouterr()
        main([*map(str, flags), "--json"])
        return json.loads(capfd.readouterr().out)

    return call


def written(out_dir):
    return {path: path.stat().st_mtime_ns for path in out_dir.glob("*.pth")}


def test_it_ranks_the_runs_that_train_gives_and_trains_nothing_twice(flags, sweep, toy, tmp_path):
    out = tmp_path / "out"
    done = run("scripts/sweep.py", *flags, "--vary", "learning_rate=1e-5,1e-2", "--seeds", 2)
    assert done.stdout.splitlines()[1].startswith("learning_rate=0.01 ") and "edge of its grid" in done.stdout
    assert "[4/4]" in done.stderr and "ETA" in done.stderr
    before = written(out)

    result = sweep(*flags, "--vary", "learning_rate=0.003,0.01,0.00001", "--device", "cpu,cpu")
    assert len(before) == 4 and len(written(out)) == 9 and before.items() <= written(out).items()
    assert len(list(out.glob("tokenizer*.json"))) == 2  # it, and the note of what it was made from
    assert len([path for path in (out / "cache").iterdir() if path.is_dir()]) == 1
    assert [setting["values"]["learning_rate"] for setting in result["settings"]] == [0.01, 0.003, 1e-5]
    best, second, _ = (
        [read_jsonl(out / folder / "metrics.jsonl")[-1]["val_loss"] for folder in setting["runs"]]
        for setting in result["settings"]
    )
    assert result["settings"][1]["mean"] == pytest.approx(sum(second) / 3)
    interval = tuple(stats.ttest_rel(second, best).confidence_interval())
    assert result["settings"][1]["gap_interval"] == pytest.approx(interval, abs=1e-6)
    assert [(out / name).suffix for name in result["files"] if (out / name).stat().st_size] == [
        ".csv",
        ".png",
        ".svg",
        ".html",
    ]

    by_hand = {flag[2:]: value for flag, value in zip(flags[1::2], flags[2::2], strict=True)}
    alone = pocketmind.train("pretrain", **by_hand, learning_rate=0.003, seed=1338, save_weight="alone")
    assert alone.metrics[-1]["val_loss"] == pytest.approx(second[1], abs=1e-5)
    assert result["verdict"] in run("scripts/report.py", "--out_dir", out, "pretrain").stderr


def test_other_flags_make_other_runs_and_other_data_is_refused(flags, sweep, toy, tmp_path, monkeypatch):
    data = shutil.copy(toy.text, tmp_path / "text.jsonl")
    flags += ["--data_path", data, "--tokenizer_path", toy.folder, "--seeds", 1]
    short, long = (sweep(*flags, "--max_steps", steps)["settings"][0] for steps in (2, 3))
    assert short["runs"] != long["runs"] and short["mean"] != long["mean"]
    write_jsonl(data, read_jsonl(data)[5:])
    before = written(tmp_path / "out")
    with pytest.raises(pocketmind.InputError, match="the training data"):
        sweep(*flags, "--max_steps", 3, "--seeds", 2)
    assert written(tmp_path / "out") == before
    monkeypatch.setattr("pocketmind.scripts.sweeping.training.say", (said := []).append)
    assert sweep(*flags, "--max_steps", 3, "--restart")["settings"][0]["mean"] != long["mean"]
    assert said[0].startswith("1 of 1 runs to train") and said[1].startswith("[1/1]")


def test_tokenizers_are_compared_in_bits_per_byte(flags, sweep, tmp_path):
    result = sweep(*flags, "--vary", "vocab_size=270,300", "--seeds", 1)
    assert result["metric"] == "val_bpb" and "too close" in result["verdict"]
    for setting in result["settings"]:
        assert setting["mean"] == read_jsonl(tmp_path / setting["runs"][0] / "metrics.jsonl")[-1]["val_bpb"]


def test_other_data_shares_a_tokenizer_and_a_held_out_file(flags, sweep, toy, tmp_path):
    records = read_jsonl(toy.text)
    a, b, held = (write_jsonl(tmp_path / f"诗 {i}.jsonl", records[i::3]) for i in range(3))
    flags = [flags[0], *flags[3:], "--val_path", held, "--seeds", 1]
    result = sweep(*flags, "--vary", f"data_path={a},{b}")
    first, second = (read_facts(tmp_path / setting["runs"][0]) for setting in result["settings"])
    assert (first.tokenizer, first.held_out) == (second.tokenizer, second.held_out)
    assert first.inputs != second.inputs and result["metric"] == "val_loss"


@linux_only
def test_a_run_that_fails_or_dies_does_not_stop_the_rest(stage_flags, tmp_path):
    killer, cats = tmp_path / "killer.py", FIXTURES / "rl" / "fond_of_cats.py"
    killer.write_text("import os\n\ndef reward(reply, record):\n    os.kill(os.getpid(), 9)\n")
    flags = stage_flags("grpo", tmp_path, "--max_steps", 1, "--seeds", 1, "--json")
    del flags[flags.index("--reward") : flags.index("--reward") + 2]
    done = run("scripts/sweep.py", "grpo", *flags, "--vary", f"reward={killer},nothing,{cats}", expect=1)
    result = json.loads(done.stdout)
    assert [setting["states"] for setting in result["settings"]] == [["finished"], ["failed"], ["failed"]]
    assert result["metric"] == "val_reward" and "code -9" in done.stderr and "2 of the 3" in done.stderr


def test_a_run_that_diverged_is_marked_and_not_trained_again(flags, sweep, tmp_path):
    flags += ["--vary", "learning_rate=1e9,1e-3", "--seeds", 1]
    first = sweep(*flags)
    assert [setting["states"] for setting in first["settings"]] == [["finished"], ["diverged"]]
    status = read_status(tmp_path / first["settings"][1]["runs"][0])
    assert sweep(*flags) == first and read_status(tmp_path / first["settings"][1]["runs"][0]) == status


def test_a_run_that_was_rolled_back_does_not_win_and_each_sweep_keeps_its_page(flags, sweep, tmp_path):
    first = sweep(*flags, "--vary", "learning_rate=1e-4,5", "--seeds", 1, "--max_steps", 6)
    assert [(s["states"], s["mean"] is None) for s in first["settings"]] == [
        (["finished"], False),
        (["finished"], True),
    ]
    assert first["verdict"].startswith("No verdict") and first["notes"][-1].endswith("learning_rate below 5.")
    other = sweep(*flags, "--vary", "learning_rate=1e-4", "--seeds", 1, "--max_steps", 6)
    assert [Path(each["files"][-1]).stem for each in (first, other)] == [
        "pretrain-learning_rate",
        "pretrain-learning_rate-2",
    ]


@pytest.mark.parametrize("replaced", ["text.jsonl", "out/tokenizer.json"])
def test_its_inputs_are_fixed_when_it_starts(flags, sweep, toy, tmp_path, monkeypatch, replaced):
    data, ended = shutil.copy(toy.text, tmp_path / "text.jsonl"), Progress.ended

    def replace_a_file(progress, trial):
        shutil.copy(toy.chats if "jsonl" in replaced else toy.folder / "tokenizer.json", tmp_path / replaced)
        ended(progress, trial)

    monkeypatch.setattr(Progress, "ended", replace_a_file)
    flags += ["--data_path", data, "--seeds", 2]
    if "jsonl" in replaced:
        with pytest.raises(pocketmind.InputError, match=r"text\.jsonl changed while the sweep ran"):
            sweep(*flags)
    else:
        first, second = (read_facts(tmp_path / folder) for folder in sweep(*flags)["settings"][0]["runs"])
        assert first.tokenizer == second.tokenizer != toy.tokenizer.fingerprint


@pytest.mark.parametrize("replaced", ["folder/model.safetensors", "full_sft_32.pth"])
def test_a_transformers_folder_and_an_unnamed_teacher_are_inputs_too(toy, tmp_path, replaced):
    export(read_weights(toy.base), tmp_path, "transformers", output="folder")
    shutil.copy(toy.base, tmp_path / "full_sft_32.pth")
    flags = {"from_weight": tmp_path / "folder", "teacher_hidden_size": 32, "data_path": toy.chats}
    inputs = Inputs(make_trials(stages()["distill"], {}, 1, flags | {"out_dir": tmp_path}))
    inputs.check()
    (tmp_path / replaced).write_bytes(b"other weights")
    with pytest.raises(pocketmind.InputError, match=f"{Path(replaced).name} changed while"):
        inputs.check()


def test_at_equal_time_the_seeds_share_what_a_timing_derived(flags, sweep, toy, tmp_path):
    del flags[flags.index("--max_steps") : flags.index("--max_seq_len")]
    data = shutil.copy(toy.text, tmp_path / "text.jsonl")
    flags += ["--recipe", "fast", "--max_minutes", 0.005, "--seeds", 2, "--data_path", data]
    folders = [tmp_path / folder for folder in sweep(*flags)["settings"][0]["runs"]]
    first, second = map(read_facts, folders)
    assert first.step_size == second.step_size and "batch_size" in {*second.given} - {*first.given}

    settings = folders[1] / "config.yaml"  # as if that timing had been far off
    settings.write_text(re.sub(r"(?m)^batch_size: .*", "batch_size: 57", settings.read_text()))
    write_jsonl(data, read_jsonl(data)[5:])
    assert sweep(*flags, "--restart")["settings"][0]["mean"]
    again, second = map(read_facts, folders)
    assert again.step_size == second.step_size != 57 and again.inputs == second.inputs != first.inputs


SHORT_OF_MEMORY = """
from pathlib import Path

import torch

from pocketmind.model import Transformer


class build(Transformer):
    def hidden_states(self, tokens, layout):
        is_tight = self.config.d_model == 32 and Path(__file__).with_name("tight").exists()
        if is_tight and torch.is_grad_enabled() and len(tokens) > 28:
            raise torch.OutOfMemoryError("injected")
        return super().hidden_states(tokens, layout)
"""


def test_a_run_that_cut_its_samples_has_no_score_until_it_is_restarted(flags, sweep, tmp_path):
    (tmp_path / "idea.py").write_text(SHORT_OF_MEMORY)
    (tmp_path / "tight").touch()
    flags += ["--idea", tmp_path / "idea.py", "--seeds", 1, "--max_seq_len", 32]
    (cut,) = sweep(*flags)["settings"]
    assert (cut["states"], cut["mean"]) == (["finished"], None)
    (tmp_path / "tight").unlink()
    (whole,) = sweep(*flags, "--restart")["settings"]
    assert whole["runs"] == cut["runs"] and whole["mean"]


@linux_only
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_when_it_is_stopped_its_run_saves_and_then_resumes(flags, sweep, tmp_path, stop):
    flags += ["--max_steps", 150, "--batch_size", 1, "--seeds", 1]
    with subprocess.Popen(command("scripts/sweep.py", *flags), stderr=subprocess.PIPE, text=True) as process:
        while not any('"lr"' in path.read_text() for path in tmp_path.glob("out/*/metrics.jsonl")):
            assert process.poll() is None
            time.sleep(0.01)
        children = psutil.Process(process.pid).children()
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()  # which ends once every child has
    assert children and process.returncode == (130 if stop == signal.SIGINT else -9)
    (folder,) = (path.parent for path in tmp_path.glob("out/*/status.json"))
    assert read_status(folder).state == "stopped"
    assert sweep(*flags)["settings"][0]["states"] == ["finished"]
    assert "resume" in [event["kind"] for event in read_jsonl(folder / "events.jsonl")]


def test_each_gpu_gets_a_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert find_devices("auto") == find_devices("cuda") == ["cuda:0", "cuda:1", "cuda:2"]
    assert find_devices("cpu") == ["cpu"]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (["--vary", "lerning_rate=1,2"], "Did you mean learning_rate"),
        (["--vary", "learning_rate"], "takes a setting and its values"),
        (["--vary", "learning_rate=1,,2"], "takes a setting and its values"),
        (["--vary", "restart=0,1"], "takes a setting and its values"),
        (["--vary", "learning_rate=1,fast"], "expected a number"),
        (["--vary", "seed=1,2"], "Use --seeds"),
        (["--vary", "hidden_size=32,64"], "d_model is given twice"),
        (["--vary", "dedup=off,exact"], "Give --val_path"),
        (["--val_fraction", 0], "compared on held-out data"),
        (["--seeds", 0], "at least 1"),
        (["--extend"], "no --extend"),
        (["--data_path", "missing.jsonl"], "not found"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, sweep, tmp_path, wrong, message):
    with pytest.raises(pocketmind.InputError, match=message):
        sweep(*flags, *wrong)
    assert not list(tmp_path.iterdir())


def test_the_manuals_edit_is_swept_and_no_edit_goes_unseen(flags, tmp_path):
    tree = tmp_path / "tree"
    for folder in ("pocketmind", "model", "dataset", "trainer", "scripts"):
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("*.jsonl"))

    def edit(name, old, new):
        text = (tree / name).read_text("utf-8")
        assert text.count(old) == 1
        (tree / name).write_text(text.replace(old, new), "utf-8")

    def sweep(values, *more, expect=0):
        return run(tree / "scripts/sweep.py", *flags, "--seeds", 1, "--vary", values, *more, expect=expect)

    page = (ROOT / "docs/experiments.md").read_text("utf-8")
    for name, diff in re.findall(r"```diff\n--- (\S+)\n(.*?)```", page, re.DOTALL):
        for part in diff.split("@@\n"):
            lines = part.splitlines(keepends=True)
            edit(name, *("".join(line[1:] for line in lines if line[0] != other) for other in "+-"))
    said = sweep("activation=silu,gelu").stdout
    assert "activation=gelu" in said and "too close to call with 1 seed" in said

    before = written(tmp_path / "out")
    edit("trainer/loop.py", "    optimizer.step()\n", "    optimizer.step()\n    optimizer.step()\n")
    assert "--allow_edits" in sweep("activation=silu,relu", expect=2).stderr
    assert written(tmp_path / "out") == before
    assert "different code" in sweep("activation=silu,relu", "--allow_edits").stdout
    again = sweep("activation=silu,relu", "--restart")
    assert "different code" not in again.stdout and "1 of 2 runs to train" in again.stderr
