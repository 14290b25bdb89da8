"""`response_format` and a required `tool_choice`: llguidance rules out each token that would break them."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pocketmind.errors import InputError, import_extra
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.scripts.server.bodies import ApiError, ChatBody

# JSON as the chat format writes it. Given free white space, a small model writes little else.
_SPACING = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}


class _Vocabulary:
    """A tokenizer as llguidance asks for it. Only the markers are special, so a tag is plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, tokenizer.end_id, None
        self.special_token_ids = [i for i, size in enumerate(tokenizer.token_bytes()) if not size]
        self.tokens = [piece or b"<unused>" for piece in tokenizer.pieces]

    def __call__(self, text: bytes) -> list[int]:
        return self.tokenizer.encode(text.decode())


class Grammars:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def matcher(self, body: ChatBody, tools: Sequence[str], thinking: bool) -> Any:
        """None if the reply is free. `tools` are the schemas that the prompt has."""
        schema, param = body.response_schema, "tool_choice" if body.must_call else "response_format"
        if schema is None and not body.must_call:
            return None
        try:
            llguidance = import_extra("llguidance", param)
        except InputError as error:
            raise ApiError(400, f"On this server: {error}", "unsupported_parameter", param) from None
        try:
            grammar = _lark(body, [json.loads(tool) for tool in tools], thinking)
            matcher = llguidance.LLMatcher(
                self._vocabulary, llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0
            )
            fault = matcher.get_error()
        except (ValueError, RecursionError) as error:
            fault = str(error)
        if fault:
            raise ApiError(
                400, f"{param}: this schema cannot be enforced: {fault[:300]}", "invalid_value", param
            )
        return matcher

    @cached_property
    def _vocabulary(self) -> Any:
        llguidance = import_extra("llguidance", "A grammar")
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(self.tokenizer)))


def _lark(body: ChatBody, tools: list[dict[str, Any]], thinking: bool) -> str:
    functions = [tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools]
    functions = [function for function in functions if body.forced_tool in (None, function.get("name"))]
    rules, choices = [], []
    for number, function in enumerate(functions):
        opening = (
            f'<tool_call>\n{{"name": {json.dumps(function.get("name"), ensure_ascii=False)}, "arguments": '
        )
        rules.append(
            f"call{number}: {json.dumps(opening)} arguments{number} " + json.dumps("}\n</tool_call>")
        )
        rules.append(f"arguments{number}: {_json_rule(_closed(function.get('parameters')))}")
    if functions:
        rules.append("call: " + " | ".join(f"call{number}" for number in range(len(functions))))
        choices.append('call ("\\n" call)*' if body.parallel_tool_calls and not body.forced_tool else "call")
    if not body.must_call:
        rules.append(f"answer: {_json_rule(body.response_schema)}")
        choices.append("answer")
    if thinking:  # the prompt has opened a thought, which may be anything
        rules.append(r"thought[lazy]: /(.|\n)*<\/think>/")
    start = ('thought "\\n\\n" ' if thinking else "") + f"({' | '.join(choices)})"
    return "\n".join([f"start: {start}", *rules])


def _closed(parameters: Any) -> Any:
    """A function takes no arguments but its own, whether or not its schema says so."""
    given = parameters if isinstance(parameters, dict) else {}
    if given.keys() & {
        "$ref",
        "anyOf",
        "oneOf",
        "allOf",
    }:  # they are named elsewhere, so this would forbid all
        return given
    return {"type": "object", "additionalProperties": False, **given}


def _json_rule(schema: Any) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING})
