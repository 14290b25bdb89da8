import json
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F

from pocketmind.model import InputError, load_model
from pocketmind.model.chat import encode_prompt, parse_messages
from pocketmind.model.loading import read_weights
from pocketmind.scripts.convert_model import main as convert
from tests.dataset.corpora import small_tokenizer
from tests.helpers import reference_file
from tests.model.formats.models import MOE3, logits_of, random_weights, some_ids

GENERATIONS = ["minimind2", "minimind3"]


def reference(generation):
    folder = reference_file(f"minimind/{generation}")
    return folder, json.loads((folder / "expected.json").read_text("utf-8"))


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize(
    "files", ["full_sft_64.pth", "full_sft_64_moe.pth", "full_sft_64.pth + lora_demo_64.pth"]
)
@torch.no_grad()
def test_miniminds_outputs_are_reproduced(generation, files, caplog):
    folder, expected = reference(generation)
    expected = expected[files]
    base, _, adapter = files.partition(" + ")
    loaded = load_model(
        folder / base, device="cpu", tokenizer_path=folder, lora_path=adapter and folder / adapter
    )
    ids = torch.tensor([1, *loaded.tokenizer.encode(expected["text"]), 2])
    logits = loaded.model(ids[None])[0]
    assert ids.tolist() == expected["input_ids"]
    assert F.cross_entropy(logits[:-1], ids[1:]).item() == pytest.approx(expected["mean_loss"], abs=2e-5)
    assert logits.argmax(-1).tolist() == expected["argmax"]
    assert logits[-1, :16].tolist() == pytest.approx(expected["last_logits_first_16"], abs=1e-4)
    assert not caplog.text


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_chat_format_follows_the_generation(generation):
    folder, expected = reference(generation)
    weights = read_weights(folder / "full_sft_64.pth", folder / "tokenizer.json")
    for prompt in expected["chat_prompts"]:
        ids = encode_prompt(weights.tokenizer, weights.chat_format, parse_messages(prompt["messages"]))
        assert (ids, weights.tokenizer.decode(ids)) == (prompt["input_ids"], prompt["text"])


@pytest.mark.parametrize(
    ("weights", "tokenizer", "message"),
    [
        ("minimind2", "minimind3", "is a MiniMind2 model, but .* is minimind-3's tokenizer"),
        ("minimind3", "minimind2", "is a minimind-3 model, but .* is MiniMind2's tokenizer"),
    ],
)
def test_the_other_generations_tokenizer_is_refused_by_name(weights, tokenizer, message):
    with pytest.raises(InputError, match=message):
        read_weights(reference(weights)[0] / "full_sft_64.pth", reference(tokenizer)[0])


def read_bare(folder, tensors, name="full_sft_64.pth"):
    torch.save(dict(tensors), folder / name)
    (folder / "tokenizer.json").write_text(small_tokenizer().json, "utf-8")
    return read_weights(folder / name, folder)


@pytest.mark.parametrize(
    "shape",
    [
        {"n_layers": 11},
        {"use_moe": True, "n_experts": 6},
        {**MOE3, "norm_eps": 1e-6, "n_heads": 2, "kv_heads": 1},
    ],
)
@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_the_shape_is_read_from_the_tensors(tmp_path, shape, prefix, caplog):
    weights = random_weights(**{"n_heads": 8, "max_seq_len": 2048, **shape})
    found = read_bare(tmp_path, {prefix + key: tensor for key, tensor in weights.tensors.items()})
    assert found.config == weights.config and found.is_chat
    assert torch.equal(logits_of(found, some_ids()), logits_of(weights, some_ids()))
    assert "published tokenizer" in caplog.text


def test_a_pretrained_file_is_not_a_chat_model(tmp_path):
    assert not read_bare(tmp_path, random_weights(n_heads=8).tensors, "pretrain_64.pth").is_chat


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("tok_embeddings.weight", torch.ones(4, 4), "older key layout"),
        ("model.embed_tokens.weight", None, "lacks the tensor model.embed_tokens.weight"),
        ("model.embed_tokens.weight", torch.ones(4), "cannot have the shape"),
        ("model.layers.1.mlp.up_proj.weight", None, "lacks the tensor model.layers.1.mlp.up_proj"),
        ("model.layers.1.mlp.up_proj.weight", torch.ones(3, 64), r"shape \[3, 64\].*\[192, 64\]"),
        ("model.layers.0.self_attn.k_proj.weight", torch.ones(4, 64), "do not divide into"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "q_proj.bias, which"),
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "quantized"),
    ],
)
def test_wrong_tensors_are_named(tmp_path, key, value, message):
    tensors = {**random_weights(n_heads=8).tensors, key: value}
    with pytest.raises(InputError, match=message):
        read_bare(tmp_path, {key: tensor for key, tensor in tensors.items() if tensor is not None})


def test_the_tokenizer_must_be_given_and_fit(tmp_path):
    with pytest.raises(InputError, match="has 1000 tokens"):
        read_bare(tmp_path, random_weights(n_heads=8, vocab_size=1000).tensors)
    with pytest.raises(InputError, match="MiniMind2 file.*--tokenizer_path"):
        read_weights(tmp_path / "full_sft_64.pth")


def save_bare(folder, recorded=None, prefix="", **shape):
    """As torch.save(model.state_dict()) does, with or without the note of the head count."""
    weights = random_weights(max_seq_len=2048, **shape)
    state = OrderedDict((prefix + key, tensor) for key, tensor in weights.tensors.items())
    state._metadata = {prefix.rstrip("."): {"version": 1, **({"n_heads": recorded} if recorded else {})}}
    torch.save(state, folder / "bare.pth")
    (folder / "tokenizer.json").write_text(weights.tokenizer.json, "utf-8")
    return weights


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"n_heads": 4}, "does not show its head count.*--n_heads N.*save_model"),
        ({"n_heads": 8, "kv_heads": 4}, "does not show its head count"),
        ({"n_heads": 16, "kv_heads": 4, "head_dim": 8}, "does not show its head count"),
        ({"n_heads": 6, "d_model": 60}, "do not divide into 8 heads.*--n_heads N"),
        ({"n_heads": 4, "kv_heads": 1, "recorded": 4}, "with 4 heads.*--n_heads 4.*save_model"),
        ({"n_heads": 4, "kv_heads": 1, "recorded": 4, "prefix": "module._orig_mod."}, "with 4 heads"),
    ],
)
def test_a_head_count_that_is_not_miniminds_must_be_given(tmp_path, saved, message):
    weights = save_bare(tmp_path, **saved)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "bare.pth", tokenizer_path=tmp_path)
    loaded = load_model(
        tmp_path / "bare.pth", device="cpu", tokenizer_path=tmp_path, n_heads=saved["n_heads"]
    )
    assert loaded.model.config == weights.config
    with torch.no_grad():
        assert torch.equal(loaded.model(some_ids()), logits_of(weights, some_ids()))


@pytest.mark.parametrize(
    "shape",
    [{"n_heads": 8}, {"n_heads": 8, "kv_heads": 4}, {"n_heads": 4, "qk_norm": True, "norm_eps": 1e-6}],
)
def test_a_recorded_head_count_that_agrees_loads(tmp_path, shape):
    weights = save_bare(tmp_path, recorded=shape["n_heads"], **shape)
    assert read_weights(tmp_path / "bare.pth", tmp_path).config == weights.config


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        ({"recorded": 4}, 8, "has n_heads 4, not 8"),
        ({"qk_norm": True}, 8, "has n_heads 4, not 8"),
        ({}, 15, "do not divide into 15 heads"),
        ({}, 0, "above 0"),
    ],
)
def test_a_head_count_that_the_file_contradicts_is_refused(tmp_path, saved, given, message):
    save_bare(tmp_path, **saved)
    with pytest.raises(InputError, match=message):
        read_weights(tmp_path / "bare.pth", tmp_path, given)


def test_commands_take_the_head_count(tmp_path):
    weights, output = save_bare(tmp_path), tmp_path / "folder"
    flags = ["--weight", str(tmp_path / "bare.pth"), "--tokenizer_path", str(tmp_path)]
    flags += ["--to", "transformers", "--output", str(output)]
    with pytest.raises(InputError, match="--n_heads N"):
        convert(flags)
    convert([*flags, "--n_heads", "4"])
    assert read_weights(output).config == weights.config
    with pytest.raises(InputError, match="has n_heads 4"):
        load_model(output, n_heads=8)
