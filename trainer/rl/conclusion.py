"""The value that a reply in plain sentences ends on. A reply states one answer, however much it mentions."""

import re
from contextlib import suppress
from importlib import import_module
from itertools import pairwise

NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d)(?<![\w.]))(?:\.\d+)?(?:[eE][-+]?\d{1,3}(?!\d))?"
_FORMULA = r"\$\$[^$]{1,300}\$\$|\$(?! )[^$\n]{1,300}(?<! )\$(?!\d)|\\\(.{1,300}?\\\)|\\\[.{1,300}?\\\]"
# An unfinished sum is one value, so that 1/2 holds neither 1 nor 2. The 2 in m^2 or in x2 is none.
_SUM = rf"(?<![A-Za-z\d^_.])(?:(?<!\))-\$?)?{NUMBER}(?: \d+/\d+|(?: ?[-+*/^×÷] ?-?{NUMBER})*)%?"
_BARE_LATEX = r"-?\d{0,9}(?:\\(?:[dt]?frac|sqrt|pi)(?:\{(?:[^{}]|\{[^{}]*\})*\}|\d)*)+(?:/\d+)?"
_VALUE = re.compile(f"{_FORMULA}|{_BARE_LATEX}|{_SUM}", re.DOTALL | re.ASCII)
_DENIED = re.compile(r"(?:\bnot|n't|不是|不等于|≠)[ $*]*$")
_LISTING = re.compile(
    r"(?:[\s,;、/|$*~到至]|\. |-\s|or\b|and\b|maybe\b|perhaps\b|或者?|和|还是)*", re.IGNORECASE
)
_OR = re.compile(r"\W*(\w+\W+)?(or|或者?|还是)\W*(maybe\W*|\w ?= ?)?|\w{1,2}(或者?|还是)")  # 5 cats or 6
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|[。\n]")
_ANNOUNCED = re.compile(
    r"\b(?:answer|(?:correct|right|best) (?:option|choice))[*\"]*\s*(?:(?:is|would be|should be)\b\s*:?|[:=])"
    r"|(?:答案|正确的?选项)[*\"]*\s*(?:应?该?[是为选]:?|[:】])|答:|[故应]选",
    re.IGNORECASE,
)
# What may follow an answer in its sentence: a reason, or a remark in brackets. And the day beside a year.
_ASIDE = re.compile(
    r"\b(?:because|since)\b.*|因为.*|(?<=[a-z\d] )\([^()]*\)\W*$"
    r"|(?<=[a-z] )\d\d?,(?= [12]\d{3}\b(?!,))|(?<=\d{4}年)\d\d?月(?:\d\d?日)?"
)
_EQUALS = r"(?<!or \w )(?<!or \w)(?<!或\w)="  # not the second in "x = 1 or x = 3"
_IS = re.compile(rf"{_EQUALS}|≈|\b(?:is|are|was|were|be|equals?)\b|等于|(?<!因)为|是|:")
_WORD = re.compile(r"[A-Za-z-]+(?: hundred.*| thousand.*| million.*)?")
_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"  # larger ones come as digits
_IN_ENGLISH = {word: str(number) for number, word in enumerate(_WORDS.split())}
_DIGITS = "零〇一二两三四五六七八九十百千万亿"
_ONE_AS_A_WORD = re.compile(rf"(?<![{_DIGITS}之])一(?=\w)(?![{_DIGITS}])")  # 这是一个好问题
# Not the 千 of kilometres, nor the 一 and 十 of common words such as 一共.
_CHINESE = rf"(?:(?!一[共起些样定般直下切致]|十分(?![钟之])|千[克米瓦卡焦])[{_DIGITS}])"
_CHINESE_NUMBER = rf"(?:\d[\d.]* ?(?=[百千万亿]){_CHINESE}+)+\d*|{_CHINESE}+(?:点{_CHINESE}+)?"
_CHINESE_VALUE = re.compile(rf"(负?)(?:({_CHINESE_NUMBER})分之)?({_CHINESE_NUMBER})")


def with_digits(text: str) -> str:
    """二十三 -> 23, 4万 -> 40000, 三分之二 -> 2/3."""

    def value(numeral: str) -> str:
        numeral = "一百" if numeral == "百" else numeral.replace(" ", "")
        return f"{import_module('cn2an').cn2an(numeral, 'smart'):.15g}"

    def replaced(match: re.Match[str]) -> str:
        sign, below, above = match.groups()
        with suppress(ValueError, KeyError, IndexError, OverflowError):
            divided = "" if not below else "%" if below == "百" else f"/{value(below)}"
            return f"{'-' * bool(sign)}{value(above)}{divided}"
        return match[0]

    return _CHINESE_VALUE.sub(replaced, text)


def announced(text: str) -> str | None:
    """The sentence after the last "The answer is"."""
    *before, rest = _ANNOUNCED.split(text)
    return next(filter(lambda s: re.search(r"\w", s), sentences(rest)), None) if before else None


def sentences(text: str) -> list[str]:
    one_line_each = re.sub(_FORMULA, lambda formula: " ".join(formula[0].split()), text, flags=re.DOTALL)
    return [sentence.strip() for sentence in _SENTENCE_END.split(one_line_each) if sentence.strip()]


def values_in(text: str) -> list[str]:
    return [_bare(match[0]) for match in _VALUE.finditer(with_digits(text))]


def concluding_value(text: str, question: str) -> str | None:
    """As LaTeX. Several that are listed together stay together, and so equal no single value."""
    said, text = announced(text), text[-2000:]
    last = list(_VALUE.finditer(text))[-3:]
    between = {text[one.end() : other.start()] for one, other in pairwise(last)}
    is_series = len({match[0] for match in last}) == 3 and len(between) == 1  # It is 4. It is 5. It is 6.
    if is_series and "=" not in min(between) and (not said or _ANNOUNCED.search(min(between))):
        return ", ".join(_bare(match[0]) for match in last)
    given, said = set(values_in(question)), _without_asides(said or "")
    if lists := _lists(re.split(_EQUALS, said)[-1]) or _lists(said):
        is_sentence = "答:" in text or not _VALUE.match(said.lstrip('*" '))  # which may repeat the question
        return next((value for value in lists if is_sentence and value not in given), lists[0])
    if re.search(r"\d", text):
        text = _ONE_AS_A_WORD.sub("", text)
    else:
        text = _WORD.sub(lambda word: _IN_ENGLISH.get(word[0].lower(), word[0]), text)
    parts = [part for part in sentences(text) if _lists(part)]
    if not parts:
        return None
    if len(parts) > 2 and not re.search(r"[^\W\d]|=", "".join(parts[-3:])):  # a list, one to a line
        return ", ".join(values_in("\n".join(parts[-3:])))
    sentence = _without_asides(parts[-1])
    if len(bold := _lists(" ... ".join(re.findall(r"\*\*(.+?)\*\*", sentence)))) == 1:
        return bold[0]
    # What follows the last "is" or "=" comes first. A number from the question is seldom the answer.
    tails = (_lists(sentence[sign.end() :]) for sign in reversed(list(_IS.finditer(_masked(sentence)))))
    candidates = next(filter(None, tails), _lists(sentence)[::-1])
    return next((value for value in candidates if value not in given), candidates[0])


def last_words(text: str) -> str:
    """What it says that something is, for an answer such as 5 - 3k that is written with no $ around it."""
    return _bare(_IS.split(announced(text) or "".join(sentences(text)[-1:]))[-1].strip(" .*"))


def _without_asides(sentence: str) -> str:
    """A sentence that opens with its reason goes on to its answer."""
    rest = _ASIDE.sub("", sentence)
    return rest if _lists(rest) and not re.search(r"\bso\b|所以", sentence) else sentence


def _masked(sentence: str) -> str:
    return re.sub(_FORMULA, lambda formula: "#" * len(formula[0]), sentence)


def _lists(sentence: str) -> list[str]:
    """Beside digits, a Chinese numeral such as the 两 in 这两个数 is only a word."""
    has_digits = re.search(r"\d", sentence) and not re.search(rf"[是为于]{_CHINESE}+\W*$", sentence)
    text = _CHINESE_VALUE.sub(
        lambda m: with_digits(m[0]) if not has_digits or m[0][:1].isdigit() else m[0], sentence
    )
    lists, end = list[list[str]](), 0
    for match in _VALUE.finditer(text):
        if _DENIED.search(text[max(0, match.start() - 9) : match.start()]):
            continue
        if not lists or not any(between.fullmatch(text, end, match.start()) for between in (_LISTING, _OR)):
            lists.append([])
        lists[-1].append(_bare(match[0]))
        end = match.end()
    return [", ".join(dict.fromkeys(values)) for values in lists]


def _bare(value: str) -> str:
    return re.sub(r"\\?\$|\\[()\[\]]", "", value).strip()
