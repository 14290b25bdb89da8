"""Under default settings nothing finished is destroyed, and weights say what they are."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch

import pocketmind
from pocketmind.model import InputError, load_model
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.scripts import convert_model, score_model
from pocketmind.trainer.report.status import read_status
from pocketmind.trainer.start import scaling, source_code
from tests.helpers import FIXTURES, command, linux_only, read_jsonl, run, write_jsonl
from tests.trainer.interference import assert_identical, run_stage, stop_at

NEVER = stop_at(10**9)  # the stage's own code is then that of a run which a test stops


def resumed(run):
    return any(event["kind"] == "resume" for event in run.events)


@pytest.mark.parametrize("more", [[], ["--recipe", "fast", "--max_minutes", 9]])
def test_restart_resumes_a_run_that_it_would_only_repeat(train, more):
    train("sft", "a", "--restart", *more, expect=143, before_step=stop_at(3))
    again = train("sft", "a", "--restart", "--log_interval", 2, *more, before_step=NEVER)
    assert resumed(again) and again.status["state"] == "finished"
    assert not resumed(train("sft", "a", "--restart", *more, before_step=NEVER))


@pytest.mark.parametrize("change", ["a setting", "the data", "the code", "the reward", None])
def test_restart_starts_over_after_any_change(train, toy, tmp_path, monkeypatch, change):
    reward = shutil.copy(FIXTURES / "rl/fond_of_cats.py", tmp_path)
    data = write_jsonl(tmp_path / "chats.jsonl", read_jsonl(toy.chats))
    flags = ["--restart", "--data_path", data, "--reward", reward, "--max_steps", 3]
    train("grpo", "a", *flags, expect=143, before_step=stop_at(2))
    if change == "the data":
        write_jsonl(data, read_jsonl(toy.chats)[1:])
    elif change == "the code":
        monkeypatch.setattr(source_code, "_OUR_HASH", b"edited")
    elif change == "the reward":
        (tmp_path / "fond_of_cats.py").write_text("def reward(reply, record): return len(reply)")
    flags += ["--seed", 1] * (change == "a setting")
    assert resumed(train("grpo", "a", *flags, before_step=NEVER)) == (change is None)


@pytest.mark.parametrize("how", [["--extend", "--max_steps", 9], ["--restart", "--seed", 1]])
def test_finished_weights_are_set_aside_and_adapters_find_them(train, toy, tmp_path, capsys, how):
    base = train("sft", "a")
    adapter = train("lora", "a", "--from_weight", "run", "--save_weight", "run_lora").path.with_name(
        "run_lora_32.pth"
    )
    shutil.rmtree(adapter.with_suffix(""))  # which has a copy of the base too

    def score():
        flags = ["--out_dir", tmp_path / "a", "--weight", "run", "--lora_name", "run_lora"]
        capsys.readouterr()
        score_model.main([str(flag) for flag in (*flags, "--data_path", toy.chats, "--json")])
        return json.loads(capsys.readouterr().out)

    before = score()
    assert run_stage("sft", ["--config", base.folder / "config.yaml", *how]) == 0
    assert_identical(torch.load(tmp_path / "a/kept/run_32.1.pth"), base.weights)
    assert not torch.equal(*(weights["lm_head.weight"] for weights in (torch.load(base.path), base.weights)))
    assert score() == before
    train("sft", "b", "--from_weight", adapter)


def test_an_automatic_width_replaces_no_other_run(train, stage_flags, toy, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "best_width", lambda *_: (32, 1e6))
    auto = ["--data_path", toy.text, "--out_dir", tmp_path / "a", "--save_weight", "run", "--max_steps", 4]
    auto += ["--preset", "auto", "--restart", "--tokenizer_path", toy.folder, "--batch_size", 2]
    train("pretrain", "a", expect=143, before_step=stop_at(2))
    with pytest.raises(InputError, match="another run, and unfinished"):
        run_stage("pretrain", auto)
    finished = train("pretrain", "a")
    assert run_stage("pretrain", auto, stop_at(2)) == 143
    assert_identical(torch.load(tmp_path / "a/kept/run_32.1.pth"), finished.weights)
    monkeypatch.setattr(scaling, "best_width", lambda *_: (64, 1e6))
    assert run_stage("pretrain", auto, NEVER) == 0 and not (tmp_path / "a/run_64").exists()  # it resumed


def test_a_tokenizer_that_pretraining_made_belongs_to_its_data(toy, tmp_path):
    def tokenizer_of(data, **more):
        settings = {"d_model": 16, "n_layers": 1, "max_steps": 1, "batch_size": 2, "accumulation_steps": 1}
        result = pocketmind.train("pretrain", data_path=data, out_dir=tmp_path, **settings, **more)
        return load_model(result.weights).tokenizer.fingerprint

    trial = write_jsonl(tmp_path / "trial.jsonl", read_jsonl(toy.text)[:5])
    of_trial = tokenizer_of(trial)
    assert tokenizer_of(trial, save_weight="again") == of_trial != tokenizer_of(toy.text, restart=True)
    assert tokenizer_of(trial, save_weight="again") == of_trial  # that run is still finished
    run("trainer/train_tokenizer.py", "--data_path", toy.chats, "--out_dir", tmp_path, "--restart")
    assert tokenizer_of(trial, restart=True) == Tokenizer.load(tmp_path).fingerprint != of_trial


def test_a_slow_run_saves_every_few_minutes(train, monkeypatch):
    clock, saved = [0.0], {}
    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1])

    def a_minute_passes(run):
        saved[run.progress.step] = int(run.folder.checkpoints()[0].stem.partition("_")[2])
        clock.append(clock[-1] + 61)

    train("lora", "a", "--max_steps", 8, before_step=dict.fromkeys(range(1, 9), a_minute_passes))
    assert list(saved.values()) == [0, 0, 0, 3, 3, 3, 6, 6]


def test_a_lora_run_stores_its_base_once_and_resumes_without_the_original(train, toy, tmp_path):
    whole, base = train("lora", "whole"), shutil.copy(toy.base, tmp_path)
    stopped = train(
        "lora", "a", "--from_weight", base, "--save_interval", 1, expect=143, before_step=stop_at(3)
    )
    assert all(
        ".lora." in key for key in torch.load(stopped.folder / "checkpoint_0000003.pt")["state"]["weights"]
    )
    (tmp_path / toy.base.name).unlink()
    finished = train("lora", "a", "--from_weight", base)
    assert_identical(finished.weights, whole.weights)
    assert [path.name.partition("_")[0] for path in sorted(finished.folder.glob("*.pt*"))] == [
        "base",
        "checkpoint",
    ]
    merged = load_model(finished.folder / "checkpoint_0000006.pt").model.state_dict()
    assert_identical(merged, load_model(toy.base, lora_path=whole.path).model.state_dict())


@pytest.mark.parametrize("stage", ["pretrain", "lora"])
def test_a_finished_run_is_finished_without_its_checkpoint(train, capsys, stage):
    done = train(stage, "a", "--save_interval", 2)
    (checkpoint,) = done.folder.glob("checkpoint_*")
    checkpoint.write_bytes(b"damaged")
    assert_identical(train(stage, "a").weights, done.weights)
    checkpoint.unlink()
    assert_identical(train(stage, "a").weights, done.weights)
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(InputError, match="differs from this command in seed"):
        train(stage, "a", "--seed", 1)
    with pytest.raises(InputError, match="or no checkpoint"):
        train(stage, "a", "--extend", "--max_steps", 9)


def wait_for_step(log, step):
    deadline = time.monotonic() + 120
    while not (log.exists() and f'"step": {step}, ' in log.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


HANGS = """
import pathlib, re, time
def reward(reply, record):
    log = pathlib.Path(__file__).with_name("run_32") / "metrics.jsonl"
    if '"step": 2, ' in log.read_text():
        try:
            {}
        except Exception:
            pass
    return len(reply)
"""


@linux_only
@pytest.mark.parametrize(
    ("hang", "flags", "code"),
    [
        ("time.sleep(999)", [], 143),
        ("re.match('(a+)+b', 'a' * 99)", ["--reward_timeout", 1], 1),
        ("time.sleep(999)", ["--max_minutes", 0.1], 1),
    ],
    ids=["SIGTERM", "--reward_timeout", "--max_minutes"],
)
def test_a_reward_that_hangs_loses_no_step(stage_flags, tmp_path, hang, flags, code):
    (tmp_path / "slow.py").write_text(HANGS.format(hang))
    flags = stage_flags("grpo", tmp_path, "--reward", tmp_path / "slow.py", *flags)
    with subprocess.Popen(
        command("trainer/train_grpo.py", *flags), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_for_step(tmp_path / "run_32/metrics.jsonl", 2)
            if code == 143:
                time.sleep(1)
                process.terminate()
            said = process.communicate(timeout=100)[1]
        finally:
            process.kill()
    assert process.returncode == code and (code == 143 or "slow.py, line 7" in said), said
    assert (tmp_path / "run_32/checkpoint_0000002.pt").exists()


def test_a_rewards_error_in_the_last_validation_can_be_resumed(train, tmp_path):
    reward, works = tmp_path / "r.py", "def reward(reply, record): return len(reply)"
    reward.write_text(works)
    whole = train("grpo", "whole", "--reward", reward)
    log = tmp_path / "a/run_32/metrics.jsonl"
    reward.write_text(f"{works} / ('\"step\": 6, ' not in open({str(log)!r}).read())")
    with pytest.raises(pocketmind.RunError, match="ZeroDivisionError"):
        train("grpo", "a", "--reward", reward)
    with pytest.raises(InputError, match="not finished: it failed at step 6"):
        train("sft", "a", "--from_weight", "run", "--save_weight", "next")
    reward.write_text(works)
    fixed = train("grpo", "a", "--reward", reward)
    assert fixed.status["state"] == "finished" and fixed.val_rewards == whole.val_rewards
    assert_identical(fixed.weights, whole.weights)


@linux_only
def test_a_pause_uses_none_of_the_runs_time(stage_flags, tmp_path):
    flags = stage_flags("pretrain", tmp_path, "--max_steps", 10**6, "--max_minutes", 0.1, "--recipe", "fast")
    with subprocess.Popen(command("trainer/train_pretrain.py", *flags), stderr=subprocess.DEVNULL) as process:
        wait_for_step(tmp_path / "run_32/metrics.jsonl", 1)
        process.send_signal(signal.SIGSTOP)
        time.sleep(7)
        process.send_signal(signal.SIGCONT)
    rates = [line["lr"] for line in read_jsonl(tmp_path / "run_32/metrics.jsonl") if "lr" in line]
    assert process.returncode == 0 and rates[-1] < max(rates) / 3


def test_by_name_only_finished_weights_are_trained_on_or_exported(train, toy, tmp_path, capsys):
    stopped = train("pretrain", "a", "--max_steps", 5000, expect=143, before_step=stop_at(3))
    by_name = ["--weight", "run", "--out_dir", str(tmp_path / "a")]
    for use in (
        lambda: train("sft", "a", "--from_weight", "run", "--save_weight", "next"),
        lambda: train("distill", "a", "--from_teacher_weight", "run", "--save_weight", "next"),
        lambda: convert_model.main([*by_name, "--to", "pth"]),
    ):
        with pytest.raises(InputError, match="stopped at step 3 of 5,000") as refusal:
            use()
        assert str(stopped.path) in str(refusal.value)
    capsys.readouterr()
    train("sft", "b", "--from_weight", stopped.path)
    score_model.main([*by_name, "--data_path", str(toy.text)])
    assert capsys.readouterr().err.count("is not finished: it stopped at step 3 of 5,000") == 2


def test_a_run_writes_over_its_own_weights_and_keeps_any_others(train, toy, tmp_path):
    stopped, kept = train("pretrain", "a", expect=143, before_step=stop_at(3)), tmp_path / "a/kept"
    flags = ["--restart", "--seed", 1, "--save_interval", 1]
    train("pretrain", "a", *flags, expect=143, before_step=stop_at(2))
    train("pretrain", "a", *flags, before_step={4: lambda _: shutil.copy(toy.base, stopped.path)})
    assert sorted(path.name for path in kept.iterdir()) == ["run_32.1.pth", "run_32.2.pth"]
    assert_identical(torch.load(kept / "run_32.1.pth"), stopped.weights)
    assert (kept / "run_32.2.pth").read_bytes() == toy.base.read_bytes()


def test_finished_weights_that_are_put_back_are_kept_again(train, tmp_path):
    done, kept = train("pretrain", "a"), tmp_path / "a/kept/run_32.1.pth"
    train("pretrain", "a", "--restart", "--max_steps", 9, expect=143, before_step=stop_at(2))
    kept.replace(done.path)
    train("pretrain", "a", "--max_steps", 9)
    assert any(
        torch.equal(torch.load(path)["lm_head.weight"], done.weights["lm_head.weight"])
        for path in kept.parent.iterdir()
    )
    done.path.write_bytes(b"not weights")
    train("pretrain", "a", "--max_steps", 9)
    assert b"not weights" in [path.read_bytes() for path in kept.parent.iterdir()]


@pytest.mark.parametrize("stage", ["lora", "dpo", "grpo"])
def test_a_kill_after_any_file_is_written_changes_nothing(train, tmp_path, monkeypatch, stage):
    flags, copies, move = ["--max_steps", 3, "--save_interval", 2, "--eval_interval", 1], [], os.replace

    def move_and_copy(partial, path):  # the copy is what a kill would leave
        move(partial, path)
        if "cache" not in Path(path).parts and threading.current_thread().name != "report":
            copies.append(f"killed after {len(copies)} {Path(path).name}")
            shutil.copytree(tmp_path / "whole", tmp_path / copies[-1])

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", move_and_copy)
        whole = train(stage, "whole", *flags)
    assert sum("checkpoint" in name for name in copies) == 3
    for name in copies:
        status = read_status(tmp_path / name / "run_32")
        was_training = status and not (tmp_path / name / "run_32/checkpoint_0000003.pt").exists()
        saved = [int(path.stem[-7:]) for path in (tmp_path / name).glob("*/checkpoint_*.pt")]
        assert not status or status.step >= max(saved)
        again = train(stage, name, *flags)
        assert_identical(again.weights, whole.weights)
        assert (again.losses, again.val_losses, again.val_rewards) == (
            whole.losses,
            whole.val_losses,
            whole.val_rewards,
        )
        assert (again.status["state"], again.status["outcome"]) == ("finished", whole.status["outcome"])
        assert "<b>Finished</b>" in (again.folder / "report.html").read_text("utf-8")
        assert {p.name for p in (tmp_path / name).rglob("*.pth")} == {
            p.name for p in whole.path.parent.rglob("*.pth")
        }
        assert any("was killed" in event["message"] for event in again.events) == bool(was_training), name


def test_an_older_file_is_judged_by_its_runs_status(tmp_path, train):
    shutil.copy(FIXTURES / "v1/pretrain_8.pth", tmp_path)
    flags = ["--from_weight", "pretrain", "--out_dir", tmp_path, "--data_path", FIXTURES / "v1/chats.jsonl"]
    shutil.copytree(FIXTURES / "v3/plus_8", tmp_path / "pretrain_8")
    with pytest.raises(InputError, match="stopped at step 2 of 5"):
        run_stage("sft", flags)


@pytest.mark.parametrize("stage", ["sft", "lora"])
def test_patience_ends_with_the_best_weights(train, toy, tmp_path, capsys, stage):
    chats = read_jsonl(toy.chats)
    flags = ["--data_path", write_jsonl(tmp_path / "few.jsonl", chats[:3]), "--learning_rate", 0.02]
    flags += ["--val_path", write_jsonl(tmp_path / "val.jsonl", chats[3:]), "--max_steps", 200]
    ended = train(stage, "a", *flags, "--eval_interval", 2, "--patience", 3)
    best, last = min(ended.val_losses.values()), ended.val_losses[max(ended.val_losses)]
    model = ["--weight", toy.base, "--lora_name", ended.path] if stage == "lora" else ["--weight", ended.path]
    capsys.readouterr()
    score_model.main(
        [str(flag) for flag in (*model, "--data_path", tmp_path / "val.jsonl", "--max_seq_len", 96, "--json")]
    )
    said = capsys.readouterr()
    assert (
        f'"loss": {best:.3f}'[:-1] in said.out and best < last - 0.01 and "kept its best weights" in said.err
    )
    ended.path.unlink()
    assert_identical(train(stage, "a", *flags, "--eval_interval", 2, "--patience", 3).weights, ended.weights)
