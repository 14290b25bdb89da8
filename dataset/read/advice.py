"""A record is not what the command needs. What to do about it depends on what it is instead."""

from pocketmind.dataset.read.fields import Fields, has_text
from pocketmind.dataset.read.layouts import ASKING, LAYOUTS
from pocketmind.dataset.read.problems import BadRecord

_CHAT = '{"conversations": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}'
_SIDES = {side for layout in LAYOUTS for side in (layout.chosen, layout.rejected)}


def no_text(fields: Fields, text_key: str) -> BadRecord:
    remedy = f'Write it like {{"{text_key}": ...}}.'
    if longest := _texts(fields)[:1]:
        remedy = f"If the text is in {longest[0]!r}, add --text_key {longest[0]}."
    return refusal(fields, f'a record has no "{text_key}"', remedy)


def no_conversation(fields: Fields, text_key: str) -> BadRecord:
    texts, cause = _texts(fields), "a record has no conversation"
    if text_key.lower() in fields:
        cause = "this is plain text, and fine-tuning learns from the answers in conversations"
        remedy = f"Give plain text to trainer/train_pretrain.py, or write each record like {_CHAT}."
    elif fields.keys() & {"segments", "labels"}:
        remedy = f"Here a whole turn is learned or not, and no part of one. Write it like {_CHAT}."
    elif lists := [key for key in texts if isinstance(fields[key], list) and not fields.keys() & {*ASKING}]:
        remedy = f'If {lists[0]!r} holds its turns, rename that field to "conversations".'
    elif len(texts) > 1:
        remedy = 'Name the field with the question "instruction", and the one with the answer "output".'
    elif texts and texts[0] in ASKING:
        remedy = 'Add the answer as "output". Prompts alone suit trainer/train_grpo.py.'
    elif texts:
        remedy = f"If it is plain text, give it to trainer/train_pretrain.py with --text_key {texts[0]}."
    else:
        remedy = f"Write it like {_CHAT}."
    return refusal(fields, cause, remedy)


def no_pair(fields: Fields) -> BadRecord:
    remedy = 'Write it like {"prompt": ..., "chosen": ..., "rejected": ...}.'
    if fields.keys() & {"label", "kto_tag"}:
        remedy = "These answers are marked good or bad one by one, as for KTO, and are no pairs. "
        remedy += "trainer/train_full_sft.py learns the good ones."
    elif fields.layout() and not fields.keys() & _SIDES:
        remedy = "It has only one answer, which suits trainer/train_full_sft.py. For DPO, add a worse one."
    return refusal(fields, 'a preference pair needs both "chosen" and "rejected"', remedy)


def refusal(fields: Fields, cause: str, remedy: str) -> BadRecord:
    if "input_ids" in fields:
        remedy = "It holds another tokenizer's ids. Give the text that they were made from."
    names = ", ".join(repr(key[:30]) for key in list(fields)[:10])
    return BadRecord(cause, remedy, f"its fields with a value: {names or 'none'}")


def _texts(fields: Fields) -> list[str]:
    """The longest first."""
    return sorted((key for key in fields if has_text(fields[key])), key=lambda key: -len(str(fields[key])))
