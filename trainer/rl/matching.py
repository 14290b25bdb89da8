"""Whether the answer that a reply states is the expected one: a value, a choice, yes or no, or some words."""

import re
import unicodedata
from decimal import Decimal
from importlib.util import find_spec

from pocketmind.dataset.prompts import Expected, marked_results
from pocketmind.errors import InputError
from pocketmind.trainer.rl.conclusion import (
    NUMBER,
    announced,
    concluding_value,
    last_words,
    sentences,
    values_in,
    with_digits,
)
from pocketmind.trainer.rl.math_worker import same_value

_DECIMAL = re.compile(rf"[-+]?{NUMBER}", re.ASCII)
_UNFINISHED = re.compile(rf"[-( ]*{NUMBER}(?:[ )]*(?:[-+*×÷]|\\times|\\cdot|\\div)[-( ]*{NUMBER})+[ )]*")
_MIXED = re.compile(r"^(\d+) (\d+)/(\d+)$")  # 2 1/2
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_WORD = re.compile(r"(?<![\\A-Za-z{])(?!sqrt|sin|cos|tan|log|exp)[A-Za-z]{3,}|[\u4e00-\u9fff]")
# With no space before them, other letters are a product, as in 2ab.
_UNIT = r"(?: (?!pi\b|sin|cos|tan|log|ln\b)[a-z]{2,}(?: [a-z]+)?|[kcdm][mgl]|ft|st|nd|rd|th| ?m(?=[/^]))"
_UNIT += r"(?:/[a-z]+)?(?:\^[23])?| ?(?:°[CF]?|[\u4e00-\u9fff]{1,4}|\([A-Za-z ]{2,}\))"
_WITH_UNIT = re.compile(rf"\$?(-?{NUMBER}(?:/\d+)?%?)(?:{_UNIT})")
_SCALES = {"thousand": 3, "million": 6, "billion": 9}
_SCALED = re.compile(rf"({NUMBER})\s*(\\text\{{ *)?({'|'.join(_SCALES)}|万|亿)(?![a-z\d])")
_NO_VALUE = re.compile(r"\d:\d|\d([-/.])\d+\1\d|\d ?[ap]m\b|^[A-Z]+\d\w*$")  # a time, a date, or H2O
# A choice's letter, and not the first word of "A good guess" or "I think".
_LETTER = re.compile(r"(?<![A-Za-z])(?![AI](?:'| (?!is\b|or\b|and\b)[a-z]))[A-J](?![A-Za-z])")
_OPENING_LETTER = re.compile(
    r"\W*(?:[Oo]ption|选项?)?\W*([A-J])(?=[).:,*\n。]| \()(?!\W*(?:or|and|或者?|和)?\W*[A-J](?![A-Za-z]))"
)
_THEREFORE = re.compile(r"(?:so|thus|therefore|hence)\b|所以|因此|综上", re.IGNORECASE)
_SIGNS = str.maketrans({"−": "-", "⁄": "/", "’": "'", "∞": r"\infty ", "£": "", "€": "", "¥": ""})
_MOST_RESULTS = 4  # a reply may mark a step, or correct itself. More than this are guesses
_VERDICTS = {"yes": True, "true": True, "no": False, "false": False}
_YES_OR_NO = set("是否对错能会有")  # each is also a part of countless words, such as 答案是 and 可能


def check_libraries() -> None:
    """Without them some right answers would earn nothing, and no one would know."""
    if not (find_spec("math_verify") and find_spec("cn2an")):
        raise InputError(
            "The answer reward needs two libraries. Install them with: pip install math-verify cn2an"
        )


def fraction_right(expected: Expected, reply: str, question: str = "") -> float:
    """The fraction of the required values that the reply gives as its answer."""
    expected = tuple(tuple(map(_as_form, forms)) for forms in expected)
    reply = re.sub(r"<<[^<>]*>>", "", reply)  # GSM8K's calculator
    # To "How many million?", 4 million is 4.
    as_asked = _SCALED.sub(lambda match: match.expand(r"\1\2") if match[3] in question else match[0], reply)
    return max(_fraction_right(expected, _plain(text), _plain(question)) for text in {reply, as_asked})


def _fraction_right(expected: Expected, reply: str, question: str) -> float:
    marked = marked_results(reply)
    if len(expected) == 1 and len(set(marked)) > _MOST_RESULTS:
        return 0.0
    if len(expected) == 1:
        return float(_is_right(expected[0], marked[-1] if marked else reply, bool(marked), question))
    return _fraction_of_several(expected, "; ".join(marked) or reply, question) if expected else 0.0


def is_value(expected: str) -> bool:
    """A number, a formula or a choice's letter, as against words."""
    return bool(_LETTER.fullmatch(form := _as_form(expected)) or _value_of(form))


def _is_right(forms: tuple[str, ...], text: str, is_marked: bool, question: str) -> bool:
    if text.strip().rstrip(".。") in forms:
        return True
    words = _TEXT.sub(r"\1", text)
    if any(map(_LETTER.fullmatch, forms)) and (letters := _choices(words)):
        return len(letters) == 1 and letters <= set(forms)  # to name every choice is to choose none
    for form in filter(lambda form: not _LETTER.fullmatch(form), forms):
        if re.fullmatch("A?B?C?D?E?F?G?", form):  # several choices, all of them right
            named = re.findall("(?<![A-Za-z])[A-G]+(?![A-Za-z])", announced(words) or words)
            is_right = set("".join(named)) == set(form) and bool(form)
        elif (value := _value_of(form)) is None:
            is_formula = is_marked and form.isascii() and _value_of(words)  # n + 1 holds n, and is not n
            is_right = _equal(form, text) if is_formula else _says(announced(words) or words, form)
        elif is_marked and not _WORD.search(_TEXT.sub("", text)) and not _WORD.match(words.strip()):
            with_unit = _WITH_UNIT.fullmatch(" ".join(words.split()))
            is_right = _equal(value, with_unit[1] if with_unit else text)
        else:
            stated = [concluding_value(words, question)] + [last_words(words)] * (
                not _DECIMAL.fullmatch(value)
            )
            is_right = any(_equal(value, each) for each in stated if each)
        if is_right:
            return True
    return False


def _choices(text: str) -> set[str]:
    """One that opens the answer is chosen, whatever is then said of others, unless it opens their list."""
    last = "".join(sentences(text)[-1:])
    said = announced(text) or (last if _THEREFORE.match(last) else text)
    said = said.upper() if len(said.strip("() .")) == 1 else said
    listed = set(re.findall(r"(?<![A-Za-z])([A-J])[.):] ?\w", said))
    if (opening := _OPENING_LETTER.match(said)) and not {opening[1]} < listed:
        return {opening[1]}
    return set(_LETTER.findall(re.sub(r"(\b[Nn]ot|不是|不选) ?\(?[A-J](?![A-Za-z])", "", said)))


def _fraction_of_several(expected: Expected, text: str, question: str) -> float:
    """They may stand anywhere in the answer, among a few other numbers but not among many."""
    stated, wanted = set(values_in(text)), {form for forms in expected for form in forms}
    others = {value for value in stated - wanted - set(values_in(question)) if _DECIMAL.fullmatch(value)}
    if len(others) > len(expected) + 2:
        return 0.0
    letters = set(_LETTER.findall(text))

    def is_given(form: str) -> bool:
        if _LETTER.fullmatch(form):
            return form in letters and letters <= wanted
        value = _value_of(form)
        return any(_equal(value, each) for each in stated) if value else _holds(text, form) is not None

    return sum(any(map(is_given, forms)) for forms in expected) / len(expected)


def _plain(text: str) -> str:
    text = re.sub("[²³]", r"^\g<0>", text).replace("，", ", ")  # that comma never groups digits
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", "", text)  # and these always do
    text = re.sub(r"√(\d+)", r"\\sqrt{\1}", text).replace("π", r"\pi ")
    text = re.sub(r"(?<=\d)(?:(?=[¼-¾⅐-⅞])|又(?=\d+/\d))", " ", text)  # 2½ is 2 1/2
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    return _SCALED.sub(_multiplied, text)


def _multiplied(match: re.Match[str]) -> str:
    """Chinese numerals are read later, where they are not parts of words."""
    if match[3] not in _SCALES:
        return match[0]
    return f"{Decimal(match[1].replace(',', '')).scaleb(_SCALES[match[3]]):f}{match[2] or ''}"


def _as_form(text: str) -> str:
    text = re.sub(r"\\?\$|\\[()]", "", _plain(text)).strip()
    text = match[1].strip() if (match := _TEXT.fullmatch(text)) else text
    text = re.sub("[,、 ]", "", text) if re.fullmatch("[A-G]([,、 ]+[A-G])+", text) else text
    # "(C)" and "C: 12" are the choice C. "C. Darwin" is a name.
    return re.sub(
        r"^\(([A-J])\)(?: [^(]*)?$|^([A-J])[.:] (?![A-Z][a-z]).*", r"\1\2", text.rstrip(".。") or text
    )


def _value_of(form: str) -> str | None:
    """As LaTeX. None if it is words."""
    if _NO_VALUE.search(form) and "\\" not in form:
        return None
    if _DECIMAL.fullmatch(digits := with_digits(form).removesuffix("%").replace("/", "", 1)) and digits:
        return with_digits(form)
    if match := _WITH_UNIT.fullmatch(with_digits(form) if form[:1].isdigit() else form):
        return match[1]
    is_formula = re.search(r"[\d\\^+=<>]|\b[a-z] ?[-/] ?[a-z]\b", form) and (
        "\\" in form or not _WORD.search(form)
    )
    return form if is_formula else None


def _equal(expected: str, stated: str) -> bool:
    stated = re.sub(r"\\?\$|\\[()]", "", stated).strip().rstrip(".")
    expected, stated = (_MIXED.sub(r"\1\\frac{\2}{\3}", formula) for formula in (expected, stated))
    if expected.replace(" ", "") == stated.replace(" ", ""):
        return True
    bare = [re.sub(r" ?\\?%$", "", formula) for formula in (expected, stated)]
    if bare != [expected, stated] and all(map(_DECIMAL.fullmatch, bare)) and _equal(*bare):
        return True  # "How many percent?" is answered with the sign and without it
    if _DECIMAL.fullmatch(expected) and _DECIMAL.fullmatch(stated):  # most are, and need no parser
        # 3.14159 is right for 3.14, which was rounded. 12.4 is wrong for 12.0, and 0.054 for 0.05.
        places = len(expected.partition(".")[2].rstrip("0")) if "e" not in expected.lower() else 0
        slack = Decimal(5).scaleb(-places - 1) if places >= 2 and len(expected.strip("-+0.")) > 1 else 0
        return abs(Decimal(stated.replace(",", "")) - Decimal(expected.replace(",", ""))) <= slack
    if _DECIMAL.fullmatch(expected) and _UNFINISHED.fullmatch(stated):  # to copy the sum is not to do it
        return False
    return same_value(*(re.sub(r"(?<!\\)%", r"\\%", formula) for formula in (expected, stated)))


def _says(text: str, form: str) -> bool:
    """Words count anywhere, unless they are denied, or are one guess among several."""
    if form.casefold() in _VERDICTS:
        text = re.sub(r"(\bnot|n't) true\b", " false", text.casefold())
        said = re.findall(r"\A\W*(yes|no|true|false)\b|\b(yes|true|false|no(?! (?!or\b|and\b)\w))\b", text)
        return {_VERDICTS["".join(word)] for word in said} == {_VERDICTS[form.casefold()]}
    as_one_line = text if "\n" in form else re.sub(r"\n\s*(?:[-*]|\d+\.)? *", "; ", text.strip())
    if not (match := _holds(as_one_line, form)):
        return False
    before, after = match.string[: match.start()], match.string[match.end() :]
    item = r"\w+(?: \w+)?"
    is_listed = any(
        re.search(rf"(?:{item}[,、;] ?){{{count}}}$", before[-200:])
        and re.match(rf"(?:[,、;] ?{item}(?=$|[^\w ])){{{3 - count}}}", after)
        for count in range(4)
    )
    is_guess = re.search(r"(\bor|\bnot|n't|或者?|还是|不是|不太|\w/) ?$", before[-9:]) or re.match(
        rf"/\w|(?:[,、] ?{item})?,? ?(or\b|或|还是)", after[:200]
    )
    return not is_listed and not is_guess


def _holds(text: str, form: str) -> re.Match[str] | None:
    """As whole words. Chinese puts no space between words, so there any occurrence counts."""
    text, form = " ".join(text.casefold().split()), " ".join(form.casefold().split())
    form = (form.rstrip("!") or form).removeprefix("the ")
    if form in _YES_OR_NO:
        return re.search(rf"(^|\W|(?<!不)[是为]){form}的?($|\W)", text)
    before = r"(?<![a-z0-9])" if form[:1].isascii() else "(?<![不没])"
    return re.search(before + re.escape(form) + r"(?![a-z0-9])" * form[-1:].isascii(), text) if form else None
