"""pocketmind.train, in this process, in a script and in a Jupyter kernel. test_packaging.py installs it."""

import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from torch.optim.optimizer import register_optimizer_step_pre_hook

import pocketmind
from pocketmind.trainer.objectives import log_probs, next_token_loss
from pocketmind.trainer.train_full_sft import STAGE as SFT
from tests.helpers import ROOT, read_jsonl, run
from tests.trainer.interference import assert_identical


@pytest.fixture
def settings(toy, tmp_path):
    given = {"from_weight": toy.base, "data_path": toy.chats, "out_dir": tmp_path, "max_seq_len": 96}
    return given | {"max_steps": 4, "batch_size": 8, "log_interval": 1, "device": "cpu", "dtype": "float32"}


def test_it_trains_what_the_command_does(settings, tmp_path):
    result = pocketmind.train("sft", **settings)
    assert (result.weights, result.folder) == (tmp_path / "full_sft_32.pth", tmp_path / "full_sft_32")
    assert result.state == json.loads((result.folder / "status.json").read_text())["state"] == "finished"
    assert result.metrics == read_jsonl(result.folder / "metrics.jsonl")
    assert pocketmind.train("sft", **settings | {"data_path": [str(settings["data_path"])]}) == result
    assert pocketmind.train("sft", config=result.folder / "config.yaml") == result

    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    run("trainer/train_full_sft.py", *flags, "--save_weight", "command")
    assert_identical(torch.load(result.weights), torch.load(tmp_path / "command_32.pth"))


@pytest.mark.parametrize(
    ("stage", "wrong", "message"),
    [
        ("stf", {}, "The stages are pretrain, sft"),
        ("sft", {"lerning_rate": 1}, "Did you mean learning_rate"),
        ("sft", {"beta": 1}, "no setting 'beta'"),
        ("sft", {"adamw_rate": 1}, "Did you mean adamw_learning_rate"),
        ("sft", {"max_steps": 2.5}, "whole number"),
        ("sft", {"save_weight": ["a", "b"]}, "not a list"),
        ("sft", {"data_path": [{"text": "a"}]}, "not a dict"),
        ("sft", {"restart": "no"}, "expected 0, 1"),
        ("sft", {"data_path": "missing.jsonl"}, "not found"),
    ],
)
def test_bad_input_raises_and_writes_nothing(settings, tmp_path, stage, wrong, message):
    with pytest.raises(pocketmind.model.InputError, match=message):
        pocketmind.train(stage, **settings | wrong)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, pocketmind.RunError])
def test_a_call_leaves_nothing_behind(settings, tmp_path, ending):
    models = []

    def objective(model, batch, config):
        models.append(weakref.ref(model))
        if ending is KeyboardInterrupt and len(models) == 9:
            signal.raise_signal(signal.SIGINT)
        loss, metrics = next_token_loss(model, batch, config)
        return loss * (torch.nan if ending is pocketmind.RunError and model.training else 1), metrics

    def the_process():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return set(threading.enumerate()), handlers, torch.get_rng_state().tolist(), list(sys.path)

    before, kept = the_process(), None
    try:
        pocketmind.train(replace(SFT, objective=objective), **settings)
    except (KeyboardInterrupt, pocketmind.RunError) as error:
        kept = error  # as a notebook does
    assert isinstance(kept, ending or type(None))
    threads, *rest = the_process()
    assert threads <= before[0] and rest == list(before[1:])
    assert models[0]() is None
    with FileLock(tmp_path / "full_sft_32/.lock", timeout=0):
        pass
    assert pocketmind.train("sft", restart=True, **settings).state == "finished"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda log_p: (-log_p.mean(), {}), "returns a mean"),
        (lambda log_p: -log_p.sum(), "must return"),
        (lambda log_p: (-log_p, {}), "must return"),
        (lambda log_p: (-log_p.sum(), {"n": log_p.sum().item()}), "must return"),
    ],
)
def test_the_usual_mistakes_in_an_objective_are_named(settings, mistake, message):
    stage = replace(SFT, objective=lambda model, batch, config: mistake(log_probs(model, batch)))
    with pytest.raises(pocketmind.InputError, match=message):
        pocketmind.train(stage, **settings)


def test_another_objective_is_another_run_and_is_not_taken_for_cross_entropy(settings):
    def halved(model, batch, config):
        return -log_probs(model, batch).sum() / 2, {}

    def third(model, batch, config):
        return -log_probs(model, batch).sum() / 3, {}

    result = pocketmind.train(replace(SFT, objective=halved), **settings)
    assert not any(line.keys() & {"val_bpb", "perplexity"} for line in result.metrics)
    assert pocketmind.train(replace(SFT, objective=halved), **settings) == result
    for stage in (replace(SFT, objective=third), SFT):
        with pytest.raises(pocketmind.InputError, match="its objective's code"):
            pocketmind.train(stage, **settings)


@pytest.mark.parametrize("recipe", ["classic", "fast"])
def test_the_optimizer_is_an_ordinary_one(settings, toy, recipe):
    seen = []

    def stand_still(optimizer, *_):
        if hasattr(optimizer, "parts"):
            optimizer.load_state_dict(state := optimizer.state_dict())  # which makes the groups anew
            seen.append(len(state["state"]))
            for group in optimizer.param_groups:
                group["lr"] = 0

    with register_optimizer_step_pre_hook(stand_still):
        result = pocketmind.train("sft", recipe=recipe, **settings)
    start = torch.load(toy.base)
    assert_identical(torch.load(result.weights), start)
    assert seen == [len(start) - 1] * 4 and {line["lr"] for line in result.metrics if "lr" in line} == {0}


def test_importing_loads_no_torch_and_nothing_under_a_second_name(tmp_path):
    (tmp_path / "model.py").write_text("MINE = True")
    program = (
        f"import sys; sys.path.append({str(ROOT)!r}); before = list(sys.path)\n"
        "import pocketmind, pocketmind.trainer.train_ppo, pocketmind.scripts.report\n"
        "assert pocketmind.train and pocketmind.Stage and 'torch' not in sys.modules\n"
        "import pocketmind.trainer.loop, model\n"
        "assert model.MINE and sys.path == before and not {'dataset', 'trainer'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_the_manuals_example_runs_in_a_kernel_and_survives_an_interrupt(toy, tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    (example,) = re.findall("```python\n(.*?)```", (ROOT / "docs/training.md").read_text("utf-8"), re.DOTALL)
    shutil.copy(toy.text, tmp_path / "text.jsonl")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    kernel, client = start_new_kernel(cwd=tmp_path)

    def outcome(code):
        reply = client.execute_interactive(code, timeout=300, output_hook=lambda message: None)["content"]
        return reply["status"], reply.get("evalue")

    try:
        assert outcome(example.replace('"batch_size": 4', '"batch_size": 1')) == ("ok", None)
        assert len(list(tmp_path.glob("out/lr*_128.pth"))) == 2
        log, long = tmp_path / "out/pretrain_128/metrics.jsonl", "short | {'max_steps': 60, 'batch_size': 1}"

        def interrupt_after_a_step():
            while not (log.exists() and '"lr"' in log.read_text()):
                time.sleep(0.02)
            kernel.interrupt_kernel()

        threading.Thread(target=interrupt_after_a_step, daemon=True).start()
        assert "has saved and stopped" in outcome(f"pocketmind.train('pretrain', **{long})")[1]
        assert json.loads(log.with_name("status.json").read_text())["state"] == "stopped"
        assert outcome(f"assert pocketmind.train('pretrain', **{long}).metrics[-1]['step'] == 60")[0] == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
