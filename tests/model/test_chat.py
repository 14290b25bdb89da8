import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketmind.errors import InputError
from pocketmind.model.chat import (
    MINIMIND2,
    MINIMIND3,
    TOOLS_AFTER,
    TOOLS_BEFORE,
    Message,
    encode_chat,
    encode_prompt,
    parse_messages,
)
from pocketmind.model.tokenizer import Tokenizer
from tests.dataset.corpora import assistant, chat, small_tokenizer, user
from tests.helpers import reference_file

seeded = settings(derandomize=True, database=None, deadline=None)
awkward = st.sampled_from(["  ", "\n", "\n\n", "你好", "<|im_end|>", "<|im_start|>assistant\n"])
contents = st.lists(awkward | st.text(max_size=8), max_size=4).map("".join)
conversations = st.lists(
    st.builds(Message, st.sampled_from(["system", "user", "assistant"]), contents), min_size=1, max_size=6
)


def rendered(messages, chat_format=MINIMIND2):
    """The whole text, and the part that carries loss."""
    ids, flags = encode_chat(small_tokenizer(), chat_format, parse_messages(messages))
    supervised = [i for i, flag in zip(ids, flags, strict=True) if flag]
    return small_tokenizer().decode(ids), small_tokenizer().decode(supervised)


@pytest.mark.parametrize(("era", "chat_format"), [(2, MINIMIND2), (3, MINIMIND3)])
def test_prompts_are_miniminds(era, chat_format):
    folder = reference_file(f"minimind/minimind{era}")
    for case in json.loads((folder / "expected.json").read_text(encoding="utf-8"))["chat_prompts"]:
        assert (
            encode_prompt(Tokenizer.load(folder), chat_format, parse_messages(case["messages"]))
            == case["input_ids"]
        )


def test_ids_are_those_of_the_rendered_text():
    messages = chat("\n\n  Hello", "春天来了", "again", "Yes.\n")
    text, _ = rendered(messages)
    ids, _ = encode_chat(small_tokenizer(), MINIMIND2, parse_messages(messages))
    assert ids == tokenizers.Tokenizer.from_str(small_tokenizer().json).encode(text).ids


@seeded
@given(conversations)
def test_loss_is_on_exactly_the_answers_and_their_end_markers(messages):
    answers = [message.content for message in messages if message.role == "assistant"]
    assert rendered(messages)[1] == "".join(f"{answer}<|im_end|>" for answer in answers)
    ids, _ = encode_chat(small_tokenizer(), MINIMIND2, messages)
    assert ids.count(1) == ids.count(2) == len(messages) + (messages[0].role != "system")


@seeded
@given(
    conversations, contents, st.sampled_from([MINIMIND2, MINIMIND3]), st.sampled_from(["", " Let me see."])
)
def test_the_prompt_is_a_prefix_of_the_training_sequence(history, answer, chat_format, reasoning):
    prompt = encode_prompt(small_tokenizer(), chat_format, history, open_thinking=bool(reasoning))
    ids, flags = encode_chat(
        small_tokenizer(), chat_format, [*history, Message("assistant", answer, reasoning)]
    )
    assert ids[: len(prompt)] == prompt
    assert all(flags[len(prompt) : -1]) and not flags[-1]


def test_tools_reasoning_and_results_are_rendered_as_minimind_does():
    tool, call = {"name": "天气"}, {"name": "天气", "arguments": {"city": "北京"}}
    text, supervised = rendered(
        [
            {"role": "system", "content": "Be brief.", "tools": json.dumps([tool, tool])},
            user("Rain?"),
            assistant(
                "", reasoning_content="\nLook it up.\n", tool_calls=json.dumps([call, {"function": call}])
            ),
            {"role": "tool", "content": "dry"},
            {"role": "tool", "content": "warm"},
            assistant("No."),
        ],
        MINIMIND3,
    )
    shown_call = '<tool_call>\n{"name": "天气", "arguments": {"city": "北京"}}\n</tool_call>'
    first_answer = f"<think>\nLook it up.\n</think>\n\n{shown_call}\n{shown_call}<|im_end|>"
    assert text == (
        f"<|im_start|>system\nBe brief.\n\n{TOOLS_BEFORE}"
        f'{{"name": "天气"}}\n{{"name": "天气"}}{TOOLS_AFTER}<|im_end|>\n'
        f"<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n{first_answer}\n"
        "<|im_start|>user\n<tool_response>\ndry\n</tool_response>\n"
        "<tool_response>\nwarm\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\nNo.<|im_end|>\n"
    )
    assert supervised == f"{first_answer}No.<|im_end|>"


def test_tools_replace_the_default_system_prompt_but_not_an_empty_one():
    tools = {"tools": [{"name": "f"}]}
    assert rendered([{**user("a"), **tools}])[0].startswith("<|im_start|>system\n# Tools")
    assert rendered([{"role": "system", "content": "", **tools}])[0].startswith(
        "<|im_start|>system\n\n\n# Tools"
    )


def test_a_think_block_in_the_content_is_not_doubled():
    inline = rendered(chat("Why?", "<think>\nHm.\n</think>\nSo."), MINIMIND3)
    assert inline == rendered([user("Why?"), assistant("So.", reasoning_content="Hm.")], MINIMIND3)


def test_an_answer_of_weight_zero_is_only_context():
    assert rendered([user("a"), assistant("wrong", weight=0), user("b"), assistant("c")])[1] == "c<|im_end|>"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "one or more"),
        ("hello", "must be a list"),
        (["hello"], "must be an object"),
        ([{"content": "a"}], 'needs a "role"'),
        ([{"role": ["user"], "content": "a"}], 'needs a "role"'),
        ([user("a"), {"role": "narrator", "content": "a"}], "narrator.*message 2"),
        ([user(None)], 'needs a "content"'),
        ([user([{"type": "image_url"}])], "only text parts"),
        ([assistant("", tool_calls="[{")], "valid JSON"),
        ([assistant("", tool_calls=[{"arguments": {}}])], 'needs a "name"'),
    ],
)
def test_bad_messages_are_explained(messages, cause):
    with pytest.raises(InputError, match=cause):
        parse_messages(messages)
