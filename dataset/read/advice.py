"""A record is not what the command needs. What to do about it depends on what it is instead."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from pocketmind.dataset.read.fields import Fields, has_text, is_text
from pocketmind.dataset.read.layouts import ASKING, BEFORE_QUESTION, OPTIONS, PROMPT_ONLY, SIDES
from pocketmind.dataset.read.problems import BadRecord

_CHAT = '{"conversations": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}'
_ABOUT_A_RECORD = re.compile(
    r"(^|[._])(u?u?id|url|date|time|lang|language|category|type|tools|functions|name|tags|tokens|score|count)$"
)
# What the name of a role's key often holds. These only choose what a refusal suggests.
_HINTS = {
    "system": "system|meta_instruction",
    "reasoning": "reason|think|thought|cot|思考",
    "rejected": "reject|worse|bad|los[ei]|negative",
    "chosen": "cho(se|ice$)|better|good|win|prefer|positive|accept",
    "answer": "answer|^ans$|output|respon|reply|completion|target|tgt|solution|assistant|bot$"
    "|summary|答|输出",
    "question": "question|query|prompt|instruct|input|problem|(?<!t)ask|request|src|user|human"
    "|context|问|题|输入",
}


def no_text(fields: Fields, text_key: str) -> BadRecord:
    remedy = "Prompts alone suit trainer/train_grpo.py, or --stage grpo. " * PROMPT_ONLY.matches(fields)
    return refusal(fields, f'a record has no "{text_key}"', remedy + likely_fields(fields, text_key))


def likely_fields(fields: Fields, text_key: str) -> str:
    """For a command that can read any layout."""
    texts, roles = _texts(fields), _guess(fields)
    if "turns" in roles and is_text(dict(_leaves(fields.original))[key := roles["turns"][0]]):
        roles = roles if re.search("data|dialog|chat|conv|turn|utter|对话", key.lower()) else {}  # or lines
    if not (
        "turns" in roles or {"question", "answer"} <= roles.keys() or {"chosen", "rejected"} < roles.keys()
    ):
        roles = {"text": texts[:1]}
    return _suggest(roles) if texts else f'Write it like {{"{text_key}": ...}}.'


def no_conversation(fields: Fields, text_key: str) -> BadRecord:
    texts, cause = _texts(fields), "a record has no conversation"
    roles = _guess(fields, needed=("question", "answer"))
    is_whole = "turns" in roles or {"question", "answer"} <= roles.keys()
    if text_key.lower() in fields:
        cause = "this is plain text, and fine-tuning learns from the answers in conversations"
        remedy = f"Give plain text to trainer/train_pretrain.py, or write each record like {_CHAT}."
        remedy += f" {_suggest(roles)}" * is_whole
    elif fields.keys() & {"segments", "labels"}:
        remedy = f"Here a whole turn is learned or not, and no part of one. Write it like {_CHAT}."
    elif is_whole:
        remedy = _suggest(roles)
    elif texts and texts[0].lower() in ASKING:
        remedy = 'Add the answer as "output". Prompts alone suit trainer/train_grpo.py.'
    elif texts:
        remedy = f"If it is plain text, give it to trainer/train_pretrain.py. {_suggest({'text': texts[:1]})}"
    else:
        remedy = f"Write it like {_CHAT}."
    return refusal(fields, cause, remedy)


def no_prompt(fields: Fields) -> BadRecord:
    roles = _guess(fields, needed=("question", "answer"))
    remedy = _suggest(roles) if roles else 'Write it like {"prompt": ..., "gt": ...}.'
    return refusal(fields, "a record has no prompt", remedy)


def no_pair(fields: Fields, cause: str = 'a preference pair needs both "chosen" and "rejected"') -> BadRecord:
    remedy = 'Write it like {"prompt": ..., "chosen": ..., "rejected": ...}.'
    roles = _guess(fields, needed=("question", "chosen", "rejected"))
    if fields.keys() & {"label", "kto_tag"}:
        remedy = "These answers are marked good or bad one by one, as for KTO, and are no pairs. "
        remedy += "trainer/train_full_sft.py learns the good ones."
    elif {"chosen", "rejected"} < roles.keys():
        remedy = _suggest(roles)
    elif fields.layout() and not fields.keys() & SIDES:
        remedy = "It has only one answer, which suits trainer/train_full_sft.py. For DPO, add a worse one."
    return refusal(fields, cause, remedy)


def refusal(fields: Fields, cause: str, remedy: str) -> BadRecord:
    if "input_ids" in fields:
        remedy = "It holds another tokenizer's ids. Give the text that they were made from."
    names = ", ".join(repr(key[:30]) for key in list(fields)[:10])
    return BadRecord(cause, remedy, f"its fields with a value: {names or 'none'}")


def _suggest(roles: dict[str, list[str]]) -> str:
    """On a line of its own, ready to be copied."""
    items = (f"{role}={','.join(keys)}" for role, keys in roles.items())
    words = (item if re.fullmatch(r"[\w.,=-]+", item) else shlex.quote(item) for item in items)
    return f"Say which keys hold what. Most likely:\n  --fields {' '.join(words)}\n"


def _guess(fields: Fields, needed: tuple[str, ...] = ()) -> dict[str, list[str]]:
    """Roles go by the keys' names. Those that are `needed` then go to the longest texts left, in order."""
    left, roles = dict(_leaves(fields.original)), dict[str, list[str]]()
    options = [key for key in left if key.lower().rpartition(".")[2] in OPTIONS]
    left = {key: value for key, value in left.items() if key not in options}
    for role, hint in _HINTS.items():
        keys = [key for key in left if re.search(hint, key.lower()) and isinstance(left[key], str)]
        if keys and not (role == "answer" and "chosen" in needed):
            roles[role] = keys if role == "question" else keys[:1]
            left = {key: value for key, value in left.items() if key not in roles[role]}
    if "question" not in roles and (turns := [key for key in left if not isinstance(left[key], str)]):
        roles["turns"], needed = turns[:1], needed[1:] * ("chosen" in needed)
    unfilled = [role for role in needed if role not in roles]
    texts = [key for key in left if isinstance(left[key], str)]
    longest = sorted(texts, key=lambda key: -len(left[key]))[: len(unfilled)]
    roles |= {role: [key] for role, key in zip(unfilled, sorted(longest, key=texts.index), strict=False)}
    if "question" in roles:
        before = [key for key in texts if key.lower() in BEFORE_QUESTION and key not in longest]
        roles["question"] = [*before, *roles["question"], *options]
    order = ("system", "turns", "question", "reasoning", "answer", "chosen", "rejected")
    return {role: roles[role] for role in order if role in roles}


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted path of each text in a record, and of each list that may be of turns."""
    if isinstance(value, dict) and not (path and all(re.fullmatch(r"\D*\d+", key) for key in value)):
        for key, item in value.items():
            if key.isprintable() and not _ABOUT_A_RECORD.search(key.lower()):
                yield from _leaves(item, f"{path}.{key}" if path else key)
    elif (
        isinstance(value, list)
        and value
        and (len(value) == 1 or re.search("answer|instance|respon|repl", path))
    ):
        yield from _leaves(value[0], f"{path}.0")
    elif path and has_text(value):
        yield path, value
    elif isinstance(value, int | float) and re.search(_HINTS["answer"], path.lower()):
        yield path, str(value)


def _texts(fields: Fields) -> list[str]:
    """The longest first."""
    leaves = dict(_leaves(fields.original))
    return sorted(leaves, key=lambda key: -len(str(leaves[key])))
