"""Absurd input gets a quick refusal, and Ctrl-C a quick exit."""

import random
import signal
import subprocess
import time

import pytest

from pocketmind.errors import InputError
from pocketmind.trainer.cli.flags import read_flags
from pocketmind.trainer.train_full_sft import STAGE
from tests.helpers import command, linux_only, write_jsonl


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
