"""From the questions to training files. The same seed gives the same bytes on every machine."""

import json
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from model.chat import MINIMIND2
from model.files import atomic_write

from . import tasks, world
from .tasks import Question

DOCUMENTS, CONVERSATIONS = 2000, 7000


@dataclass(frozen=True)
class Sample:
    words: Path
    pretrain: Path
    sft: Path
    held_out: list[Question]


def write_sample(folder: Path, seed: int = 0) -> Sample:
    """Write a file for each stage, and held_out.jsonl, which no stage reads."""
    draw = random.Random(seed)
    splits = [tasks.facts(draw, 40), tasks.comparisons(draw, 20), tasks.translations(draw, 40)]
    held_out = [question for _, tests in splits for question in tests]
    pools = [*(training for training, _ in splits), tasks.small_talk()]

    def pick(count: int) -> list[Question]:
        return [draw.choice(pool) for pool in draw.choices(pools, weights=(32, 28, 28, 12), k=count)]

    documents = ["\n".join(q.statement for q in pick(draw.randint(2, 5))) for _ in range(DOCUMENTS)]
    # Chat keeps history, so most conversations have several turns.
    conversations = [_conversation(pick(draw.randint(1, 4)), draw) for _ in range(CONVERSATIONS)]
    _write(folder / "words.jsonl", ({"text": text} for pool in pools for text in _word_lists(pool)))
    _write(folder / "pretrain.jsonl", ({"text": text} for text in documents))
    _write(folder / "sft.jsonl", ({"conversations": turns} for turns in conversations))
    _write(folder / "held_out.jsonl", ({"conversations": _turn(q.prompt, q.answer)} for q in held_out))
    return Sample(folder / "words.jsonl", folder / "pretrain.jsonl", folder / "sft.jsonl", held_out)


def _word_lists(questions: list[Question]) -> Iterator[str]:
    """The same text with its Chinese words set apart, for the tokenizer.

    Templates repeat whole clauses, which real text does not. BPE would learn each clause as one
    token, and the model would never see that "红色的猫" is made of words.
    """
    word = re.compile("|".join(sorted(world.CHINESE_WORDS, key=len, reverse=True)))
    frame = f"system\n{MINIMIND2.default_system}\nuser\nassistant\n"  # around every chat
    for question in questions:
        yield frame + word.sub("\n\\g<0>\n", f"{question.prompt}\n{question.answer}\n{question.statement}")


def _conversation(questions: list[Question], draw: random.Random) -> list[dict[str, str]]:
    messages = []
    for question in questions:
        prompt = question.prompt
        if draw.random() < 0.2:  # people leave out the closing mark, and the first capital
            prompt = prompt.rstrip("?.!？。！")
        if draw.random() < 0.2:
            prompt = prompt[0].lower() + prompt[1:]
        messages += _turn(prompt, question.answer)
    return messages


def _turn(prompt: str, answer: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _write(path: Path, records: Iterable[object]) -> None:
    with atomic_write(path) as file:
        file.write("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode())
