import asyncio
import json

import openai
import pytest

from pocketmind.model.chat import ToolCall
from pocketmind.model.generation.answer import Answer, split_answer
from pocketmind.model.generation.sampling import Sampling
from pocketmind.scripts.server.bodies import ChatBody
from pocketmind.scripts.server.completion import ChatCompletion
from pocketmind.scripts.server.engine import Job
from pocketmind.scripts.server.prompts import ChatPrompt

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>'
WEATHER = ToolCall("weather", '{"city": "北京"}')
CASES = [
    ("plain <t and <think>\n", Answer("", "plain <t and <think>\n")),
    ("<thin", Answer("", "<thin")),
    ("<think>\na < b\n\nc\n</think>\n\nSo.", Answer("a < b\n\nc", "So.")),
    ("<think>\nnever closed </th", Answer("never closed </th", "")),
    (f"<think>\nhm\n</think>\n\nLooking.\n{CALL}\n{CALL}", Answer("hm", "Looking.", (WEATHER, WEATHER))),
    ("a\n<tool_call>{broken</tool_call>", Answer("", "a\n<tool_call>{broken</tool_call>")),
    ("<tool_call>[1]</tool_call><tool_call>{", Answer("", "<tool_call>[1]</tool_call><tool_call>{")),
]


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_parts_only_grow_towards_the_whole(text, expected):
    assert split_answer(text, finished=True, has_tools=True) == expected
    answers = [split_answer(text[:end], False, True) for end in range(len(text) + 1)]
    for before, after in zip(answers, [*answers[1:], expected], strict=True):
        assert after.content.startswith(before.content) and after.reasoning.startswith(before.reasoning)


def test_a_call_stays_text_when_no_tool_was_offered():
    assert split_answer(CALL, finished=True, has_tools=False) == Answer("", CALL)


def test_the_official_types_read_a_tool_call():
    async def both():
        job = Job([1], Sampling(), asyncio.Event(), CALL, 9, "end")
        completion = ChatCompletion("m", ChatBody(messages=[]), [job], None, ChatPrompt([1], tools=("{}",)))
        return await completion.whole(), [event async for event in completion.stream()]

    whole, events = asyncio.run(both())
    choice = openai.types.chat.ChatCompletion.model_validate(whole).choices[0]
    chunk = openai.types.chat.ChatCompletionChunk.model_validate(json.loads(events[0][6:])).choices[0]
    assert choice.finish_reason == chunk.finish_reason == "tool_calls"
    for call in (choice.message.tool_calls[0], chunk.delta.tool_calls[0]):
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "北京"})
