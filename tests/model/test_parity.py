"""Our forward pass against transformers', on the same random weights."""

import pytest
import torch
import transformers

from pocketmind.model.config import LMConfig
from pocketmind.model.transformer import Transformer
from tests.model.formats.models import randomize, some_ids


def pair(qk_norm=False, kv_heads=2, head_dim=16, tied=True, theta=1e6, yarn_factor=1.0, trained=64):
    rope = {"rope_type": "default", "rope_theta": theta}
    if yarn_factor > 1:
        rope |= {"rope_type": "yarn", "factor": yarn_factor, "original_max_position_embeddings": trained}
    settings = (transformers.Qwen3Config if qk_norm else transformers.LlamaConfig)(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        rms_norm_eps=1e-5,
        tie_word_embeddings=tied,
        max_position_embeddings=int(trained * yarn_factor),
        rope_parameters=rope,
    )
    theirs = randomize(transformers.AutoModelForCausalLM.from_config(settings))
    shape = {"qk_norm": qk_norm, "head_dim": head_dim, "tie_embeddings": tied}
    positions = {"max_seq_len": trained, "rope_theta": theta, "yarn_factor": yarn_factor}
    ours = Transformer(LMConfig(256, 64, 2, 4, kv_heads, **shape, **positions)).eval()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("qk_norm", [False, True], ids=["llama", "qwen3"])
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"kv_heads": 4, "tied": False},
        {"kv_heads": 1, "head_dim": 32, "theta": 1e4},
        {"yarn_factor": 4.0},
        {"yarn_factor": 4.0, "trained": 512, "head_dim": 64},
        {"yarn_factor": 2.5, "trained": 2048, "theta": 1e4},
    ],
    ids=str,
)
@torch.no_grad()
def test_logits_match_transformers(qk_norm, shape):
    ours, theirs = pair(qk_norm, **shape)
    ids = some_ids(256)  # four times the shortest trained length
    assert (ours(ids) - theirs(ids).logits).abs().max() < 1e-4


@torch.no_grad()
def test_these_models_are_sensitive_to_yarn():
    ids = some_ids(256)
    assert (pair()[0](ids) - pair(yarn_factor=4.0)[1](ids).logits).abs().max() > 0.1


@pytest.mark.parametrize("qk_norm", [False, True], ids=["llama", "qwen3"])
def test_gradients_match_transformers(qk_norm):
    ours, theirs = pair(qk_norm)
    ids = some_ids()
    torch.nn.functional.cross_entropy(ours(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    theirs(ids, labels=ids).loss.backward()
    for name, parameter in theirs.named_parameters():
        torch.testing.assert_close(ours.get_parameter(name).grad, parameter.grad, atol=1e-5, rtol=1e-4)
