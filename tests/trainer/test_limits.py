"""Absurd input and too little memory get a quick refusal, and Ctrl-C a quick exit."""

import random
import re
import signal
import subprocess
import sys
import time

import pytest

from pocketmind.errors import InputError
from pocketmind.trainer.cli.flags import read_flags
from pocketmind.trainer.train_full_sft import STAGE
from tests.helpers import ROOT, command, linux_only, run, write_jsonl


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--save_weight", "a" * 250], "too long"),
        (["--save_weight", "猫" * 80], "too long"),
        (["--num_hidden_layers", 100000], "at most"),
        (["--max_seq_len", 10000000], "at most"),
        (["--use_moe", "--n_experts", 10**6], "at most"),
        pytest.param(["--d_model", 2**20], "this machine has", marks=linux_only),
    ],
)
def test_absurd_flags(train, flags, says):
    with pytest.raises(InputError, match=says):
        train("pretrain", "a", *flags)


@pytest.mark.parametrize("text", ["[" * 5000 + "]" * 5000, "seed: " + "[" * 5000, "? [a]\n: 1"])
def test_absurd_yaml(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match="`key: value` lines"):
        read_flags(STAGE, None, ["--config", str(tmp_path / "a.yaml")])


def test_a_tilde_in_yaml_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("USERPROFILE", "/home/me")
    (tmp_path / "a.yaml").write_text(
        "tokenizer_path: ~/t\nfrom_weight: ~/w.pth\ndata_path: [~/d]\nout_dir: ~/o"
    )
    config = read_flags(STAGE, None, ["--config", str(tmp_path / "a.yaml")])
    paths = config.tokenizer_path, config.from_weight, *config.data_path, config.out_dir
    assert paths == ("/home/me/t", "/home/me/w.pth", "/home/me/d", "/home/me/o")


@linux_only
def test_ctrl_c_does_not_wait_for_the_tokenizer(tmp_path):
    """Left alone, these merges would take minutes."""
    draw, characters = random.Random(0), [chr(0x4E00 + number) for number in range(40)]
    data = write_jsonl(tmp_path / "a.jsonl", ["".join(draw.choices(characters, k=2000)) for _ in range(1000)])
    line = command(
        "trainer/train_tokenizer.py", "--data_path", data, "--out_dir", tmp_path, "--vocab_size", 200000
    )
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(said for said in process.stderr if said.startswith("Training a tokenizer"))
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=10) == 130 and not process.stderr.read()
        finally:
            process.kill()
    assert not (tmp_path / "tokenizer.json").exists()


def under_ulimit(megabytes, script, *flags, **options):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes * 2**20,) * 2)

    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
    return run(script, *flags, preexec_fn=limit, env={"RUST_BACKTRACE": "1", **threads}, **options).stderr


@linux_only
def test_pretraining_says_how_much_memory_it_needs_and_that_is_enough(toy, tmp_path):
    size = (
        "import torch; from pocketmind.host_memory import *; print(proc_bytes('self/status', 'VmSize') >> 20)"
    )
    torch_alone = int(subprocess.check_output([sys.executable, "-c", size], cwd=ROOT))  # CUDA's is far larger
    flags = ["trainer/train_pretrain.py", "--data_path", toy.text, "--out_dir", tmp_path, "--device", "cpu"]
    flags += ["--preset", "tiny", "--recipe", "fast", "--max_steps", 2]
    assert "Loading torch alone needs" in under_ulimit(torch_alone // 2, *flags, expect=1)
    said = under_ulimit(torch_alone + 150, *flags, expect=2)
    needed = re.search(r"needs about ([\d,]+) MB .* under `ulimit -v`", said)[1]
    assert "Out of memory" not in under_ulimit(int(needed.replace(",", "")), *flags)


def test_any_command_that_runs_out_of_memory_says_so(tmp_path, toy):
    (greedy := tmp_path / "greedy.py").write_text(
        f"import runpy, sys, torch; sys.path.insert(0, {str(ROOT)!r})\n"
        "torch.nn.functional.silu = lambda x: torch.empty(2**60, dtype=torch.uint8)\n"
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    )
    flags = {"expect": 1, "env": {"POCKETMIND_ALLOW_CHANGED_MODEL": "1"}}
    said = run(greedy, ROOT / "eval_model.py", "--weight", toy.base, "--prompt", "a", **flags).stderr
    assert "too little memory" in said
    said = run(
        greedy, ROOT / "scripts/score_model.py", "--weight", toy.base, "--data_path", toy.text, **flags
    ).stderr
    assert "Lower --batch_size" in said


@linux_only
def test_a_tokenizer_that_runs_out_of_memory_says_how_much_it_needs(tmp_path):
    draw, characters = random.Random(0), [chr(0x4E00 + number) for number in range(3000)]
    data = write_jsonl(tmp_path / "a.jsonl", ["".join(draw.choices(characters, k=1000)) for _ in range(2000)])
    said = under_ulimit(
        200, "trainer/train_tokenizer.py", "--data_path", data, "--out_dir", tmp_path, expect=1
    )
    assert "needs up to about 661 MB" in said and "--sample_mb" in said and "stack backtrace" not in said
