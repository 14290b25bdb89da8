"""Whether an answer holds an expected value. Numbers count as numbers, so that 12 is not found in 3120."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

# A dash after a digit or a bracket is a subtraction, and a comma joins only groups of three digits.
_NUMBER = re.compile(
    r"(?:(?<![0-9a-z)])-)?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+|(?=\.[0-9])(?<![\w.]))(?:\.[0-9]+)?"
    r"(?:e[-+]?[0-9]{1,3}(?![0-9]))?"
)

_COMPOUND = re.compile(r"[0-9.]+[/^][0-9]+|\^[0-9]+")  # 1/2 holds neither 1 nor 2, and m² no 2
# A choice's letter, and not the first word of "A good guess" or "I think".
_LETTER = re.compile(r"(?<![A-Za-z])(?![AI](?:'| (?!is\b|or\b|and\b)[a-z]))[A-J](?![A-Za-z])")
_YES_OR_NO = set("是否对错能会有")  # each is also a part of countless words, such as 答案是 and 可能


def fraction_found(expected: Sequence[str], answer: str) -> float:
    letters = set(_LETTER.findall(unicodedata.normalize("NFKC", answer)))
    chosen = letters if letters <= set(expected) else set()  # to name every choice is to choose none
    found = [value in chosen if _LETTER.fullmatch(value) else _holds(answer, value) for value in expected]
    return sum(found) / len(found) if found else 0.0


def _plain(text: str) -> str:
    text = re.sub("[²³]", r"^\g<0>", text).replace("，", ", ")  # that comma never groups digits
    return " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").casefold().split())


def _holds(answer: str, value: str) -> bool:
    answer, value = _plain(answer), _plain(value)
    value = value.rstrip(".。!") or value
    if value in _YES_OR_NO:
        return re.search(rf"(^|\W|(?<!不)[是为]){value}的?($|\W)", answer) is not None
    if _NUMBER.fullmatch(value):
        wanted = Decimal(value.replace(",", ""))
        # 3.14159 is right for 3.14, which was rounded. 12.4 is wrong for 12 or 12.0, and 0.54 for 0.5.
        places = len(value.partition(".")[2].rstrip("0")) if "e" not in value else 0
        slack = Decimal(5).scaleb(-places - 1) if places >= 2 else 0
        return any(
            abs(Decimal(found.replace(",", "")) - wanted) <= slack
            for found in _NUMBER.findall(_COMPOUND.sub(" ", answer))
        )
    # Whole words and whole numbers. Chinese puts no space between words, so there any occurrence counts.
    not_in_a_number = r"(?<![0-9])(?<![0-9][.,])(?<!(?<![0-9a-z)])-)"
    before = not_in_a_number if value[0].isdigit() else r"(?<![a-z])" * value[0].isalpha()
    after = r"(?![0-9]|[.,][0-9])" if value[-1].isdigit() else r"(?![a-z])" * value[-1].isalpha()
    before, after = before if value[0].isascii() else "(?<![不没])", after * value[-1].isascii()
    return re.search(before + re.escape(value) + after, answer) is not None
