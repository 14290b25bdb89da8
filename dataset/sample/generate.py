"""From the questions to training files. The same seed gives the same bytes on every machine."""

import json
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from pocketmind.dataset.sample import arithmetic, tasks, world
from pocketmind.dataset.sample.tasks import Exercise
from pocketmind.files import atomic_write
from pocketmind.model.chat import MINIMIND2
from pocketmind.model.generation.tools import Toolbox

DOCUMENTS, CONVERSATIONS = 2000, 8000
DIALOGUES, PROMPTS, HELD_OUT_PROBLEMS = 8000, 1600, 400


@dataclass(frozen=True)
class SampleFiles:
    words: Path
    pretrain: Path
    sft: Path
    held_out: list[Exercise]


def write_sample(folder: Path, seed: int = 0) -> SampleFiles:
    """Write a file for each stage, and held_out.jsonl, which no stage reads."""
    draw = random.Random(seed)
    splits = [tasks.facts(draw, 40), tasks.comparisons(draw, 20), tasks.translations(draw, 40)]
    held_out = [question for _, tests in splits for question in tests]
    known = [*(training for training, _ in splits), tasks.small_talk()]
    pools = [*known, tasks.unknown()]

    def pick(count: int) -> list[Exercise]:
        return [draw.choice(pool) for pool in draw.choices(pools, weights=(36, 23, 26, 8, 7), k=count)]

    documents = ["\n".join(q.statement for q in pick(draw.randint(2, 5))) for _ in range(DOCUMENTS)]
    # Chat keeps history, so most conversations have several turns.
    conversations = [_conversation(pick(draw.randint(1, 4)), draw) for _ in range(CONVERSATIONS)]
    words = chain(*map(_word_lists, known), arithmetic.words())
    _write(folder / "words.jsonl", ({"text": text} for text in words))
    _write(folder / "pretrain.jsonl", ({"text": text} for text in documents))
    _write(folder / "sft.jsonl", ({"conversations": turns} for turns in conversations))
    _write(folder / "held_out.jsonl", ({"conversations": _turn(q.prompt, q.answer)} for q in held_out))
    return SampleFiles(folder / "words.jsonl", folder / "pretrain.jsonl", folder / "sft.jsonl", held_out)


def write_arithmetic(folder: Path, seed: int = 0) -> tuple[Path, Path, Path]:
    """Beside the sample: dialogues for SFT, prompts for the agent stage, and held-out prompts."""
    draw, tools = random.Random(seed), Toolbox(["calculator"])
    problems = arithmetic.problems(draw)
    dialogues, prompts, held_out = (
        folder / f"{n}.jsonl" for n in ("tool_sft", "agent", "arithmetic_held_out")
    )
    _write(held_out, (problem.as_prompt() for problem in islice(problems, HELD_OUT_PROBLEMS)))
    _write(prompts, (problem.as_prompt() for problem in islice(problems, PROMPTS)))
    taught = [arithmetic.dialogue(problem, tools, draw) for problem in islice(problems, DIALOGUES)]
    chats = (folder / "sft.jsonl").read_bytes().splitlines()[: DIALOGUES // 8]  # or it would forget them
    _write(dialogues, [*taught, *map(json.loads, chats)])
    return dialogues, prompts, held_out


def _word_lists(questions: list[Exercise]) -> Iterator[str]:
    """The same text with its Chinese words set apart, for the tokenizer.

    Templates repeat whole clauses, which real text does not. BPE would learn each clause as one
    token, and the model would never see that "红色的猫" is made of words.
    """
    word = re.compile("|".join(sorted(world.CHINESE_WORDS, key=len, reverse=True)))
    frame = ["system", MINIMIND2.default_system or "", "user", "assistant", *world.UNKNOWN]
    for question in questions:
        parts = [question.prompt, question.prompt.lower(), question.answer, question.statement]
        yield word.sub("\n\\g<0>\n", "\n".join(parts + frame if question.task == "small talk" else parts))


def _conversation(questions: list[Exercise], draw: random.Random) -> list[dict[str, str]]:
    messages = []
    for question in questions:
        prompt = question.prompt
        if draw.random() < 0.2:  # people leave out the closing mark, and capital letters
            prompt = prompt.rstrip("?.!？。！")
        if draw.random() < 0.2:
            prompt = prompt.lower()
        messages += _turn(prompt, question.answer)
    return messages


def _turn(prompt: str, answer: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _write(path: Path, records: Iterable[object]) -> None:
    with atomic_write(path) as file:
        file.write("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode())
