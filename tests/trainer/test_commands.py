"""The training commands as users start them: flags, real processes, signals and limits."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import asdict

import pytest

from pocketmind.model import InputError, LMConfig, load_model
from pocketmind.trainer.cli.flags import read_flags, setting_names
from pocketmind.trainer.cli.weight_flags import find_weights
from pocketmind.trainer.speed.execution import hardware_notes
from pocketmind.trainer.stage import stages
from tests.helpers import ROOT, command, linux_only, read_jsonl, run, write_jsonl
from tests.trainer.interference import run_stage

PRETRAIN = "trainer/train_pretrain.py"


def config_of(*flags, stage="pretrain"):
    return read_flags(stages()[stage], None, list(map(str, flags)))


def test_defaults_then_recipe_then_yaml_then_flags(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(
        "recipe: fast\r\nlearning_rate: 5e-3\r\nhidden_size: 64\r\nseed: 1\r\n", encoding="utf-8-sig"
    )
    config = config_of("--config", path, "--seed", 2)
    assert (config.optimizer, config.learning_rate, config.shape["d_model"], config.seed) == (
        "muon",
        0.005,
        64,
        2,
    )
    assert (config_of().batch_size, config.batch_size) == (32, None)


def test_miniminds_spellings():
    flags = "--save_dir x --num_hidden_layers 2 --use_moe False --warmup_iters 0 --use_wandb"
    config = config_of(*flags.split())
    assert (config.out_dir, config.shape, config.warmup_steps) == ("x", {"n_layers": 2, "use_moe": False}, 0)
    assert config.use_wandb and config_of("--ddp", "--from_resume", 1, "--local_rank", -1) == config_of()
    assert config_of("--lora_name", "me", stage="lora").save_weight == "me"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--bach_size 4", "Did you mean --batch_size"),
        ("--batch_size 0", "at least 1"),
        ("--learning_rate nan", "finite"),
        ("--max_memory lots", "0.8GB"),
        ("--use_moe maybe", "True or False"),
        ("--save_weight a/b", "plain name"),
        ("--beta 1", "unrecognized"),
        ("--config nowhere.yaml", "Cannot read"),
    ],
)
def test_bad_flags(flags, words):
    with pytest.raises(InputError, match=words):
        config_of(*flags.split())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("epoch: 2", "Did you mean epochs"),
        ("- a", "key: value"),
        ("a: [", "not valid YAML"),
        ("batch_size: 4\nbatch_size: 8", "batch_size twice. Remove line 2"),
        ("hidden_size: 64\nd_model: 128", "d_model twice"),
        ("save_weight: [a]", "a single value"),
        ("data_path: {a: 1}", "a list of names"),
        ("epochs: 1.5", "whole number"),
    ],
)
def test_bad_yaml(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        config_of("--config", tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("seed", "010", 10),
        ("save_weight", "no", "no"),
        ("save_weight", "1.10", "1.10"),
        ("save_weight", "2026-13-45", "2026-13-45"),
        ("data_path", "[010, b]", ("010", "b")),
        ("use_moe", "yes", True),
        ("use_checkpoint", "off", "off"),
        ("use_checkpoint", "on", "block"),
        ("max_steps", "null", None),
    ],
)
def test_yaml_values_are_read_as_typed(tmp_path, key, text, value):
    (tmp_path / "c.yaml").write_text(f"{key}: {text}")
    assert config_of("--config", tmp_path / "c.yaml").settings()[key] == value


def test_names_are_looked_up_and_shape_flags_choose(tmp_path):
    for name in ("pretrain_64.pth", "pretrain_96.pth", "pretrain_96_moe.pth", "pretrain_x_8.pth"):
        (tmp_path / name).touch()
    assert find_weights("pretrain", tmp_path, {"d_model": 96}).name == "pretrain_96.pth"
    assert find_weights("pretrain", tmp_path, {"use_moe": True}).name == "pretrain_96_moe.pth"
    with pytest.raises(InputError, match="pretrain_64.pth, pretrain_96.pth"):
        find_weights("pretrain", tmp_path, {})


def test_idle_gpus_are_pointed_out():
    assert "--nproc_per_node=4" in hardware_notes("auto", "cuda", 4, 1)[0]


@pytest.mark.parametrize(
    "script",
    [f"trainer/train_{name}.py" for name in ("pretrain", "full_sft", "lora", "dpo", "distillation")]
    + ["scripts/plan_memory.py", "scripts/benchmark.py"],
)
def test_help_needs_no_torch(script):
    done = run(script, "--help", env={"PYTHONPROFILEIMPORTTIME": "1", "PYTHONIOENCODING": "gbk"})
    assert "(default: " in done.stdout and " torch\n" not in done.stderr


@pytest.mark.parametrize("stage", stages())
def test_help_is_short_and_help_all_is_whole(stage, capsys):
    def flags_in(flag):
        with pytest.raises(SystemExit, match="0"):
            config_of(flag, stage=stage)
        return set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE))

    common, every = flags_in("--help"), flags_in("--help_all")
    assert {"data_path", "recipe", "help_all"} < common < every and len(common) <= 20
    assert every == {*setting_names(stages()[stage]), "help_all", "config", "restart", "extend"}


def test_every_field_of_the_models_config_is_a_flag(train):
    shape = {"ffn_dim": 40, "head_dim": 6, "norm_eps": 1e-4, "qk_norm": True, "tie_embeddings": False}
    shape |= {"use_moe": True, "n_experts": 3, "active_experts": 1, "shared_experts": 2}
    run = train("pretrain", "a", *(word for name, value in shape.items() for word in (f"--{name}", value)))
    assert asdict(load_model(run.path).model.config).items() >= shape.items()
    assert run_stage("pretrain", ["--config", run.folder / "config.yaml"]) == 0
    assert set(asdict(LMConfig())) <= set(setting_names(stages()["pretrain"]))


def test_either_generation_of_miniminds_files_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("POCKETMIND_INSTALLED", "1")
    monkeypatch.chdir(tmp_path)
    current = config_of(stage="sft")
    assert current.data_path == (str(tmp_path / "dataset/sft_t2t_mini.jsonl"),)
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/sft_mini_512.jsonl").touch()
    older = config_of(stage="sft")
    assert older.data_path == (str(tmp_path / "dataset/sft_mini_512.jsonl"),)


def test_missing_data_says_how_to_get_some_and_writes_nothing(tmp_path):
    done = run(PRETRAIN, "--out_dir", tmp_path / "out", "--data_path", tmp_path / "no.jsonl", expect=2)
    assert "download_data.py" in done.stderr and not (tmp_path / "out").exists()


def test_from_nothing_with_wandb_offline_and_no_compiler(toy, tmp_path):
    flags = [
        "--out_dir",
        "输出 folder",
        "--data_path",
        toy.text,
        *toy.shape,
        "--max_steps",
        3,
        "--device",
        "cpu",
    ]
    env = {"WANDB_MODE": "offline", "CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "c")}
    done = run(PRETRAIN, *flags, "--use_wandb", "--use_compile", env=env, cwd=tmp_path)
    assert done.stderr.startswith("Device cpu") and "no tokenizer" in done.stderr and "ETA" in done.stderr
    assert done.stderr.count("torch.compile cannot run here") == 1 and "not compiled" in done.stderr
    logged = next(tmp_path.glob("输出 folder/pretrain_32/wandb/offline-run-*/*.wandb")).read_bytes()
    for name in ("train_step", "perplexity", "lr", "grad_norm", "tokens_per_s", "peak_memory_mb", "val_loss"):
        assert name.encode() in logged


@linux_only
def test_one_writer_a_folder_and_ctrl_c_saves(stage_flags, train, tmp_path):
    flags = stage_flags("pretrain", tmp_path / "a", "--max_steps", 10**6)
    with subprocess.Popen(command(PRETRAIN, *flags), stderr=subprocess.PIPE, text=True) as first:
        try:
            assert any(line.startswith("step 2/") for line in first.stderr)
            with pytest.raises(InputError, match="Another run"):
                train("pretrain", "a", "--restart")
            first.send_signal(signal.SIGINT)
            assert "Traceback" not in first.communicate(timeout=60)[1] and first.returncode == 130
        finally:
            first.kill()
    last = max(line["step"] for line in read_jsonl(tmp_path / "a/run_32/metrics.jsonl"))
    assert (tmp_path / f"a/run_32/checkpoint_{last:07d}.pt").exists()


def test_kills_at_random_moments_change_nothing(toy):
    flags = [
        "--suite",
        "kills",
        "--kills",
        4,
        "--data_path",
        toy.text,
        "--tokenizer_path",
        toy.folder,
        "--json",
    ]
    assert json.loads(run("scripts/benchmark.py", *flags).stdout)["identical"]


@linux_only
def test_a_full_disk_leaves_the_last_checkpoint_whole(stage_flags, train, tmp_path):
    import resource

    def room_for_weights_only():  # a write past the limit fails as it does on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    flags = stage_flags("pretrain", tmp_path / "a", "--save_interval", 2)
    assert "Could not write" in run(PRETRAIN, *flags, expect=1, preexec_fn=room_for_weights_only).stderr
    assert not list(tmp_path.rglob("*.partial"))
    assert train("pretrain", "a").losses == pytest.approx(train("pretrain", "calm").losses, abs=1e-5)


def test_a_report_that_cannot_be_written_does_not_end_the_run(train, tmp_path, capsys):
    (tmp_path / "a/run_32/report.html/in the way").mkdir(parents=True)
    assert train("pretrain", "a", "--save_interval", 2).lines[-1]["step"] == 6
    assert "Warning: report.html was not updated" in capsys.readouterr().err


# Once the run is set up, leave it 120 MB more than it has: far less than a whole batch needs.
LIMITED = """
import resource, sys
from tests.trainer.interference import run_stage

def limit(run):
    used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, ((used + 120_000) * 1024,) * 2)

sys.exit(run_stage("pretrain", sys.argv[1:], before_step={1: limit}))
"""


@linux_only
def test_a_real_allocation_failure_is_survived(stage_flags, train, tmp_path):
    data = write_jsonl(tmp_path / "long.jsonl", [{"text": f"{i} cat" * 200} for i in range(17)])
    big = ["--data_path", data, "--d_model", 128, "--n_layers", 12, "--max_seq_len", 128, "--batch_size", 16]
    big += ["--max_steps", 2, "--val_fraction", 0]
    limited = [sys.executable, "-c", LIMITED, *stage_flags("pretrain", tmp_path / "tight", *big)]
    done = subprocess.run(
        limited, cwd=ROOT, capture_output=True, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"}
    )
    assert done.returncode == 0 and "halving the micro-batch" in done.stderr, done.stderr
    losses = [line["loss"] for line in read_jsonl(tmp_path / "tight/run_128/metrics.jsonl")]
    assert losses == pytest.approx(train("pretrain", "free", *big).losses, abs=1e-4)
