"""The built-in tool. It walks the expression's syntax tree, so a model's text is never run as code."""

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable

Number = int | float

_MOST_CHARACTERS = 400
_MOST_DIGITS = 1000
_SPELLINGS = {"×": "*", "·": "*", "÷": "/", "−": "-", "^": "**", "π": "pi"}
_RAISED = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")


def _power(base: Number, exponent: Number) -> Number:
    if abs(base) > 1 and exponent * math.log10(abs(base)) > _MOST_DIGITS:  # before the time is spent
        raise OverflowError
    return base**exponent


def _round(value: Number, digits: int = 0) -> Number:
    return round(value, max(digits, -_MOST_DIGITS))  # Python would work out 10 ** -digits


_OPERATORS: dict[type, Callable[..., Number]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Number]] = {
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "log2", "log10", "floor", "ceil")},
    **{name: getattr(math, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "radians")},
    **{"abs": abs, "min": min, "max": max, "round": _round, "pow": _power},
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculate_math(expression: str) -> str:
    """Work out an arithmetic expression."""
    if len(expression) > _MOST_CHARACTERS:
        raise ValueError(f"the expression is longer than {_MOST_CHARACTERS} characters")
    # NFKC makes full-width digits and brackets plain. Exponents come first, or 5² would be 52.
    spelled = _RAISED.sub(lambda raised: "**" + unicodedata.normalize("NFKC", raised[0]), expression)
    spelled = spelled.translate(str.maketrans(_SPELLINGS))
    if any(unicodedata.category(character) == "No" for character in spelled):
        raise ValueError("write powers with ** and fractions with /")
    text = unicodedata.normalize("NFKC", spelled).replace("math.", "").strip().rstrip("=? ")
    if re.search(r"%\s*([-+*/)]|$)", text):  # or 200*15%+3 would be a remainder
        raise ValueError("write 15% as 0.15")
    try:
        value = _evaluate(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise ValueError("this is not an arithmetic expression") from None
    except OverflowError:
        raise ValueError("the result is too large") from None
    return str(value) if isinstance(value, int) else f"{value:.15g}"  # so 0.1 + 0.2 is 0.3


def _evaluate(node: ast.expr) -> Number:
    value: object
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            value = number
        case ast.Name(id=name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.Call(ast.Name(id=name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_evaluate, arguments))
        case _:
            raise ValueError(f"only numbers, + - * / // % ** and {', '.join(_FUNCTIONS)} are known")
    if not isinstance(value, int | float):
        raise ValueError("the result is not a real number")
    if not abs(value) < 10**_MOST_DIGITS:
        raise OverflowError
    return value
