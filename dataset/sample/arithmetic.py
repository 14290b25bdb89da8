"""What `quickstart.py --agent` adds: arithmetic, with a calculator. The wordings are model-written.

The dialogues have a teacher that is cleverer than its pupil. It takes the calculator for products, but does
most sums in its head. A tiny model that imitates it gets those wrong, and only rewards can teach it better.
"""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pocketmind.model.chat import MINIMIND2, parse_messages, render_chat
from pocketmind.model.generation.tools import Toolbox

EN, ZH = 0, 1
_WORDINGS = {
    "products": (
        "What is {} * {}?|What is {} times {}?|Multiply {} by {}.|Calculate {}*{}",
        "{}乘以{}等于多少？|{}乘{}是多少？|计算{}*{}|{}×{}等于几？",
    ),
    "sums": (
        "What is {} + {}?|What is {} plus {}?|Add {} and {}.|Calculate {}+{}",
        "{}加上{}等于多少？|{}加{}是多少？|计算{}+{}|{}+{}等于几？",
    ),
}
_ANSWERS = ("The answer is {}.", "答案是{}。")
_SUMS_BY_CALCULATOR = 0.3
_WITHOUT_TOOLS = 0.1  # of the dialogues: there the teacher has only its head

Record = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    task: str
    a: int
    b: int
    language: int
    wording: int

    @property
    def question(self) -> str:
        return _WORDINGS[self.task][self.language].split("|")[self.wording].format(self.a, self.b)

    @property
    def value(self) -> int:
        return self.a * self.b if self.task == "products" else self.a + self.b

    def as_prompt(self) -> Record:
        about = {"gt": [self.value], "task": self.task, "language": ("en", "zh")[self.language]}
        return {"conversations": [{"role": "user", "content": self.question}], **about}

    def as_dialogue(self, tools: Toolbox | None, calls: bool) -> Record:
        turns: list[Record] = [{"role": "user", "content": self.question}]
        if tools and calls:
            expression = f"{self.a}{'*' if self.task == 'products' else '+'}{self.b}"
            call = {"name": "calculate_math", "arguments": {"expression": expression}}
            turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
            turns.append({"role": "tool", "content": tools.use(json.dumps(call)).result})
        turns.append({"role": "assistant", "content": _ANSWERS[self.language].format(self.value)})
        return {"conversations": turns, **({"tools": list(map(json.loads, tools.schemas))} if tools else {})}


def problems(draw: random.Random) -> Iterator[Problem]:
    """Each kind and language in turn. No pair of numbers comes twice, and the docs' example never comes."""
    seen = {(347, 29)}
    while True:
        for task, language in ((task, language) for task in _WORDINGS for language in (EN, ZH)):
            pair = 347, 29
            while pair in seen:
                pair = draw.randint(100, 999), draw.randint(*((10, 99) if task == "products" else (100, 999)))
            seen |= {pair, pair[::-1]}
            yield Problem(task, *pair, language, draw.randrange(4))


def dialogue(problem: Problem, tools: Toolbox, draw: random.Random) -> Record:
    offered = None if draw.random() < _WITHOUT_TOOLS else tools
    return problem.as_dialogue(
        offered, calls=problem.task == "products" or draw.random() < _SUMS_BY_CALCULATOR
    )


def words() -> Iterator[str]:
    """For the tokenizer. With no digits, so that a number is always spelled one digit at a time."""
    tools = Toolbox(["calculator"])
    for task, language, wording in ((t, n, w) for t in _WORDINGS for n in (EN, ZH) for w in range(4)):
        record = Problem(task, 0, 0, language, wording).as_dialogue(tools, calls=True)
        pieces = render_chat(MINIMIND2, parse_messages(record["conversations"], record["tools"]))
        text = "\n".join(piece for piece, _ in pieces if isinstance(piece, str))
        yield from [text.replace(" 0", " \n").replace("0", "\n")] * 3
