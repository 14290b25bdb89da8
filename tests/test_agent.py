"""A model that really calls a calculator, and really thinks: in chat, in scoring and in RL."""

import json
from dataclasses import replace

import pytest
import torch

from pocketmind.model import Sampling, load_model, respond
from pocketmind.model.chat import MINIMIND2, encode_chat, encode_prompt, parse_messages
from pocketmind.model.generation.answer import learned_to_think
from pocketmind.model.generation.episodes import Episode, play
from pocketmind.model.generation.generator import Generator
from pocketmind.model.generation.texts import generate_replies
from pocketmind.model.generation.tools import Toolbox
from pocketmind.model.loading import prepare_model
from pocketmind.scripts import score_model
from tests.dataset.corpora import chat, user
from tests.helpers import read_jsonl, run, write_jsonl
from tests.scripts.parrot import TOOL_CHATS, agent_parrot, parrot
from tests.trainer.interference import assert_identical, run_stage, stop_at

GREEDY, CALCULATOR = Sampling(40, temperature=0), Toolbox(["calculator"])


@pytest.fixture(scope="module")
def weight(tmp_path_factory):
    agent_parrot().save(path := tmp_path_factory.mktemp("agent") / "full_sft_64.pth")
    return path


def episode(loaded, question, sampling=GREEDY):
    messages = CALCULATOR.offered_in(parse_messages([user(question)]))
    return Episode(encode_prompt(loaded.tokenizer, MINIMIND2, messages), sampling)


def test_episodes_hold_the_ids_that_sft_would_and_their_log_probabilities(weight):
    loaded = load_model(weight)
    episodes = [episode(loaded, question) for question in ("6*7?", "1/0?", "6*7?")]
    play(Generator(loaded, 2, 256), episodes, CALCULATOR)
    for played, turns in zip(episodes, (TOOL_CHATS[0], TOOL_CHATS[3], TOOL_CHATS[0]), strict=True):
        ids, mask = encode_chat(loaded.tokenizer, MINIMIND2, CALCULATOR.offered_in(parse_messages(turns)))
        assert played.replies[-1].prompt + played.replies[-1].tokens == ids[:-1]
        whole = loaded.model(torch.tensor([ids[:-1]]))[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        drawn = [value for reply in played.replies for value in reply.log_probs]
        assert drawn == pytest.approx(whole[torch.tensor(mask[1:])].tolist(), abs=1e-4)


def test_an_episode_does_not_depend_on_its_neighbours_and_keeps_to_its_limits(weight):
    loaded = load_model(weight)

    def texts(slots, length=256, max_turns=8):
        episodes = [episode(loaded, "2+3?", Sampling(40, 1, top_p=1, seed=seed)) for seed in range(8)]
        play(Generator(loaded, slots, length), episodes, CALCULATOR, max_turns)
        return [played.texts for played in episodes]

    assert texts(8) == texts(3) == texts(1) and {1, 2} <= {*map(len, texts(8))}
    first_turns = [turns[:1] for turns in texts(8)]
    assert texts(8, max_turns=1) == texts(8, length=len(episode(loaded, "2+3?").prompt) + 30) == first_turns


def test_chat_prints_the_answer_alone_and_the_calls_on_stderr(weight):
    done = run(
        "eval_model.py", "--weight", weight, "--tools", "calculator", "--prompt", "6*7?", "--temperature", 0
    )
    assert done.stdout == "It is 42.\n" and '"6*7"}} -> {"result": "42"}' in done.stderr


def test_respond_runs_plain_functions(weight):
    asked = []

    def calculate_math(expression: str):
        """Work out an arithmetic expression."""
        asked.append(expression)
        return "42"

    assert respond(load_model(weight), "6*7?", GREEDY, tools=[calculate_math]) == "It is 42." and asked == [
        "6*7"
    ]


def test_thinking_can_be_turned_off(weight):
    def thoughts(loaded, may_think):
        prompt = encode_prompt(loaded.tokenizer, MINIMIND2, parse_messages([user("Why?")]))
        replies = generate_replies(loaded, [prompt] * 12, Sampling(40, seed=0, may_think=may_think))
        return {reply.text for reply in replies}

    assert thoughts(load_model(weight), True) == {"<think>\nLet me see.\n</think>\n\nBecause.", "Who knows."}
    assert thoughts(load_model(weight), False) == {"Who knows."}
    spelled_out = prepare_model(parrot(), "cpu", "auto")  # its tokenizer has no token for a tag
    assert not any(text.startswith("<think>") for text in thoughts(spelled_out, False))


def test_a_model_that_never_learned_to_think_says_so_and_answers(train, tmp_path):
    thought = [user("Why?"), {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}]
    data = write_jsonl(tmp_path / "thoughts.jsonl", [{"messages": thought}])
    plain, thinking = train("sft", "a"), train("sft", "b", "--data_path", data)
    later = train("dpo", "c", "--from_weight", thinking.path)
    assert [learned_to_think(load_model(r.path).origin) for r in (plain, thinking, later)] == [
        False,
        True,
        True,
    ]

    replace(parrot(), origin=load_model(plain.path).origin).save(tmp_path / "plain.pth")
    done = run(
        "eval_model.py",
        "--weight",
        tmp_path / "plain.pth",
        "--open_thinking",
        "--prompt",
        "html",
        "--top_k",
        1,
    )
    assert "never learned to think" in done.stderr and done.stdout.startswith("<img")


def test_answers_and_calls_are_scored(weight, tmp_path, capsys):
    other_call = json.loads(json.dumps(TOOL_CHATS[0]).replace('"expression": "6*7"', '"expression": "7*6"'))
    records = [{"messages": TOOL_CHATS[0]}, {"messages": other_call}, {"prompt": "6*7?", "gt": [4]}]
    data = write_jsonl(
        tmp_path / "test.jsonl", [*records, {"question": "6*7?", "answer": "6 x 7\n#### 42.0"}]
    )
    score_model.main(["--weight", str(weight), "--data_path", str(data), "--tools", "calculator", "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert [scores[f"{name}_accuracy"] for name in ("answer", "call", "format")] == [0.75, 0.5, 1]


def test_the_agent_stage_learns_to_call_and_resumes_exactly(weight, tmp_path, capsys):
    lacking = {
        "messages": chat("Rain?", ""),
        "tools": [{"function": {"name": "get_current_weather"}}],
        "gt": ["no"],
    }
    data = write_jsonl(tmp_path / "rl.jsonl", [{"conversations": chat("2+3?", ""), "gt": ["5"]}, lacking])
    flags = [
        "--from_weight",
        weight,
        "--data_path",
        data,
        "--max_steps",
        8,
        "--log_interval",
        1,
        "--beta",
        0.01,
    ]
    flags += ["--num_generations", 12, "--max_gen_len", 40, "--learning_rate", 3e-4, "--dtype", "float32"]
    assert run_stage("agent", [*flags, "--out_dir", tmp_path / "a"]) == 0
    said = capsys.readouterr().err
    assert "Skipped 1: it offers the tool get_current_weather" in said and "Reward: answer + format" in said
    lines = read_jsonl(tmp_path / "a/agent_64/metrics.jsonl")
    assert lines[0]["reward"] < 0.8 < 0.9 < lines[-1]["reward"] == lines[-1]["reward_answer"]
    assert max(line["approx_kl"] for line in lines) < 1e-6  # so the results between the turns are in place

    assert run_stage("agent", [*flags, "--out_dir", tmp_path / "b"], stop_at(2)) == 143
    assert run_stage("agent", [*flags, "--out_dir", tmp_path / "b"]) == 0
    assert_identical(*(torch.load(tmp_path / name / "agent_64.pth") for name in "ab"))
