"""The commands of MiniMind's README that name no file, on toy data under its file names."""

import shutil

import pocketmind
from pocketmind.scripts import convert_model
from tests.helpers import run


def test_lora_then_chat_then_export(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("dataset", "out"):
        (tmp_path / folder).mkdir()
    shutil.copy(toy.base, "out/full_sft_32.pth")
    shutil.copy(toy.chats, "dataset/lora_medical.jsonl")
    assert pocketmind.train("lora", max_steps=1).weights.name == "lora_medical_32.pth"

    flags = ["--weight", "full_sft", "--lora_weight", "lora_medical", "--prompt", "the", "--temperature", 0]
    flags += ["--max_new_tokens", 8, "--out_dir", "out"]
    assert run("eval_llm.py", *flags).stdout == run("eval_model.py", *flags).stdout != ""

    convert_model.main([])
    assert (tmp_path / capsys.readouterr().out.strip() / "model.safetensors").exists()

    shutil.copy(toy.chats, "dataset/lora_identity.jsonl")
    assert pocketmind.train("lora", max_steps=1).weights.name == "lora_32.pth"


def test_its_shape_flags_name_its_preset(toy, tmp_path, capsys):
    shape = {"hidden_size": 768, "num_hidden_layers": 8, "ffn_dim": 8, "head_dim": 2}  # thin, to be quick
    files = {"data_path": toy.text, "tokenizer_path": toy.folder, "out_dir": tmp_path}
    pocketmind.train("pretrain", max_steps=1, batch_size=1, accumulation_steps=1, **shape, **files)
    assert "63,912,192 parameters. For that one, give --preset minimind3." in capsys.readouterr().err
