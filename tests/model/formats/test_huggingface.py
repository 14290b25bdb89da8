"""Reading folders that transformers itself wrote."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from pocketmind.model import InputError, Sampling, load_model, respond
from pocketmind.model.chat import ChatFormat, encode_prompt, parse_messages
from pocketmind.model.loading import read_weights
from tests.dataset.corpora import assistant, small_tokenizer, user
from tests.helpers import read_jsonl, run, write_jsonl
from tests.model.formats.models import edit_json, logits_of, random_weights, randomize, smollm2, some_ids

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML = TURNS + "<|im_start|>assistant{{ '\n' }}"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}


def save_folder(folder, model_type="llama", shard_size="1GB", **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {
        "num_key_value_heads": 2,
        "vocab_size": small_tokenizer().vocab_size + 7,
    }  # padded, as Qwen's is
    config = transformers.AutoConfig.for_model(model_type, **sizes, **settings)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size=shard_size)
    (folder / "tokenizer.json").write_text(small_tokenizer().json, "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    return model


def difference(folder, model):
    with torch.no_grad():
        return (logits_of(read_weights(folder), some_ids()) - model(some_ids()).logits).abs().max()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "shard_size": "60KB"}),
        ("llama", {"rope_parameters": {**YARN, "rope_theta": 500.0}, "max_position_embeddings": 64}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen3_moe", EXPERTS),
        ("granitemoeshared", {"attention_multiplier": 0.25, "shared_intermediate_size": 96}),
    ],
)
def test_logits_match(tmp_path, model_type, settings):
    model = save_folder(tmp_path, model_type, **settings)
    assert difference(tmp_path, model) < 1e-4


def test_a_folder_of_transformers_4_with_a_bin_file(tmp_path):
    model = save_folder(tmp_path, rope_parameters={**YARN, "rope_theta": 500.0}, max_position_embeddings=64)
    (tmp_path / "model.safetensors").unlink()
    old_buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    torch.save({**model.state_dict(), **old_buffer}, tmp_path / "pytorch_model.bin")
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert difference(tmp_path, model) < 1e-4

    torch.save({"model": model.config}, tmp_path / "pytorch_model.bin")  # would need unpickling a class
    with pytest.raises(InputError, match="holds more than tensors"):
        read_weights(tmp_path)


def test_a_folder_of_miniminds_own_class(tmp_path):
    weights = random_weights(use_moe=True, active_experts=3, rope_theta=500.0, max_seq_len=8192)
    torch.save(weights.tensors, tmp_path / "pytorch_model.bin")
    (tmp_path / "tokenizer.json").write_text(weights.tokenizer.json, "utf-8")
    settings = {"model_type": "minimind", "num_attention_heads": 4, "num_experts_per_tok": 3}
    settings |= {"rope_theta": 500, "max_position_embeddings": 8192, "intermediate_size": None}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert read_weights(tmp_path).config == weights.config


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("model_type", "gpt2", "model_type is 'gpt2'"),
        ("hidden_act", "gelu", "hidden_act is 'gelu'"),
        ("attention_bias", True, "attention_bias is True"),
        ("use_sliding_window", True, "use_sliding_window"),
        ("quantization_config", {"bits": 4}, "quantization_config"),
        ("rope_scaling", {"rope_type": "llama3", "factor": 8}, "rope_type is 'llama3'"),
        ("rope_scaling", {**YARN, "attention_factor": 1.0}, "attention_factor is 1.0"),
        ("rope_parameters", {**YARN, "beta_fast": 4}, "beta_fast is 4"),
        ("rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("hidden_size", "64", "hidden_size must be a whole number"),
        ("rms_norm_eps", "small", "rms_norm_eps must be a number"),
        ("num_hidden_layers", 3, "lacks the tensor model.layers.2"),
        ("num_hidden_layers", 1, "holds model.layers.1"),
        ("intermediate_size", 100, r"has the shape \[96, 64\]"),
        ("pocketmind", {"format_version": 2}, "format version 2"),
    ],
)
def test_a_setting_that_we_cannot_follow_is_named(tmp_path, setting, value, message):
    save_folder(tmp_path)
    edit_json(tmp_path / "config.json", **{setting: value})
    with pytest.raises(InputError, match=message):
        read_weights(tmp_path)


def test_a_router_that_does_not_renormalise_is_refused(tmp_path):
    save_folder(tmp_path, "qwen3_moe", **{**EXPERTS, "norm_topk_prob": False})
    with pytest.raises(InputError, match="norm_topk_prob"):
        read_weights(tmp_path)


@pytest.mark.parametrize("pattern", ["config.json", "tokenizer.json", "*index.json", "model-00002*"])
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_broken_download_is_explained(tmp_path, pattern, damage):
    save_folder(tmp_path, shard_size="200KB")
    file = next(tmp_path.glob(pattern))
    file.unlink() if damage == "missing" else file.write_bytes(file.read_bytes()[:150])
    with pytest.raises(InputError, match="model.safetensors" if "index" in pattern else file.name):
        read_weights(tmp_path)


def test_an_untied_model_without_its_head_is_refused(tmp_path):
    tensors = save_folder(tmp_path).model.state_dict(prefix="model.")
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="lacks the tensor lm_head.weight"):
        read_weights(tmp_path)


def test_the_chat_format_comes_from_the_template(tmp_path):
    save_folder(tmp_path)
    assert read_weights(tmp_path).chat_format == ChatFormat(None, think_block=False)

    system = "{% if messages[0].role != 'system' %}<|im_start|>system\n你是助手<|im_end|>\n{% endif %}"
    edit_json(
        tmp_path / "tokenizer_config.json", chat_template=[{"name": "default", "template": system + CHATML}]
    )
    assert read_weights(tmp_path).chat_format == ChatFormat("你是助手", think_block=False)

    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    assert not read_weights(tmp_path).is_chat

    block = "{{ '<think>\n\n</think>\n\n' if m is undefined or m.role == 'assistant' else '' }}"
    (tmp_path / "chat_template.jinja").write_text(
        CHATML.replace("{{ m.content", block + "{{ m.content") + block
    )
    weights = read_weights(tmp_path)
    assert weights.is_chat and weights.chat_format == ChatFormat(None, think_block=True)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}",
        CHATML.replace("in messages", "in messages if m.role != 'system'"),
        "{{ raise_exception('no system turns') }}",
        "{% for m in %}",
    ],
)
def test_another_chat_template_is_refused(tmp_path, template):
    save_folder(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    with pytest.raises(InputError, match="chat_template"):
        read_weights(tmp_path)


@torch.no_grad()
def test_smollm2_gives_transformers_logits_and_replies():
    folder = smollm2()
    loaded = load_model(folder, device="cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    system = {"role": "system", "content": "Be brief."}
    for messages in (
        [user("What is the capital of France?")],
        [system, user("I am Ada, born in 1815."), assistant("Hello!"), user("你好, what is my name?")],
    ):
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).input_ids
        assert ids[0].tolist() == encode_prompt(
            loaded.tokenizer, loaded.chat_format, parse_messages(messages)
        )
        assert (loaded.model(ids) - theirs(ids).logits).abs().max() < 1e-3
        reply = theirs.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.shape[1] :]
        ours = respond(loaded, messages, Sampling(max_new_tokens=16, temperature=0))
        assert ours and ours == tokenizer.decode(reply, skip_special_tokens=True)


def test_a_lora_trains_on_smollm2(tmp_path):
    folder = smollm2()
    system = {"role": "system", "content": "Be brief."}
    records = [
        {"conversations": [system, user(f"Who are you, {n}?"), assistant("I am Pebble.")]} for n in "ABCDEF"
    ]
    flags = ["--data_path", write_jsonl(tmp_path / "identity.jsonl", records), "--lora_name", "pebble"]
    flags += ["--max_steps", 4, "--batch_size", 2, "--learning_rate", 2e-3, "--log_interval", 1]
    run("trainer/train_lora.py", "--from_weight", folder, "--out_dir", tmp_path, "--device", "cpu", *flags)
    losses = [
        line["loss"] for line in read_jsonl(tmp_path / "pebble_576" / "metrics.jsonl") if "loss" in line
    ]
    assert losses[-1] < 0.8 * losses[0]
    tuned = load_model(folder, device="cpu", lora_path=tmp_path / "pebble_576.pth")
    assert tuned.model.config.n_layers == 30
