"""The chat format as a Jinja template, which is how transformers and llama.cpp take it, and back."""

import json
import re
from collections.abc import Mapping
from typing import NoReturn

import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pocketmind.errors import InputError
from pocketmind.model.chat import TOOLS_AFTER, TOOLS_BEFORE, ChatFormat, Message, encode_prompt
from pocketmind.model.tokenizer import Tokenizer

# The same steps as chat.py's render_chat. `write_template` defines the constants above it.
_TEMPLATE = r"""
{%- macro text_of(message) %}
    {%- if message.content is string %}{{ message.content }}
    {%- elif message.content %}{% for part in message.content %}{{ part.text }}{% endfor %}
    {%- endif %}
{%- endmacro %}
{%- set has_system = messages[0].role in ['system', 'developer'] %}
{%- set system = text_of(messages[0]) if has_system else '' %}
{%- if tools %}
    {{- start + 'system\n' + (system + '\n\n' if has_system else '') + before_tools }}
    {%- for tool in tools %}{{ '' if loop.first else '\n' }}{{ tool | tojson }}{% endfor %}
    {{- after_tools + end + '\n' }}
{%- elif has_system or default_system is not none %}
    {{- start + 'system\n' + (system if has_system else default_system) + end + '\n' }}
{%- endif %}
{%- for message in messages %}
    {%- set content = text_of(message) %}
    {%- if message.role == 'assistant' %}
        {%- set turn = namespace(text=content, reasoning=message.reasoning_content or '') %}
        {%- if think_block and not turn.reasoning and '</think>' in content %}
            {%- set turn.reasoning = content.split('</think>')[0].split('<think>')[-1] %}
            {%- set turn.text = content.split('</think>')[-1] %}
        {%- endif %}
        {%- set turn.reasoning = turn.reasoning.strip('\n') %}
        {{- start + 'assistant\n' }}
        {%- if turn.reasoning or think_block %}{% set turn.text = turn.text.lstrip('\n') %}{% endif %}
        {%- if think_block and not turn.reasoning %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
        {%- generation %}
        {%- if turn.reasoning %}{{ '<think>\n' + turn.reasoning + '\n</think>\n\n' }}{% endif %}
        {{- turn.text }}
        {%- for entry in message.tool_calls or [] %}
            {%- set tool_call = entry.function or entry %}
            {%- set arguments = tool_call.arguments or {} %}
            {{- '\n' if turn.text or not loop.first else '' }}
            {{- '<tool_call>\n{"name": "' + tool_call.name + '", "arguments": ' }}
            {%- if arguments is string %}{{ arguments }}{% else %}{{ arguments | tojson }}{% endif %}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
        {{- end }}
        {%- endgeneration %}
        {{- '\n' }}
    {%- elif message.role == 'tool' %}
        {%- if loop.first or messages[loop.index0 - 1].role != 'tool' %}{{ start + 'user' }}{% endif %}
        {{- '\n<tool_response>\n' + content + '\n</tool_response>' }}
        {%- if loop.last or messages[loop.index0 + 1].role != 'tool' %}{{ end + '\n' }}{% endif %}
    {%- elif not (loop.first and has_system) %}
        {%- set role = 'system' if message.role == 'developer' else message.role %}
        {{- start + role + '\n' + content + end + '\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- start + 'assistant\n' }}
    {%- if open_thinking or (enable_thinking and may_think) %}{{ '<think>\n' }}
    {%- elif think_block %}{{ '<think>\n\n</think>\n\n' }}
    {%- endif %}
{%- endif %}"""

_QUESTION = [Message("user", "Hello")]
_CONVERSATION = [
    Message("system", "Be brief."),
    *_QUESTION,
    Message("assistant", "Hi"),
    Message("user", "你好"),
]


def write_template(
    chat_format: ChatFormat, tokenizer: Tokenizer, marked: bool = True, may_think: bool = True
) -> str:
    """`marked`: with the tags by which transformers finds the tokens that carry loss. Only it knows them.

    `may_think`: whether `enable_thinking` opens a thought. llama.cpp sets that without being asked.
    """
    constants = {
        "start": tokenizer.start_token,
        "end": tokenizer.end_token,
        "default_system": chat_format.default_system,
        "think_block": chat_format.think_block,
        "may_think": may_think,
        "before_tools": TOOLS_BEFORE,
        "after_tools": TOOLS_AFTER,
    }
    lines = (
        "{%- set " + f"{name} = {'none' if value is None else json.dumps(value, ensure_ascii=False)}" + " %}"
        for name, value in constants.items()
    )
    return "\n".join(lines) + (_TEMPLATE if marked else _unmarked(_TEMPLATE))


def _unmarked(template: str) -> str:
    return re.sub(
        r"(\{%[-+]?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template
    )


def read_template(template: str, tokenizer: Tokenizer, named_tokens: Mapping[str, str]) -> ChatFormat:
    """Find the format by what the template renders, and check that ours then gives the same prompts."""
    start, end = tokenizer.start_token, tokenizer.end_token
    question, conversation = (_render(template, turns, named_tokens) for turns in (_QUESTION, _CONVERSATION))
    system_header = f"{start}system\n"
    has_system = question.startswith(system_header)
    chat_format = ChatFormat(
        default_system=question.removeprefix(system_header).partition(end)[0] if has_system else None,
        think_block=question.endswith("</think>\n\n"),
    )
    for theirs, turns in ((question, _QUESTION), (conversation, _CONVERSATION)):
        ours = tokenizer.decode(encode_prompt(tokenizer, chat_format, turns))
        if theirs != ours:
            raise InputError(
                f"Its chat_template is not the ChatML that PocketMind renders: it gives {theirs!r:.300} "
                f"where ours gives {ours!r:.300}. To use it as a base model, remove the template from a copy."
            )
    their_ids = tokenizers.Tokenizer.from_str(tokenizer.json).encode(question, add_special_tokens=False).ids
    if their_ids != encode_prompt(tokenizer, chat_format, _QUESTION):
        raise InputError("Its tokenizer splits the chat_template's prompt differently when given it whole.")
    return chat_format


def _render(template: str, messages: list[Message], named_tokens: Mapping[str, str]) -> str:
    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    # A template is code from a download, so it runs in the sandbox that transformers uses.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        return jinja.from_string(_unmarked(template)).render(
            messages=[{"role": message.role, "content": message.content} for message in messages],
            add_generation_prompt=True,
            tools=None,
            raise_exception=raise_exception,
            **named_tokens,
        )
    except Exception as error:  # whatever the template's own code raises
        raise InputError(f"Its chat_template cannot render a plain conversation ({error}).") from error
