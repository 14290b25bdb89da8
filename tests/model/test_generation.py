import numpy as np
import pytest
import torch

from model import InputError, LMConfig, Sampling, Transformer, generate, respond
from model.chat import MINIMIND2
from model.generation.generator import Generator, Reply, generate_replies
from model.generation.sampling import choose_token, is_looping
from model.loading import LoadedModel


@pytest.fixture(params=[{}, {"use_moe": True, "qk_norm": True}], ids=["dense", "moe"])
def loaded(request, toy):
    torch.manual_seed(0)
    model = Transformer(LMConfig(toy.tokenizer.vocab_size, 32, 2, 4, **request.param)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    return LoadedModel(model, toy.tokenizer, MINIMIND2)


def without_cache(model, reply):
    return (
        model(torch.tensor([reply.prompt + reply.tokens]))[0, len(reply.prompt) - 1 : -1].argmax(-1).tolist()
    )


def test_replies_that_join_and_leave_equal_the_whole_forward_pass(loaded):
    generator = Generator(loaded, slots=3, length=64)
    first, left, long = (
        generator.start(range(3, 3 + n), Sampling(m, 0)) for n, m in [(4, 5), (9, 30), (1, 20)]
    )
    generator.step()
    generator.release(left)
    late = generator.start([7, 8, 9], Sampling(12, 0))
    while generator.active:
        generator.step()
    assert left.finish_reason == "cancelled"
    for reply in (first, long, late):
        assert len(reply.tokens) > 1 and reply.tokens == without_cache(loaded.model, reply)


def test_a_seed_gives_one_reply_alone_or_in_a_batch(loaded):
    sampling = Sampling(12, temperature=1.0, seed=5)
    batch = generate_replies(loaded, [[5, 6], [7], [8, 9, 10]], sampling, slots=2)
    assert batch[2].tokens == generate_replies(loaded, [[8, 9, 10]], sampling)[0].tokens
    assert generate(loaded, ["猫"], sampling) != generate(
        loaded, ["猫"], Sampling(12, temperature=1.0, seed=6)
    )
    assert respond(loaded, "hi", sampling) == respond(loaded, [{"role": "user", "content": "hi"}], sampling)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_p": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ({"top_p": 1, "top_k": 1}, [1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(settings, expected):
    logits, random = np.log(np.float32([0.5, 0.3, 0.15, 0.05])), np.random.default_rng(0)
    draws = [choose_token(logits, [], Sampling(temperature=1, **settings), random) for _ in range(3000)]
    assert np.bincount(draws, minlength=4) / 3000 == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("logits", [[2.0, 1.5], [-1.0, -1.5]])
def test_the_penalty_lowers_negative_logits_too(logits):
    assert choose_token(np.float32(logits), [0], Sampling(temperature=0, repetition_penalty=2), None) == 1


def test_loops():
    assert is_looping([9, 8, *[1, 2, 3] * 16])
    assert not is_looping([1, 2, 3] * 5)
    assert not is_looping(list(range(30)) * 3)


def test_a_stop_text_works_across_tokens_and_never_shows(toy):
    reply = Reply([1], Sampling(temperature=0, stop=("饕餮",)), toy.tokenizer, room=99)
    for token in toy.tokenizer.encode("饕 好饕餮 after"):
        if not reply.finish_reason:
            reply.advance(np.eye(toy.tokenizer.vocab_size, dtype=np.float32)[token])
            assert "饕 好".startswith(reply.text)
    assert (reply.text, reply.finish_reason) == ("饕 好", "stop")


@pytest.mark.parametrize("bad", [{"temperature": -1}, {"top_p": 2}, {"max_new_tokens": 0}, {"stop": [""]}])
def test_bad_sampling_settings_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Sampling(**bad)
