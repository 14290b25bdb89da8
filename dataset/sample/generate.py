"""From the questions to training files. The same seed gives the same bytes on every machine."""

import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from model.chat import MINIMIND2
from model.files import atomic_write

from . import tasks
from .tasks import Question

DOCUMENTS, CONVERSATIONS = 2000, 6000


@dataclass(frozen=True)
class Sample:
    pretrain: Path
    sft: Path
    held_out: list[Question]


def write_sample(folder: Path, seed: int = 0) -> Sample:
    """Write pretrain.jsonl, sft.jsonl, and held_out.jsonl, which no stage ever reads."""
    draw = random.Random(seed)
    splits = [tasks.facts(draw, 40), tasks.comparisons(draw, 20), tasks.translations(draw, 40)]
    held_out = [question for _, tests in splits for question in tests]
    pools = [*(training for training, _ in splits), tasks.small_talk()]

    def pick(count: int) -> list[Question]:
        return [draw.choice(pool) for pool in draw.choices(pools, weights=(32, 28, 28, 12), k=count)]

    documents = [_document(pick(draw.randint(2, 5))) for _ in range(DOCUMENTS)]
    # Chat keeps history, so most conversations have several turns.
    conversations = [_conversation(pick(draw.randint(1, 5)), draw) for _ in range(CONVERSATIONS)]
    _write(folder / "pretrain.jsonl", ({"text": text} for text in documents))
    _write(folder / "sft.jsonl", ({"conversations": turns} for turns in conversations))
    _write(folder / "held_out.jsonl", ({"conversations": _turn(q.prompt, q.answer)} for q in held_out))
    return Sample(folder / "pretrain.jsonl", folder / "sft.jsonl", held_out)


def _document(questions: list[Question]) -> str:
    if questions[0].task == "small talk":
        # A transcript, so that the tokenizer learns the words that frame every chat.
        turns = [f"user\n{q.prompt}\nassistant\n{q.answer}" for q in questions]
        return "\n".join([f"system\n{MINIMIND2.default_system}", *turns])
    return "\n".join(question.statement for question in questions)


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
