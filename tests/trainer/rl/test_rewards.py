"""The built-in rewards, what a record expects, and reward models."""

import json
from dataclasses import replace

import pytest
import torch

from pocketmind.dataset.prompts import as_prompt
from pocketmind.dataset.read.fields import as_fields
from pocketmind.dataset.read.reader import ReadOptions
from pocketmind.model import InputError
from pocketmind.model.chat import Message
from pocketmind.model.formats.huggingface_export import write_tokenizer
from pocketmind.model.loading import read_weights
from pocketmind.trainer.rl.reward_model import RewardModel
from pocketmind.trainer.rl.rewards import (
    Attempt,
    format_reward,
    judge_answer,
    length_reward,
    repetition_reward,
)
from tests.dataset.corpora import chat

CPU = torch.device("cpu")


def prompt_of(record, **options):
    return as_prompt(as_fields(record, "text"), ReadOptions(**options))


def attempt(*turns, tokens=10, cut_off=False):
    record = {"prompt": "6*7?", "gt": 42, "tools": [{"function": {"name": "f"}}]}
    return Attempt(prompt_of(record), list(turns), tokens, cut_off)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"conversations": chat("Q", ""), "gt": ["1", 2.5]}, [["1"], ["2.5"]]),
        ({"Prompt": "Q", "GT": '["a", "b"]'}, [["a"], ["b"]]),
        ({"question": "Q", "answer": 0}, [["0"]]),
        ({"question": "Q", "answer": "Long working. " * 20 + "\n#### 1,200"}, [["1,200"]]),
        ({"problem": "Q", "solution": r"So \boxed{7}."}, [["7"]]),
        ({"messages": chat("Q", "<think>\n9\n</think>\n\nParis")}, [["Paris"]]),
        ({"instruction": "Q", "output": "An essay. " * 20}, []),
        ({"messages": chat("Q")}, []),
        ({"conversations": chat("Q", "无")}, []),
        ({"prompt": "Q", "gt": "false", "label": False}, [["false"]]),
        ({"prompt": chat("Q"), "reward_model": {"ground_truth": "7"}}, [["7"]]),
        ({"prompt": chat("Q"), "reward_model": {"ground_truth": 0}}, [["0"]]),
        ({"prompt": "Q", "reward_model": '{"ground_truth": {"target": ["a", "b"]}}'}, [["a", "b"]]),
        ({"prompt": "Q", "label": 0}, [["0"]]),
        ({"prompt": "Q", "completion": "Paris", "label": 1}, [["Paris"]]),
        ({"question": "Q", "golden_answers": ["a", "b"]}, [["a", "b"]]),
        ({"question": "Q", "answer": ["a", "b"]}, [["a", "b"]]),
        ({"question": "Q", "answers": {"text": ["a"], "answer_start": [3]}}, [["a"]]),
        ({"question": "Q", "answer": "[0, 1]"}, [["[0, 1]"]]),
        ({"problem": "Q", "solution": r"So \boxed{\frac{1}{2}}."}, [[r"\frac{1}{2}"]]),
        ({"question": "Q", "answer": "#### Conclusion\n" + "An essay. " * 20}, []),
        ({"question": "Q", "answer": {"any": ["a", "b"]}}, []),
        ("Q", []),
    ],
)
def test_a_record_gives_its_question_and_what_it_expects(record, expected):
    prompt = prompt_of(record)
    assert (prompt.messages, list(map(list, prompt.expected))) == ([Message("user", "Q")], expected)
    assert prompt.record == (record if isinstance(record, dict) else {"text": "Q"})


CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 42}}\n</tool_call>'


def test_only_the_final_words_count_as_the_answer():
    assert judge_answer(attempt(CALL, "<think>\n1\n</think>\n\n42")) == 1
    for turns in (["<think>\n42"], ["<think>\n42\n</think>\n\n41"], [CALL], ["42" + CALL, "No"]):
        assert judge_answer(attempt(*turns)) == 0


def test_the_rewards_for_form():
    assert [format_reward(attempt(text)) for text in ("Hi", f"<think>\na\n</think>\n\n{CALL}\n{CALL}")] == [
        0,
        0,
    ]
    broken = [
        "<think>",
        "a</think>",
        "a<think></think>",
        CALL[:-12],
        CALL.replace('"f"', '"g"'),
        CALL.replace("}}", "}"),
    ]
    assert {format_reward(attempt(text)) for text in [*broken, "<tool_response>", "<think></think>" * 2]} == {
        -0.5
    }
    assert format_reward(replace(attempt(CALL, "42"), calls_ran=False)) == -0.5

    long = "x" * 20
    attempts = attempt(long), attempt("x" * 10), attempt(long, tokens=75), attempt(long, cut_off=True)
    assert [length_reward(each, limit=100) for each in attempts] == [0, -0.25, -0.25, -0.5]
    texts = "one two three four", "a b c a b c a b", "你好啊你好啊你好"
    assert [repetition_reward(attempt(text)) for text in texts] == [0, -0.25, -0.25]


REPLIES = [([Message("user", "a cat?")], "the cat " * count) for count in range(1, 20)]


@pytest.fixture
def classifier(toy, tmp_path):
    """A sequence classifier of transformers' own, with random weights and a chat template."""
    import transformers

    def make(labels=1, kind="LlamaForSequenceClassification"):
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=320, num_labels=labels, initializer_range=0.1, **shape)
        model = getattr(transformers, kind)(config).eval()
        model.save_pretrained(tmp_path / "judge")
        write_tokenizer(replace(read_weights(toy.base), is_chat=True), tmp_path / "judge")
        return str(tmp_path / "judge"), model, transformers.AutoTokenizer.from_pretrained(tmp_path / "judge")

    return make


@pytest.mark.parametrize("labels", [1, 2])
def test_a_classifier_scores_a_batch_as_it_would_each_reply(classifier, labels):
    path, model, tokenizer = classifier(labels)
    expected = []
    for _, reply in REPLIES:
        logits = model(**tokenizer.apply_chat_template(chat("a cat?", reply), return_tensors="pt")).logits[0]
        expected.append((logits[0] if labels == 1 else logits[1] - logits[0]).item())
    assert RewardModel(path, CPU, False).score(REPLIES) == pytest.approx(expected, abs=1e-5)


def test_a_reward_model_takes_part_in_a_run(classifier, train):
    line = train("grpo", "a", "--reward_model_path", classifier()[0], "--max_steps", 1).lines[0]
    assert (
        line["reward"] == pytest.approx(line["reward_model"] + line["reward_fond_of_cats"])
        and line["reward_model"]
    )


def test_a_model_with_no_trained_score_is_refused(classifier, tmp_path):
    with pytest.raises(InputError, match="not a reward model"):
        RewardModel(classifier(kind="LlamaForCausalLM")[0], CPU, False)
    with pytest.raises(InputError, match="Cannot load --reward_model_path"):
        RewardModel(str(tmp_path / "no" / "such"), CPU, False)


OWN_CODE = """
from pathlib import Path
from transformers import LlamaModel
Path({ran!r}).touch()

class Judge(LlamaModel):
    def get_score(self, tokenizer, chat):
        return chat[-1]["content"].count("cat")
"""


def test_a_model_with_its_source_code_runs_only_when_trusted(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    path, config = classifier(kind="LlamaModel")[0], tmp_path / "judge/config.json"
    (tmp_path / "judge/own.py").write_text(OWN_CODE.format(ran=str(tmp_path / "ran")))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"AutoModel": "own.Judge"}}))
    with pytest.raises(InputError, match="--trust_remote_code"):
        RewardModel(path, CPU, False)
    assert not (tmp_path / "ran").exists()
    assert RewardModel(path, CPU, True).score(REPLIES[:5]) == [1, 2, 3, 3, 3]
