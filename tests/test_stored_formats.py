"""Files as each released format version wrote them. They must always open: never write them anew.

fixtures/v1 holds a model of width 8, an adapter for it, and a run of each kind, stopped after step 2.
Its text is model-written. expected.json and runs.json have what that release gave, undisturbed.
fixtures/v2 holds the formats that have a second version: an adapter, and its run's checkpoint.
fixtures/v3 holds the third checkpoint, of a stopped run of --architecture plus, and its status.json;
and stopped runs of GRPO, of PPO, and one that was extended. Its runs.json has how they went on.
Its recorded_8.pth and behaviour.json hold records of what the model computes, which test_edits.py reads.
Its kinds/ holds data that later releases read differently, and kinds.json what that release made of it.
fixtures/v4 holds the fourth checkpoint: a stopped LoRA run's, with its base beside it.
fixtures/v5 holds the fifth, of a stopped run with its own model and loss. From the whole run it holds
status.json, facts.json, and what we read of an export with its own code.
"""

import json
import shutil
from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F

from pocketmind.dataset.encoding import CONVERSATIONS, DOCUMENTS, PAIRS
from pocketmind.dataset.prepare.cache import build_corpus
from pocketmind.dataset.prompts import PROMPTS
from pocketmind.dataset.read.reader import ReadOptions
from pocketmind.errors import InputError
from pocketmind.model import load_model
from pocketmind.model.chat import MINIMIND2
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.trainer import loop
from pocketmind.trainer.cli.flags import read_flags
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.optimizers import lr_schedule
from pocketmind.trainer.report.status import read_facts, read_status
from pocketmind.trainer.run.stored import upgrade
from pocketmind.trainer.start import resolve
from pocketmind.trainer.train_full_sft import STAGE as SFT
from pocketmind.user_code import import_file
from tests.helpers import FIXTURES, read_jsonl
from tests.trainer.interference import assert_identical, run_stage, stop_at

V1, V2, V3, V4, V5 = (FIXTURES / f"v{version}" for version in range(1, 6))
V1_RUNS, V3_RUNS = (json.loads((folder / "runs.json").read_text()) for folder in (V1, V3))


def expected(name):
    return json.loads((V1 / "expected.json").read_text())[name]


def losses(folder):
    return [line["loss"] for line in read_jsonl(folder / "metrics.jsonl") if "loss" in line]


@pytest.mark.parametrize(("name", "adapter"), [("logits", None), ("adapted_logits", V1 / "lora_8.pth")])
def test_weights_adapter_and_tokenizer(name, adapter):
    loaded = load_model(V1 / "pretrain_8.pth", device="cpu", lora_path=adapter, tokenizer_path=V1)
    assert Tokenizer.load(V1).encode("the cat 猫") == expected("ids")
    logits = loaded.model(torch.tensor([expected("ids")]))[0, -1, :8]
    assert logits.tolist() == pytest.approx(expected(name), abs=1e-5)


def test_a_stopped_run_resumes_from_its_config(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    assert run_stage("sft", ["--config", "full_sft_8/config.yaml"]) == 0
    assert "Resuming from step 2" in capsys.readouterr().err
    assert losses(tmp_path / "v1/full_sft_8") == pytest.approx(expected("sft_losses"), abs=1e-4)


@pytest.mark.parametrize("name", V1_RUNS)
@pytest.mark.parametrize("started_by", ["its command", "its config"])
def test_an_unfinished_run_continues_on_its_curve(tmp_path, monkeypatch, capsys, name, started_by):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    old = V1_RUNS[name]
    flags = old["flags"].split() if started_by == "its command" else ["--config", f"{name}/config.yaml"]
    assert run_stage(old["stage"], flags) == 0
    assert "Resuming from step 2" in capsys.readouterr().err
    lines = read_jsonl(tmp_path / "v1" / name / "metrics.jsonl")
    curve = [line.get("loss", line.get("val_loss")) for line in lines]
    assert curve == pytest.approx(old["losses"], abs=1e-4)


@pytest.mark.parametrize("recipe", ["classic", "fast"])
def test_a_run_keeps_its_settings_when_the_defaults_change(train, stage_flags, tmp_path, capsys, recipe):
    whole = train("sft", "whole", "--recipe", recipe)
    train("sft", "parts", "--recipe", recipe, expect=143, before_step=stop_at(2))
    changed = {
        "learning_rate": 0.1,
        "weight_decay": 0.5,
        "seed": 1,
        "muon_momentum": 0.5,
        "val_fraction": 0.5,
    }
    later = replace(SFT, defaults=replace(SFT.defaults, **changed), fast_lr_scale=9)
    config = read_flags(later, None, stage_flags("sft", tmp_path / "parts", "--recipe", recipe))
    loop.train(later, config)
    assert "keeps the settings that it began with" in capsys.readouterr().err
    assert_identical(torch.load(tmp_path / "parts/run_32.pth"), whole.weights)


def test_no_stored_key_is_renamed_or_dropped(train):
    def keys(value, path=""):
        if not isinstance(value, dict) or path in ("/weights", "/optimizer", "/model/origin"):
            return {path}
        return {key for name, inner in value.items() for key in keys(inner, f"{path}/{name}")}

    today = train("lora", "a", "--idea", V5 / "sharper.py").folder / "checkpoint_0000006.pt"
    today = torch.load(today)["state"]
    for run in (V2 / "adapter_8", V3 / "plus_8", V4 / "adapter_8", V5 / "own_8"):
        released = torch.load(run / "checkpoint_0000002.pt")["state"]
        assert len(keys(released)) > 90 and keys(released) - keys(today) == set()


def test_version_2s_adapter_and_checkpoint(tmp_path, monkeypatch):
    then = json.loads((V2 / "expected.json").read_text())
    loaded = load_model(V1 / "pretrain_8.pth", device="cpu", lora_path=V2 / "adapter_8.pth")
    logits = loaded.model(torch.tensor([expected("ids")]))[0, -1, :8]
    assert loaded.model.config.rope_theta == 10 and logits.tolist() == pytest.approx(then["logits"], abs=1e-5)
    monkeypatch.chdir(shutil.copytree(V2, tmp_path / "v2"))
    for name in ("pretrain_8.pth", "chats.jsonl"):
        shutil.copy(V1 / name, name)
    assert run_stage("lora", then["flags"].split()) == 0
    assert losses(tmp_path / "v2/adapter_8") == pytest.approx(then["losses"][2:], abs=1e-4)


def test_version_3s_checkpoint_and_status(tmp_path, monkeypatch):
    then, status = json.loads((V3 / "expected.json").read_text()), read_status(V3 / "plus_8")
    assert (status.state, status.step, status.total_steps) == ("stopped", 2, 5)
    monkeypatch.chdir(shutil.copytree(V3, tmp_path / "v3"))
    for name in ("tokenizer.json", "chats.jsonl"):
        shutil.copy(V1 / name, name)
    assert run_stage("pretrain", then["flags"].split()) == 0
    assert losses(tmp_path / "v3/plus_8") == pytest.approx(then["losses"][2:], abs=1e-4)


@pytest.mark.parametrize("name", V3_RUNS)
def test_an_unfinished_rl_or_extended_run_continues_on_its_curve(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(shutil.copytree(V3, tmp_path / "v3"))
    for file in (
        V1 / "tokenizer.json",
        V1 / "chats.jsonl",
        V1 / "pretrain_8.pth",
        FIXTURES / "rl/fond_of_cats.py",
    ):
        shutil.copy(file, file.name)
    old = V3_RUNS[name]
    assert run_stage(old["stage"], old["flags"].split()) == 0
    assert f"Resuming from step {old['stopped_at']}" in capsys.readouterr().err
    lines = [line for line in read_jsonl(tmp_path / "v3" / name / "metrics.jsonl") if "loss" in line]
    for line, then in zip(lines, old["lines"], strict=True):
        assert {key: line[key] for key in then} == pytest.approx(then, abs=1e-4)


@pytest.mark.parametrize("encoder", [DOCUMENTS, CONVERSATIONS, PAIRS, PROMPTS], ids=lambda each: each.name)
def test_an_older_run_reads_its_data_as_it_did_then(tmp_path, encoder):
    name, then = json.loads((V3 / "kinds.json").read_text())[encoder.name]
    reading = [str(V3 / name)], encoder, Tokenizer.load(V1), MINIMIND2, tmp_path
    assert build_corpus(*reading, ReadOptions(rules=1)).fingerprint == then
    assert build_corpus(*reading, ReadOptions(skip_bad_records=True)).fingerprint != then


@pytest.fixture
def golden_split(monkeypatch):
    """The golden curves are of the samples that the first way of holding out left."""
    monkeypatch.setattr(resolve, "RULES", 1)


def golden_run(out_dir, *more):
    flags = ["--out_dir", out_dir, "--from_weight", V1 / "pretrain_8.pth", "--data_path", V1 / "chats.jsonl"]
    flags += ["--max_steps", 12, "--log_interval", 1, "--device", "cpu", "--dtype", "float32", *more]
    assert run_stage("sft", flags) == 0
    return losses(out_dir / "full_sft_8")


@pytest.mark.parametrize("recipe", ["classic", "fast"])
def test_the_golden_loss_curve(golden_split, tmp_path, recipe):
    """No speed-up may change what is learned."""
    decay = ["--weight_decay", 0.1] if recipe == "fast" else []
    curve = golden_run(tmp_path, "--recipe", recipe, "--adam_beta1", 0.9, *decay)  # as they had it then
    assert curve == pytest.approx(expected(f"golden_{recipe}"), abs=2e-4)


def test_the_golden_loss_curves_of_the_fast_recipe_of_version_3(golden_split, tmp_path, monkeypatch):
    then = json.loads((V3 / "expected.json").read_text())
    recipe = ["--recipe", "fast", "--weight_decay", "0.1"]  # which it had then
    assert golden_run(tmp_path, *recipe) == pytest.approx(then["golden_fast"], abs=2e-4)
    monkeypatch.chdir(tmp_path)
    for name in ("tokenizer.json", "chats.jsonl"):
        shutil.copy(V1 / name, name)
    flags = "--d_model 8 --n_layers 2 --n_heads 2 --kv_heads 1 --data_path chats.jsonl --max_seq_len 32"
    flags += " --save_weight golden --max_steps 12 --batch_size 8 --out_dir . --log_interval 1"
    assert run_stage("pretrain", [*flags.split(), *recipe, "--device", "cpu", "--dtype", "float32"]) == 0
    assert losses(tmp_path / "golden_8") == pytest.approx(then["golden_fast_pretraining"], abs=2e-4)


def test_todays_fast_recipe_has_the_classic_weight_decay(tmp_path):
    decays = {"default": [], "classic": ["--weight_decay", 0.01], "before": ["--weight_decay", 0.1]}
    curves = {name: golden_run(tmp_path / name, "--recipe", "fast", *flags) for name, flags in decays.items()}
    assert curves["default"] == curves["classic"] != curves["before"]


def test_version_4s_checkpoint_of_an_adapter(tmp_path, monkeypatch):
    then = json.loads((V4 / "expected.json").read_text())
    monkeypatch.chdir(shutil.copytree(V4, tmp_path / "v4"))
    shutil.copy(V1 / "chats.jsonl", "chats.jsonl")  # and not the base, which the run's folder has
    assert run_stage("lora", then["flags"].split()) == 0
    assert losses(tmp_path / "v4/adapter_8") == pytest.approx(then["losses"][2:], abs=1e-4)


def test_a_stored_number_of_segments_means_whole_blocks():
    state = torch.load(V4 / "adapter_8/checkpoint_0000002.pt")["state"]
    state["plan"]["checkpointing"] = state["execution"]["use_checkpoint"] = "2"
    state = upgrade(state, 4)
    assert state["plan"]["checkpointing"] == state["execution"]["use_checkpoint"] == "block"
    assert state["first_plan"]["checkpointing"] == "off"


def test_version_5s_checkpoint_still_knows_its_own_loss(tmp_path, monkeypatch):
    then = json.loads((V5 / "expected.json").read_text())
    monkeypatch.chdir(shutil.copytree(V5, tmp_path / "v5"))
    for name in ("tokenizer.json", "chats.jsonl"):
        shutil.copy(V1 / name, name)
    idea, text = tmp_path / "v5/sharper.py", (V5 / "sharper.py").read_text()
    idea.write_text(text.replace("0.1", "0.2"))
    with pytest.raises(InputError, match="its objective's code"):
        run_stage("pretrain", then["flags"].split())
    idea.write_text(text.replace("logits = ", "scores = ").replace("(logits,", "(scores,"))
    assert run_stage("pretrain", then["flags"].split()) == 0
    assert losses(tmp_path / "v5/own_8") == pytest.approx(then["losses"][2:], abs=1e-4)


def test_an_export_with_its_own_code(tmp_path):
    folder = shutil.copytree(V5 / "export", tmp_path / "export")
    shutil.copy(V1 / "tokenizer.json", folder)
    loaded = load_model(folder, device="cpu", model=import_file(V5 / "sharper.py").build)
    logits = loaded.model(torch.tensor([expected("ids")]))[0, -1, :8]
    assert logits.tolist() == pytest.approx(
        json.loads((V5 / "expected.json").read_text())["logits"], abs=1e-5
    )
    with pytest.raises(InputError, match=r"sharper\.py"):
        load_model(folder, device="cpu")


@pytest.mark.parametrize("folder", [V4, V5])
def test_facts_open_whole(tmp_path, folder):
    read_facts(folder).save(tmp_path)
    assert (tmp_path / "facts.json").read_bytes() == (folder / "facts.json").read_bytes()


def test_a_status_keeps_every_key(train):
    then, today = json.loads((V5 / "status.json").read_text()), train("sft", "a").status
    assert {"format_version": 1, **asdict(read_status(V5))} == then
    assert then.keys() <= today.keys() and then["outcome"].keys() <= today["outcome"].keys()


def test_the_classic_curve_is_that_of_a_textbook_loop_on_transformers(tmp_path):
    from pocketmind.dataset.prepare.fitting import fit_samples
    from pocketmind.scripts.benchmarks.contenders import llama

    ours = golden_run(
        tmp_path, "--val_fraction", 0, "--batch_size", 100, "--learning_rate", 0.01
    )  # all at once
    loaded = load_model(V1 / "pretrain_8.pth", device="cpu")
    model = llama(loaded.model.config, torch.device("cpu"))
    model.load_state_dict(loaded.model.state_dict())
    corpus = build_corpus(
        [str(V1 / "chats.jsonl")], CONVERSATIONS, loaded.tokenizer, loaded.chat_format, tmp_path
    )
    samples = fit_samples(corpus, 512, "truncate")
    sequences = [[torch.from_numpy(part) for part in samples[i][0]] for i in range(len(samples))]
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dims], "weight_decay": decay}
        for dims, decay in [(2, 0.01), (1, 0.0)]
    ]
    optimizer = torch.optim.AdamW(groups)
    for step, found in enumerate(ours, 1):
        logits = torch.cat([model(ids[None, :-1]).logits[0][flags[1:]] for ids, flags in sequences])
        loss = F.cross_entropy(logits, torch.cat([ids[flags] for ids, flags in sequences]))
        assert found == pytest.approx(loss.item(), abs=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * lr_schedule(TrainConfig(warmup_steps=1), step, 12)
        optimizer.step()
        optimizer.zero_grad()
