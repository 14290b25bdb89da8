"""The reference that exports are checked against, checked in turn against the code that it stands for."""

import ast
import json

import pytest
import safetensors.torch
import torch
import transformers

from pocketmind.model.formats.reference import Reference, minimind_reference
from tests.helpers import ROOT, reference_file
from tests.model.formats.models import randomize, some_ids

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
GRANITE = {"num_local_experts": 4, "attention_multiplier": 0.3}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rms_norm_eps": 1e-3}),
        ("llama", {"rope_parameters": YARN, "max_position_embeddings": 64, "tie_word_embeddings": True}),
        (
            "qwen3",
            {
                "rope_parameters": {**YARN, "original_max_position_embeddings": 512},
                "max_position_embeddings": 2048,
            },
        ),
        ("granitemoeshared", {**GRANITE, "shared_intermediate_size": 80}),
        ("granitemoeshared", {**GRANITE, "num_experts_per_tok": 1}),
        ("qwen3_moe", {**QWEN, "norm_topk_prob": True}),
        ("qwen3_moe", {**QWEN, "norm_topk_prob": False}),
    ],
)
@torch.no_grad()
def test_it_gives_the_logits_of_transformers(tmp_path, model_type, settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 256}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **settings)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(tmp_path)
    saved = {**json.loads((tmp_path / "config.json").read_text("utf-8")), **settings}
    logits, _ = Reference(saved, safetensors.torch.load_file(tmp_path / "model.safetensors"))(some_ids()[0])
    assert (logits - model(some_ids()).logits[0]).abs().max() < 1e-4


@pytest.mark.parametrize(("name", "generation"), [("minimind2", "MiniMind2"), ("minimind3", "minimind-3")])
@pytest.mark.parametrize("file", ["full_sft_64.pth", "full_sft_64_moe.pth"])
def test_it_gives_the_logits_of_minimind(name, generation, file):
    folder = reference_file(f"minimind/{name}")
    expected = json.loads((folder / "expected.json").read_text("utf-8"))[file]
    arguments = {"hidden_size": 64, "num_hidden_layers": 2, "use_moe": "moe" in file}
    reference = minimind_reference(generation, arguments, torch.load(folder / file, weights_only=True))
    logits, _ = reference(torch.tensor(expected["input_ids"]))
    assert logits.argmax(-1).tolist() == expected["argmax"]
    assert logits[-1, :16].tolist() == pytest.approx(expected["last_logits_first_16"], abs=1e-4)


def test_it_imports_none_of_our_code():
    nodes = list(ast.walk(ast.parse((ROOT / "model/formats/reference.py").read_bytes())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert imported <= {"math", "collections.abc", "typing", "torch"}
