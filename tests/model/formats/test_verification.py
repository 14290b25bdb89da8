"""An export is refused when it would not give our logits, and only then."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from pocketmind.model import InputError, Transformer
from pocketmind.model.formats.huggingface_export import write_peft
from pocketmind.model.formats.verification import check_minimind, check_peft, check_transformers
from pocketmind.model.store.adapter import Adapter
from tests.helpers import run
from tests.model.formats.edited_tree import copy_source, replace_in_model
from tests.model.formats.models import MOE3, SHAPES, edit_json, export, random_weights

FORMATS = ["transformers", "gguf", "peft", "pth"]


def adapter_for(weights):
    a, b = 0.1 * torch.randn(2, 4, 64, generator=torch.Generator().manual_seed(0))
    layer = "model.layers.0.self_attn.o_proj"
    return Adapter({f"{layer}.lora.A.weight": a, f"{layer}.lora.B.weight": b.T}, 4, 6, weights.identity)


def export_with_adapter(weights, folder, to):
    adapter_for(weights).save(folder / "adapter.pth")
    return export(weights, folder, to, "--lora_name", folder / "adapter.pth", output="new/folder")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_gelu_is_refused_even_where_the_weights_hide_it(tmp_path):
    tree = copy_source(tmp_path / "tree")
    replace_in_model(tree, "F.silu(", "F.gelu(")
    weights = random_weights()
    for key, tensor in weights.tensors.items():
        if "down_proj" in key:  # just after a start from zero: the activation has no visible effect yet
            tensor *= 1e-7
    weights.save(tmp_path / "source.pth")
    flags = ["--weight", "source.pth", "--to", "transformers", "--output", "new/folder"]
    done = run(tree / "scripts/convert_model.py", *flags, cwd=tmp_path, expect=2)
    (line,) = done.stderr.splitlines()
    assert "model/transformer.py is not the stock architecture" in line and "undo the change" in line
    assert names_in(tmp_path) == ["source.pth", "tree"]


def after(kind, change):
    """Change the output of every module of a kind, as a layer without weights would."""
    return nn.modules.module.register_module_forward_hook(
        lambda module, _, output: change(output) if isinstance(module, kind) else None
    )


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_a_layer_without_weights_is_refused(tmp_path, name, to):
    weights = random_weights(**SHAPES[name])
    with after(nn.Embedding, lambda x: 1.05 * x), pytest.raises(InputError, match="logits differ"):
        export_with_adapter(weights, tmp_path, to)
    assert names_in(tmp_path) == ["adapter.pth", "source.pth"]


def test_a_change_that_needs_a_long_input_is_refused(tmp_path):
    def change(logits):
        return torch.cat([logits[:, :256], 1.01 * logits[:, 256:]], dim=1)

    with after(Transformer, change), pytest.raises(InputError, match="logits differ"):
        export(random_weights(), tmp_path, "transformers")


@pytest.mark.parametrize("to", FORMATS)
def test_a_change_that_only_the_real_weights_reach_is_refused(tmp_path, to):
    weights = random_weights()
    weights.tensors["model.norm.weight"] *= 30
    with after(Transformer, lambda x: x.clamp(-30, 30)), pytest.raises(InputError, match="logits differ"):
        export_with_adapter(weights, tmp_path, to)
    assert names_in(tmp_path) == ["adapter.pth", "source.pth"]


@pytest.mark.parametrize("to", FORMATS)
def test_a_layer_with_weights_is_named(tmp_path, to):
    weights = random_weights(use_moe=True)
    weights.tensors["model.layers.1.mlp.conv.weight"] = torch.zeros(64, 3)
    with pytest.raises(InputError, match="stock architecture: model.layers.1.mlp.conv.weight is extra"):
        export_with_adapter(weights, tmp_path, to)
    assert names_in(tmp_path) == ["adapter.pth", "source.pth"]


def test_the_files_themselves_are_checked(tmp_path):
    weights = random_weights()
    folder = export(weights, tmp_path, "transformers")
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    with pytest.raises(InputError, match="logits differ"):
        check_transformers(weights, folder)

    folder = export_with_adapter(weights, tmp_path, "peft")
    edit_json(folder / "adapter_config.json", lora_alpha=4)
    with pytest.raises(InputError, match="logits differ"):
        check_peft(adapter_for(weights), weights, folder)

    file = export(weights, tmp_path, "pth")
    state = torch.load(file, weights_only=True)
    torch.save({**state, "model.norm.weight": state["model.norm.weight"].flip(0)}, file)
    with pytest.raises(InputError, match="logits differ"):
        check_minimind(weights, file)


def test_peft_refuses_an_adapter_that_brings_other_positions(tmp_path):
    class Stretched(Adapter):
        def merged_into(self, base):
            return replace(super().merged_into(base), config=replace(base.config, yarn_factor=4.0))

    weights = random_weights()
    with pytest.raises(InputError, match="cannot record. Merge it"):
        write_peft(Stretched(**vars(adapter_for(weights))), weights, tmp_path, None)


@pytest.mark.parametrize("to", ["transformers", "pth"])
@pytest.mark.parametrize("shape", [{"use_moe": True}, MOE3])
@pytest.mark.parametrize("gap", [0, 1e-8, 1e-4])  # a tie, one in float32, and one in float16
def test_experts_that_nearly_tie_are_not_refused(tmp_path, to, shape, gap):
    weights = random_weights(**shape)
    for key, tensor in weights.tensors.items():
        if key.endswith("mlp.gate.weight"):
            tensor.copy_(tensor[0] + gap * torch.randn_like(tensor))
    assert export(weights, tmp_path, to).exists()


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_not_refused(tmp_path, to, dtype):
    weights = random_weights(use_moe=True)
    weights = replace(weights, tensors={key: tensor.to(dtype) for key, tensor in weights.tensors.items()})
    assert export_with_adapter(weights, tmp_path, to).exists()


@pytest.mark.parametrize(
    "shape",
    [
        {"use_moe": True, "n_experts": 3, "active_experts": 3, "shared_experts": 2, "kv_heads": 1},
        {**MOE3, "n_experts": 6, "head_dim": 32, "tie_embeddings": False, "rope_theta": 500.0},
        {"max_seq_len": 4, "norm_eps": 1e-2, "dropout": 0.5},
    ],
)
def test_the_printed_minimind_config_describes_unusual_shapes(tmp_path, shape):
    assert export(random_weights(**shape), tmp_path, "pth").exists()


def test_diverged_weights_are_not_blamed_on_the_code(tmp_path):
    weights = random_weights()
    weights.tensors["model.norm.weight"][0] = torch.nan
    with pytest.raises(InputError, match="not finite.*diverged"):
        export(weights, tmp_path, "transformers")
