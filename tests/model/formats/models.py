"""Tiny random models, and the real one, for the tests of every format."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch

from pocketmind.model.chat import ChatFormat, encode_prompt, parse_messages
from pocketmind.model.config import LMConfig
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.texts import generate_replies
from pocketmind.model.loading import build_model, prepare_model
from pocketmind.model.store.weights import Weights
from pocketmind.model.transformer import Transformer
from pocketmind.scripts.convert_model import main as convert
from tests.dataset.corpora import small_tokenizer

MOE3 = {"use_moe": True, "qk_norm": True, "shared_experts": 0, "active_experts": 1}
SHAPES = {
    "dense": {},
    "untied": {"tie_embeddings": False, "rope_theta": 500.0, "norm_eps": 1e-3},
    "qk_norm": {"qk_norm": True, "head_dim": 32},
    "yarn": {"yarn_factor": 4.0, "max_seq_len": 32},
    "moe": {"use_moe": True},
    "moe_two_shared": {"use_moe": True, "shared_experts": 2, "active_experts": 1},
    "moe_none_shared": {"use_moe": True, "shared_experts": 0},
    "moe_qk_norm": MOE3,
}


def randomize(model):
    """Large weights and uneven norms, so that a wrong position or a swapped tensor shows."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, *((1.0, 0.2) if parameter.dim() == 1 else (0.0, 0.15)))
    return model.eval()


def random_weights(tokenizer=None, chat_format=None, **shape):
    tokenizer = tokenizer or small_tokenizer()
    shape = {"vocab_size": tokenizer.vocab_size, "d_model": 64, "n_layers": 2, "n_heads": 4, **shape}
    config = LMConfig(**shape)
    tensors = dict(randomize(Transformer(config)).state_dict())
    return Weights(tensors, config, tokenizer, chat_format or ChatFormat(), is_chat=True)


def some_ids(length=48):
    return torch.randint(3, 250, (2, length), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def logits_of(weights, ids):
    return build_model(weights.config, weights.tensors, torch.device("cpu")).eval()(ids)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text("utf-8")), **changes}), "utf-8")


@cache
def _download_smollm2():
    from huggingface_hub import snapshot_download

    wanted = ["*config.json", "tokenizer.json", "model.safetensors"]
    try:
        return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))
    except Exception as error:
        return error


def smollm2():
    folder = _download_smollm2()
    if isinstance(folder, Exception):
        pytest.skip(f"HuggingFaceTB/SmolLM2-135M-Instruct could not be downloaded: {folder!r:.200}")
    return folder


def export(weights, folder, to, *flags, output=None):
    """Save the weights, and convert them as the command does."""
    weights.save(folder / "source.pth")
    output = folder / (output or {"gguf": "model.gguf", "pth": "model.pth"}.get(to, to))
    convert(["--weight", str(folder / "source.pth"), "--to", to, "--output", str(output), *map(str, flags)])
    return output


def greedy(weights, prompt, length):
    sampling = Sampling(max_new_tokens=length, temperature=0, stop_loops=False)
    return generate_replies(prepare_model(weights, "cpu", "float32"), [prompt], sampling)[0]


def prompt_ids(weights, messages, tools=None):
    return encode_prompt(weights.tokenizer, weights.chat_format, parse_messages(messages, tools))
