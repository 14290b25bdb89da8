"""A plain function's hints and docstring -> the JSON schema that tells a model how to call it."""

import inspect
import re
import typing
from collections import abc
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Literal

from pocketmind.errors import InputError

_JSON_TYPES: dict[Any, str] = {bool: "boolean", int: "integer", float: "number", str: "string"}
_JSON_TYPES |= {list: "array", tuple: "array", abc.Sequence: "array", dict: "object", abc.Mapping: "object"}
_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Returns|Raises|参数|返回)[:：]?$|:param )", re.MULTILINE
)


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    """In OpenAI's layout. A parameter is described by `name: text` under `Args:`, or by `:param name:`."""
    name, docstring = function.__name__, inspect.getdoc(function) or ""
    description = _SECTION.split(docstring)[0]
    try:
        hints = typing.get_type_hints(function)
    except NameError as error:
        raise InputError(f"The tool {name} has a hint that cannot be read: {error}.") from None
    properties, required = {}, []
    for key, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        schema = _schema_of_hint(hints.get(key, Any))
        if schema is None or parameter.kind == parameter.POSITIONAL_ONLY:
            raise InputError(
                f"A model cannot give the tool {name} its parameter {key}. It passes JSON, by name: use str, "
                "int, float, bool, list, dict or Literal. To hide a helper, start its name with _."
            )
        line = rf"^\s*(?::param )?{re.escape(key)}\s*(?:\(.*?\))?[:：]\s*(.+)"
        about = re.search(line, docstring[len(description) :], re.MULTILINE)
        properties[key] = schema | ({"description": about[1].strip()} if about else {})
        required += [key] if parameter.default is parameter.empty else []
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": description.strip(), "parameters": parameters},
    }


def _schema_of_hint(hint: Any) -> dict[str, Any] | None:
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if kind is Literal:
        return {**(_schema_of_hint(type(arguments[0])) or {}), "enum": list(arguments)}
    if kind in (typing.Union, UnionType):
        choices = [_schema_of_hint(argument) for argument in arguments if argument is not NoneType]
        if None in choices:
            return None
        either = choices[0] or {} if len(choices) == 1 else {"anyOf": choices}
        return either | ({"nullable": True} if NoneType in arguments else {})
    if kind not in _JSON_TYPES:
        return None
    items = _schema_of_hint(arguments[0]) if arguments and kind in (list, abc.Sequence) else None
    return {"type": _JSON_TYPES[kind], **({"items": items} if items else {})}


def fits(value: Any, schema: dict[str, Any]) -> bool:
    """Whether a model's argument is what the hint promised the function: "3" * 2 would raise nothing."""
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(fits(value, choice) for choice in schema["anyOf"])
    if "enum" in schema:
        return value in schema["enum"]
    found = _JSON_TYPES.get(type(value))
    if schema.get("type", found) not in (found, "number" if found == "integer" else found):
        return False
    return "items" not in schema or all(fits(item, schema["items"]) for item in value)
