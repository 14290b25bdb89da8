"""Loading suits a model whose code a user has changed."""

from dataclasses import replace

import pytest
import torch

from pocketmind.model import InputError
from pocketmind.model.loading import build_model
from tests.helpers import run
from tests.model.formats.edited_tree import copy_source
from tests.model.formats.models import random_weights

CPU = torch.device("cpu")

CHANGE = """

import torch
from torch import nn


class Transformer(Transformer):
    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Parameter(torch.randn(1000, 1000))
        self.same_table = self.table
        self.register_buffer("order", torch.randperm(config.vocab_size))
        self.register_buffer("mean", torch.randn(()))
        self.register_buffer("mask", torch.arange(config.vocab_size) > 2, persistent=False)
        self.register_buffer("scale", nn.init.constant_(torch.empty(1), 3.0), persistent=False)
        self.register_buffer("turn", torch.tensor(2j), persistent=False)
        self.plain = torch.tensor(0.5)

    def logits(self, hidden):
        logits = super().logits(hidden)[..., self.order] * self.mask * self.scale
        return logits * self.turn.imag + self.mean + self.plain + self.same_table[0, 0]
"""

USE = """
import runpy, sys
import torch
from pocketmind.model import LMConfig, Transformer, load_model, save_model

model, ids = Transformer(LMConfig(int(sys.argv[1]), 64, 1)).eval(), torch.tensor([[1, 5, 9]])
save_model(model, "own.pth", tokenizer_path=".")
torch.save(model.state_dict(), "bare.pth")
for file in ("own.pth", "bare.pth"):
    loaded = load_model(file, device="cpu", tokenizer_path=".").model
    assert torch.equal(loaded(ids), model(ids)) and loaded.table is loaded.same_table
half = load_model("own.pth", device="cpu", dtype="bfloat16").model
assert [half.order.dtype, half.mask.dtype, half.scale.dtype] == [torch.int64, torch.bool, torch.bfloat16]

sys.argv = ["eval_model.py", "--weight", "own.pth", "--prompt", "hi", "--max_new_tokens", "1"]
runpy.run_path("eval_model.py", run_name="__main__")
"""


def test_added_parameters_and_buffers_load_and_are_counted(tmp_path):
    tree, tokenizer = copy_source(tmp_path), random_weights().tokenizer
    with (tree / "model/transformer.py").open("a", encoding="utf-8") as file:
        file.write(CHANGE)
    (tree / "tokenizer.json").write_text(tokenizer.json, "utf-8")
    (tree / "use.py").write_text(USE, "utf-8")
    assert "1.1M parameters" in run(tree / "use.py", tokenizer.vocab_size, cwd=tree).stderr


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"qk_norm": True}, r"model.layers.0.self_attn.q_norm.weight is missing \(one of 4"),
        ({"n_layers": 1}, r"model.layers.1.\S+ is extra"),
        ({"ffn_dim": 128}, r"gate_proj.weight has the shape \[192, 64\], not \[128, 64\]"),
    ],
)
def test_weights_of_other_code_are_refused_in_one_line(shape, words):
    weights = random_weights()
    with pytest.raises(InputError, match=words + ".*model/transformer.py differs") as refusal:
        build_model(replace(weights.config, **shape), weights.tensors, CPU)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 300


def test_building_copies_nothing_and_leaves_the_random_state():
    weights = random_weights()
    before = torch.get_rng_state()
    model = build_model(weights.config, weights.tensors, CPU)
    assert torch.equal(torch.get_rng_state(), before)
    for key, parameter in model.named_parameters():
        assert parameter.data_ptr() == weights.tensors[key].data_ptr() and parameter.requires_grad
    assert model.lm_head.weight is model.model.embed_tokens.weight
