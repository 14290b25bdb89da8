"""The built-in rewards, what a record expects, and reward models."""

import json
import random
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
from pocketmind.trainer.rl.matching import fraction_found
from pocketmind.trainer.rl.reward_model import RewardModel
from pocketmind.trainer.rl.rewards import (
    Attempt,
    answer_reward,
    format_reward,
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
    ("value", "holding", "lacking"),
    [
        (
            "12",
            ["It is 12.", "答案是１２。", "12.0", "20-12", "x=12cm", "3,12"],
            ["3120", "12.5", "-12", "0.12", "12,000"],
        ),
        ("10063", ["10,063", "10063元"], ["100630", "1,0063"]),
        ("-4", ["是-4", "−4"], ["4", "9-4"]),
        ("3.14", ["3.14159", "3.140"], ["3.1", "3.15"]),
        ("0.5", [".5", "0.50", "5e-1"], ["0.54", "5"]),
        ("1/2", ["so 1/2."], ["11/2", "1/23", "-1/2"]),
        ("Paris.", ["paris!", "是Paris吧"], ["comparison", "Parish"]),
        ("2", ["x=2"], ["1/2", "5²", "2^8", "9 m²", "5 m^2"]),
        ("A", ["(A)", "选Ａ。", "I think A is right"], ["It is a cat, so B", "A good guess is C.", "A or B"]),
        ("I", ["I."], ["I think it is B", "I'd say no"]),
        ("能", ["能。", "答案是能"], ["不可能", "功能"]),
        ("是", ["是的", "答案：是"], ["不是", "答案是：否", "不，这个说法是错的"]),
        ("北京", ["首都是北京。"], ["南京"]),
    ],
)
def test_values_are_found_as_what_they_are(value, holding, lacking):
    found = {text: fraction_found([value], text) for text in holding + lacking}
    assert found == dict.fromkeys(holding, 1) | dict.fromkeys(lacking, 0)


def test_a_number_is_found_exactly_when_it_was_written():
    draw = random.Random(0)
    for _ in range(500):
        numbers = [draw.randint(-(10**size), 10**size) for size in draw.choices(range(7), k=3)]
        text = draw.choice([" and ", "，", ", ", "或"]).join(
            format(n, draw.choice([",", "d", ".1f"])) for n in numbers
        )
        wanted = int(str(abs(numbers[0]))[draw.randrange(len(str(abs(numbers[0])))) :])
        assert fraction_found([str(wanted), str(numbers[1])], text + ".") == 0.5 + 0.5 * (wanted in numbers)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"conversations": chat("Q", ""), "gt": ["1", 2.5]}, ("1", "2.5")),
        ({"Prompt": "Q", "GT": '["a", "b"]'}, ("a", "b")),
        ({"question": "Q", "answer": 0}, ("0",)),
        ({"question": "Q", "answer": "Long working. " * 20 + "\n#### 1,200"}, ("1,200",)),
        ({"problem": "Q", "solution": r"So \boxed{7}."}, ("7",)),
        ({"messages": chat("Q", "<think>\n9\n</think>\n\nParis")}, ("Paris",)),
        ({"instruction": "Q", "output": "An essay. " * 20}, ()),
        ({"messages": chat("Q")}, ()),
        ({"conversations": chat("Q", "无")}, ()),
        ({"prompt": "Q", "gt": "false", "label": False}, ("false",)),
        ({"prompt": chat("Q"), "reward_model": {"ground_truth": "7"}}, ("7",)),
        ({"problem": "Q", "solution": r"So \boxed{\frac{1}{2}}."}, (r"\frac{1}{2}",)),
        ({"question": "Q", "answer": "#### Conclusion\n" + "An essay. " * 20}, ()),
        ({"question": "Q", "answer": {"any": ["a", "b"]}}, ()),
        ("Q", ()),
    ],
)
def test_a_record_gives_its_question_and_what_it_expects(record, expected):
    prompt = prompt_of(record)
    assert (prompt.messages, prompt.expected) == ([Message("user", "Q")], expected)
    assert prompt.record == (record if isinstance(record, dict) else {"text": "Q"})


CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 42}}\n</tool_call>'


def test_only_the_final_words_count_as_the_answer():
    assert answer_reward(attempt(CALL, "<think>\n1\n</think>\n\n42")) == 1
    for turns in (["<think>\n42"], ["<think>\n42\n</think>\n\n41"], [CALL], ["42" + CALL, "No"]):
        assert answer_reward(attempt(*turns)) == 0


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


def test_a_model_with_its_own_code_runs_only_when_trusted(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    path, config = classifier(kind="LlamaModel")[0], tmp_path / "judge/config.json"
    (tmp_path / "judge/own.py").write_text(OWN_CODE.format(ran=str(tmp_path / "ran")))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"AutoModel": "own.Judge"}}))
    with pytest.raises(InputError, match="--trust_remote_code"):
        RewardModel(path, CPU, False)
    assert not (tmp_path / "ran").exists()
    assert RewardModel(path, CPU, True).score(REPLIES[:5]) == [1, 2, 3, 3, 3]
