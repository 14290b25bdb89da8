import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from pocketmind.errors import RunError
from pocketmind.model import (
    InputError,
    LMConfig,
    Sampling,
    Transformer,
    generate,
    load_model,
    respond,
    save_model,
)
from pocketmind.model.chat import MINIMIND2
from pocketmind.model.generation.compiled import compile_for_decoding
from pocketmind.model.generation.generator import Generator, Reply
from pocketmind.model.generation.sampling import choose_token, is_looping
from pocketmind.model.generation.texts import generate_replies
from pocketmind.model.loading import LoadedModel


@pytest.fixture(
    params=[{}, {"use_moe": True, "qk_norm": True}, {"architecture": "plus"}], ids=["dense", "moe", "plus"]
)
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


def test_copies_of_a_prompt_get_their_own_seeds_and_read_it_once(loaded):
    sampling, lengths = Sampling(9, temperature=2.0, top_p=1, seed=5), []
    alone = [
        generate_replies(loaded, [[5, 6, 7, 8, 9]], replace(sampling, seed=5 + i))[0].tokens for i in range(3)
    ]
    loaded.model.model.register_forward_pre_hook(lambda _, given: lengths.append(len(given[0])))
    assert [reply.tokens for reply in generate_replies(loaded, [[5, 6, 7, 8, 9]] * 3, sampling)] == alone
    assert len(set(map(tuple, alone))) == 3 and lengths.count(5) == 1
    own = generate_replies(
        loaded, [[5, 6, 7, 8, 9]] * 3, [replace(sampling, seed=s) for s in (7, 5, 7)], slots=2
    )
    assert [reply.tokens for reply in own] == [alone[2], alone[0], alone[2]]
    with pytest.raises(InputError, match="one each"):
        generate(loaded, ["a", "b"], [sampling])


def assert_log_probs_are_a_whole_passs(model, reply, tolerance=1e-4):
    ids = torch.tensor(reply.prompt + reply.tokens)
    each = (
        (model(ids[None, :-1])[0] / (reply.sampling.temperature or 1))
        .log_softmax(-1)
        .gather(1, ids[1:, None])
    )
    assert reply.log_probs == pytest.approx(each[len(reply.prompt) - 1 :, 0].tolist(), abs=tolerance)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_log_probs_are_at_the_temperature_of_the_draw(loaded, temperature):
    for reply in generate_replies(loaded, [[5, 6], [7]], Sampling(9, temperature, top_p=0.9, seed=0)):
        assert_log_probs_are_a_whole_passs(loaded.model, reply)


def with_a_memory(model):
    model.model.layers[0].register_forward_hook(
        lambda _, given, x: x + given[2].previous(given[2].previous(x))
    )


@pytest.mark.parametrize(("keep_finished", "read_again"), [(True, 4), (False, 9)])
def test_a_reply_takes_more_tokens_finished_or_not(loaded, keep_finished, read_again):
    with_a_memory(loaded.model)
    generator, lengths = Generator(loaded, slots=3, length=64, keep_finished=keep_finished), []
    short, other, running = (
        generator.start(range(3, 3 + n), Sampling(m, 0)) for n, m in [(4, 2), (9, 20), (2, 9)]
    )
    generator.step()
    assert short.finish_reason == "length" and not running.finish_reason
    with loaded.model.model.register_forward_pre_hook(lambda _, given: lengths.append(len(given[0]))):
        followers = [generator.extend(running, [40, 41]), generator.extend(short, [50, 51, 52])]
    while generator.active:
        generator.step()
    assert lengths == [3, read_again] and followers[1].prompt == [*short.prompt, *short.tokens, 50, 51, 52]
    for reply in (other, *followers):
        assert_log_probs_are_a_whole_passs(loaded.model, reply)


def test_a_reply_that_overflowed_does_not_spoil_the_next_in_its_slot(loaded):
    generator = Generator(loaded, slots=2, length=64)
    embedding = loaded.model.model.embed_tokens
    with embedding.register_forward_hook(lambda _, given, x: x * torch.nan), pytest.raises(RunError):
        generator.start(range(3, 30), Sampling())
    replies = [generator.start(range(3, 3 + length), Sampling(4, 0)) for length in (2, 20)]
    while generator.active:
        generator.step()
    assert replies[0].tokens == without_cache(loaded.model, replies[0])


def test_int8_weights_decode_what_they_score_and_stay_near_the_model(toy, tmp_path):
    plain, rounded = (load_model(toy.base, device="cpu", int8=on) for on in (False, True))
    for reply in generate_replies(rounded, [[1, *range(60, 90)], [1, 70]], Sampling(9, 1.0, seed=0)):
        assert_log_probs_are_a_whole_passs(plain.model, reply, 0.05)
    held = [
        sum(t.nbytes for t in loaded.model.model.layers.state_dict().values()) for loaded in (plain, rounded)
    ]
    assert held[1] < 0.32 * held[0]
    with pytest.raises(InputError, match="int8"):
        save_model(rounded, tmp_path / "rounded.pth")


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_the_compiled_step_serves_every_length_and_leaves_batches_to_the_plain_one(toy, tmp_path):
    torch.manual_seed(0)
    model = Transformer(LMConfig(toy.tokenizer.vocab_size, 32, 1, 4))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    save_model(model, tmp_path / "one.pth", tokenizer_path=toy.folder)
    loaded = load_model(tmp_path / "one.pth", device="cpu", int8=True)
    loaded.compiled = compile_for_decoding(loaded.model, slots=2)
    assert loaded.compiled
    with torch.compiler.set_stance("fail_on_recompile"):
        for most in (5, 400):
            for reply in generate_replies(
                loaded, [[1, 5], [1]], [Sampling(n, 1.0, seed=0) for n in (3, most)]
            ):
                assert_log_probs_are_a_whole_passs(loaded.model, reply, 0.1)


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
