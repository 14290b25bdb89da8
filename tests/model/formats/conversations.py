"""What an exported chat template must render as we do."""

from pocketmind.model.chat import ChatFormat
from tests.dataset.corpora import assistant, user

AWKWARD = ChatFormat('Say "你好" {{ 1 }} %}\n\\n \'😀\' """')

_CALL = {"function": {"name": "weather", "arguments": {"city": "北京 <b>"}}}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "天气 & 'more'",
            "parameters": {"type": "object", "properties": {}},
        },
    }
    for name in ("weather", "time")
]
_SYSTEM = {"role": "system", "content": "Be brief."}
CONVERSATIONS = [  # messages, and tools
    ([user("你好")], None),
    ([_SYSTEM, user("1+1?"), assistant("2"), user("谢谢")], None),
    ([{"role": "system", "content": ""}, user(" a\n"), _SYSTEM, assistant("\n  b"), user("{{ c }}")], None),
    ([user("a"), {**assistant("\nb"), "reasoning_content": "\nwhy\n"}, user("c")], None),
    ([user("a"), assistant("<think>\nwhy\n</think>\n\nb"), user([{"type": "text", "text": "c"}])], None),
    ([_SYSTEM, user("a")], _TOOLS),
    ([{"role": "system", "content": ""}, user("a")], _TOOLS),
    (
        [
            user("a"),
            {**assistant(None), "tool_calls": [_CALL, {"name": "time", "arguments": '{"zone":8}'}]},
            {"role": "tool", "content": "sunny"},
            {"role": "tool", "content": "noon"},
            {**assistant("Again."), "tool_calls": [{"name": "time"}]},
            {"role": "tool", "content": "one"},
        ],
        _TOOLS,
    ),
]
