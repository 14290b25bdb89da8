"""The tools that a model may call. Whatever goes wrong in a call goes back to the model as its result."""

import asyncio
import ctypes
import inspect
import json
import re
import sys
import threading
import typing
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pocketmind.errors import InputError
from pocketmind.model.generation.answer import parse_call
from pocketmind.model.generation.calculator import calculate_math
from pocketmind.model.messages import Message, with_tools
from pocketmind.user_code import import_file

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Tool = str | Path | Callable[..., Any]  # "calculator", a file of functions, or one function

TIMEOUT_S = 10.0
MOST_RESULT_CHARACTERS = 2000
_TAG = re.compile(r"<(?=/?(?:think|tool_call|tool_response)>)")
_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Raises|参数|返回)[:：]?$|:param )", re.M)


@dataclass(frozen=True)
class ToolUse:
    call: str  # as the model wrote it
    result: str  # JSON
    well_formed: bool  # it named a tool and gave the right arguments, whatever the tool then did
    tool: str = ""
    fault: str | None = None  # what the tool raised, or that it hung

    def __str__(self) -> str:
        """For a terminal, which would obey an escape sequence in it."""
        return "".join(c if c.isprintable() else " " for c in f"[{self.call} -> {self.result}]")


class Toolbox:
    def __init__(self, tools: Iterable[Tool], timeout_s: float = TIMEOUT_S) -> None:
        self.timeout_s = timeout_s
        self._functions: dict[str, Callable[..., Any]] = {}
        for function in (function for tool in tools for function in _functions_of(tool)):
            if self._functions.setdefault(function.__name__, function) is not function:
                raise InputError(f"Two tools are named {function.__name__}. Rename one, or leave it out.")
        self._parameters = {name: _parameters_of(function) for name, function in self._functions.items()}
        self.schemas = tuple(json.dumps(schema_of(f), ensure_ascii=False) for f in self._functions.values())

    def offered_in(self, messages: Sequence[Message]) -> list[Message]:
        return with_tools(messages, self.schemas)

    def use(self, call: str, offered: Iterable[str] | None = None) -> ToolUse:
        """Run the text of one call. `offered` narrows the tools to those that the prompt names."""
        names = [name for name in self._functions if offered is None or name in offered]
        try:
            name, arguments = self._check(call, names)
        except ValueError as error:
            return ToolUse(call, _as_result({"error": str(error)}), well_formed=False)
        result, fault = self._run(self._functions[name], arguments)
        return ToolUse(call, result or _as_result({"error": fault}), True, name, fault)

    def _check(self, text: str, names: list[str]) -> tuple[str, dict[str, Any]]:
        if (call := parse_call(text)) is None:
            raise ValueError('a call is JSON, like {"name": ..., "arguments": {...}}')
        if call.name not in names:
            raise ValueError(f"there is no tool {call.name[:60]}; the tools are {', '.join(names)}")
        try:
            arguments = json.loads(call.arguments)
            inspect.signature(self._functions[call.name]).bind(**arguments)
        except (ValueError, TypeError, RecursionError) as error:
            reason = error if "keyword" in str(error) or "missing" in str(error) else "not a JSON object"
            raise ValueError(f"wrong arguments: {reason}") from None
        for key, kind in self._parameters[call.name].items():
            try:
                if key in arguments:  # strictly, since "3" * 2 would raise nothing
                    kind.validate_json(json.dumps(arguments[key]), strict=True)
            except ValueError:
                schema = _as_in_transformers(kind.json_schema())
                wanted = schema.get("enum") or schema.get("type")
                raise ValueError(f"wrong arguments: {key} must be {wanted}") from None
        return call.name, arguments

    def _run(self, function: Callable[..., Any], arguments: dict[str, Any]) -> tuple[str | None, str | None]:
        """Its result, or else its fault."""
        results: list[tuple[str | None, str | None]] = []

        def call() -> None:
            try:
                value = function(**arguments)
                value = asyncio.run(value) if inspect.iscoroutine(value) else value
                results.append((_as_result(value if isinstance(value, dict) else {"result": value}), None))
            except BaseException as error:  # sys.exit() too
                results.append((None, f"{type(error).__name__}: {error}"))

        thread = threading.Thread(target=call, daemon=True)
        with redirect_stdout(sys.stderr):  # stdout is for the answer alone
            thread.start()
            thread.join(self.timeout_s)
        if results:
            return results[0]
        # A thread cannot be killed, but it can be made to raise, so that an endless loop frees its core.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
        return None, f"the tool gave no result within {self.timeout_s:g} seconds"


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    """In OpenAI's layout. A parameter is described by `name: text` under `Args:`, or by `:param name:`."""
    docstring, signature = inspect.getdoc(function) or "", inspect.signature(function).parameters
    description, properties = _SECTION.split(docstring)[0], {}
    for key, kind in _parameters_of(function).items():
        line = rf"^\s*(?::param )?{re.escape(key)}\s*(?:\(.*?\))?[:：]\s*(.+)"
        about = re.search(line, docstring[len(description) :], re.MULTILINE)
        properties[key] = _as_in_transformers(kind.json_schema())
        properties[key] |= {"description": about[1].strip()} if about else {}
    required = [key for key in properties if signature[key].default is inspect.Parameter.empty]
    parameters = {"type": "object", "properties": properties, "required": required}
    called = {"name": function.__name__, "description": description.strip(), "parameters": parameters}
    return {"type": "function", "function": called}


def _parameters_of(function: Callable[..., Any]) -> "dict[str, TypeAdapter[Any]]":
    from pydantic import PydanticUserError, TypeAdapter

    try:
        hints, kinds = typing.get_type_hints(function), {}
    except NameError as error:
        raise InputError(f"The tool {function.__name__} has a hint that cannot be read: {error}.") from None
    for key, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        hint = hints.get(key, Any)
        try:
            kinds[key] = TypeAdapter(list if typing.get_origin(hint) is tuple else hint)  # what JSON gives
            is_json = not kinds[key].json_schema().keys() & {"$defs", "title", "format", "uniqueItems"}
        except PydanticUserError:
            is_json = False
        if not is_json or parameter.kind == parameter.POSITIONAL_ONLY:
            raise InputError(
                f"A model cannot give the tool {function.__name__} its parameter {key}. It passes JSON, by "
                "name: use str, int, float, bool, list, dict or Literal. To hide a helper, start its name "
                "with _."
            )
    return kinds


def _as_in_transformers(schema: dict[str, Any]) -> dict[str, Any]:
    """Models have learned from its spelling of a schema, which is plainer than pydantic's."""
    if "anyOf" in schema:
        choices = [_as_in_transformers(choice) for choice in schema["anyOf"] if choice != {"type": "null"}]
        either = choices[0] if len(choices) == 1 else {"anyOf": choices}
        return either | ({"nullable": True} if len(choices) < len(schema["anyOf"]) else {})
    plain = {
        "type": schema.get("type"),
        "enum": [schema["const"]] if "const" in schema else schema.get("enum"),
    }
    plain["items"] = schema.get("items") and _as_in_transformers(schema["items"])
    return {key: value for key, value in plain.items() if value}


def _as_result(value: dict[Any, Any]) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > MOST_RESULT_CHARACTERS:
        text = f"{text[:MOST_RESULT_CHARACTERS]}... (cut: {len(text):,} characters in all)"
    return _TAG.sub(r"\\u003c", text)  # the same JSON, but it cannot pass for the end of the result


def _functions_of(tool: Tool) -> list[Callable[..., Any]]:
    if callable(tool):
        return [tool]
    if tool in ("calculator", "calculate_math"):
        return [calculate_math]
    if Path(tool).suffix != ".py":
        raise InputError(f"--tools takes calculator, or a .py file of functions; not {str(tool)!r}.")
    module = import_file(tool)
    functions = [  # not what it imports: `from os import system` must not hand the model a shell
        value
        for name, value in vars(module).items()
        if inspect.isfunction(inspect.unwrap(value) if callable(value) else value)
        and value.__module__ == module.__name__
        and value.__name__ == name
        and not name.startswith("_")
    ]
    if not functions:
        raise InputError(f"{tool} defines no tools. Each `def` whose name does not start with _ is one.")
    return functions
