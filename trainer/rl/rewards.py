"""What a reply is worth. Several rewards add up, and each is logged under its own name."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pocketmind.dataset.prompts import Prompt, prompt_of
from pocketmind.dataset.read.advice import shortened
from pocketmind.errors import InputError, RunError, nearest
from pocketmind.model.generation.answer import final_words, parse_call, written_calls
from pocketmind.model.generation.episodes import Episode
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.rl.deadline import Deadline, Overdue
from pocketmind.trainer.rl.matching import check_libraries, fraction_right
from pocketmind.trainer.rl.reward_model import RewardModel
from pocketmind.user_code import explain, import_file

if TYPE_CHECKING:
    import torch

PENALTY = -0.5  # the most that a rule about form takes away; a right answer gives 1


class RewardFailed(RunError):
    pass


@dataclass(frozen=True)
class Attempt:
    """All that a reward sees."""

    prompt: Prompt
    turns: list[str]  # what the model wrote, with its thoughts and calls. Without tools there is one
    tokens: int  # in the last of them
    cut_off: bool
    calls_ran: bool = True  # each call that was run named a tool, and gave it the right arguments

    @classmethod
    def of(cls, prompt: Prompt, episode: Episode) -> "Attempt":
        ran = all(use.well_formed for uses in episode.uses for use in uses)
        return cls(prompt, episode.texts, len(episode.replies[-1].tokens), episode.cut_off, ran)

    @property
    def answer(self) -> str:
        return final_words(self.turns[-1])


def verdict_on(attempt: Attempt) -> float | None:
    """From 0 to 1, or None if the reply has no clear answer."""
    check_understood([attempt.prompt])
    # Some chat formats open the thought in the prompt, so that the reply only closes it.
    answer = attempt.answer.rpartition("</think>")[2]
    return fraction_right(attempt.prompt.expected, answer, attempt.prompt.question)


def judge_answer(attempt: Attempt) -> float:
    return verdict_on(attempt) or 0.0


def check_understood(prompts: Sequence[Prompt]) -> None:
    for prompt in (prompt for prompt in prompts if prompt.not_understood):
        raise InputError(
            f"{prompt.place or 'This record'} has a {prompt.not_understood!r} that is no value or list of "
            f"values, so the answer reward cannot judge it: {shortened(prompt.record)}. Write a "
            "--reward FILE.py that understands it, or pick out the value with --map."
        )


def answer_reward(reply: str, record: dict[str, Any]) -> float:
    """The built-in `answer` reward, from 0 to 1: whether the reply's final answer is the record's."""
    if not isinstance(reply, str) or not isinstance(record, dict):
        raise InputError('answer_reward takes a text and a record, as in ("It is 4.", {"answer": 4}).')
    check_libraries()
    return judge_answer(Attempt(prompt_of(record), [reply], tokens=0, cut_off=False))


def is_well_formed(attempt: Attempt) -> bool:
    """In each turn: at most one thought, first and closed; then words; then closed calls to offered tools."""
    for text in attempt.turns:
        tags = "".join(re.findall(r"</?(?:think|tool_call|tool_response)>", text))
        if not re.fullmatch("(<think></think>)?(<tool_call></tool_call>)*", tags):
            return False
        calls = map(parse_call, written_calls(text))
        if text.find("<think>") > 0 or not all(
            call and call.name in attempt.prompt.tool_names for call in calls
        ):
            return False
    return attempt.calls_ran


def format_reward(attempt: Attempt) -> float:
    return 0.0 if is_well_formed(attempt) else PENALTY


def length_reward(attempt: Attempt, limit: int) -> float:
    """Nothing is taken from 20 characters up to half the limit. Slopes, so that each small gain counts."""
    too_long = 1.0 if attempt.cut_off else 2 * attempt.tokens / limit - 1
    return PENALTY * max(0.0, too_long, 1 - len(attempt.answer) / 20)


def repetition_reward(attempt: Attempt) -> float:
    """By the fraction of three-word runs that came before. In Chinese a character stands for a word."""
    words = re.findall(r"[a-z0-9]+|\w", attempt.turns[-1].lower())
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return PENALTY * (1 - len(set(runs)) / len(runs)) if runs else 0.0


def load_reward(
    name: str, config: TrainConfig, deadline: Deadline | None = None
) -> Callable[[Attempt], float]:
    built_in: dict[str, Callable[[Attempt], float]] = {
        "answer": judge_answer,
        "format": format_reward,
        "length": partial(length_reward, limit=config.max_gen_len),
        "repetition": repetition_reward,
    }
    if name == "answer":
        check_libraries()
    if name in built_in:
        return built_in[name]
    if not name.endswith(".py"):
        known = ", ".join(built_in)
        raise InputError(f"--reward takes {known}, or a .py file; not {name!r}.{nearest(name, built_in)}")
    function = getattr(import_file(name), "reward", None)
    if not callable(function):
        raise InputError(f"{name} has no reward. Add `def reward(reply: str, record: dict) -> float:` to it.")
    return partial(_users_reward, function, Path(name).resolve(), deadline)


def _users_reward(
    function: Callable[[str, dict[str, Any]], Any], file: Path, deadline: Deadline | None, attempt: Attempt
) -> float:
    try:
        with redirect_stdout(sys.stderr), deadline.one_call() if deadline else nullcontext():
            value = function(attempt.turns[-1], deepcopy(attempt.prompt.record))
    except Overdue as error:
        fault = f"{explain(error, file)}. If it needs longer, raise --reward_timeout"
    except (Exception, SystemExit) as error:
        fault = explain(error, file)
    else:
        is_number = (
            hasattr(value, "__float__") and not isinstance(value, str) and not getattr(value, "ndim", 0)
        )
        if is_number and abs(value) < 1e30:  # NaN fails too
            return float(value)
        line = getattr(getattr(function, "__code__", None), "co_firstlineno", 1)
        fault = f"{file}, line {line}: reward() returned {repr(value)[:80]}, where a finite number is needed"
    raise RewardFailed(
        f"{fault}.\nThe record is {attempt.prompt.place}: {repr(attempt.prompt.record)[:500]}\n"
        f"The reply was {attempt.turns[-1][:300]!r}\n"
        "The checkpoint is intact. Fix the reward, and the same command resumes (without --restart)."
    )


class Rewards:
    def __init__(
        self,
        config: TrainConfig,
        typical: Sequence[Prompt],
        device: "torch.device",
        say: Callable[[str], None],
        deadline: Deadline | None = None,
    ) -> None:
        checkable = sum(bool(prompt.expected) for prompt in typical) / len(typical)
        names = config.reward or (
            ("answer", "format") if checkable > 0.5 else ("format", "length", "repetition")
        )
        check_understood(
            typical if "answer" in names or not (config.reward or config.reward_model_path) else ()
        )
        if "answer" in names and not checkable:
            raise InputError(
                '--reward answer needs records with a "gt", or with a short answer of their own, and '
                f"{typical[0].place} has neither. Give --fields answer=KEY, or another --reward."
            )
        self.parts: dict[str, Callable[[Attempt], float]] = {}
        for name in dict.fromkeys(names):
            label = Path(name).stem
            while label in (*self.parts, "model"):
                label += "_"
            self.parts[label] = load_reward(name, config, deadline)
        path = config.reward_model_path
        self.model = RewardModel(path, device, config.trust_remote_code) if path else None

        said = " + ".join([*names, *([f"the model {path}"] if path else [])])
        say(
            f"Reward: {said}" + ("" if config.reward else ", which suits this data (--reward chooses others)")
        )
        if not config.reward and "answer" not in names and not path:
            say(
                "Warning: these records have no answers to check, so only the form of a reply is judged. For "
                "its content, give --reward_model_path or your own --reward FILE.py."
            )

    def score(self, attempts: Sequence[Attempt]) -> list[dict[str, float]]:
        try:
            scores = [{name: reward(attempt) for name, reward in self.parts.items()} for attempt in attempts]
        except InputError as error:  # a record that was not among the typical ones
            raise RewardFailed(f"{error} The checkpoint is intact.") from None
        if self.model:
            judged = self.model.score([(attempt.prompt.messages, attempt.answer) for attempt in attempts])
            for score, value, attempt in zip(scores, judged, attempts, strict=True):
                if math.isnan(value):
                    raise RewardFailed(
                        f"The reward model gave NaN for a reply to {attempt.prompt.place}. The checkpoint is "
                        "intact. Check that model's files."
                    )
                score["model"] = value
        return scores
