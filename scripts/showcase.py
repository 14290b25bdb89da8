"""How the quick start ends: a conversation, and for the built-in sample a measured score."""

from collections.abc import Sequence
from pathlib import Path

from pocketmind.dataset.read.reader import DEFAULT_OPTIONS
from pocketmind.dataset.sample.tasks import Exercise
from pocketmind.model.chat import Message, encode_prompt
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.texts import generate_replies
from pocketmind.model.generation.tools import Toolbox
from pocketmind.model.loading import LoadedModel, load_model
from pocketmind.scripts.chat.session import Session
from pocketmind.scripts.chat.terminal import Terminal
from pocketmind.scripts.scoring.answers import attempt_all, read_prompts
from pocketmind.trainer.rl.rewards import judge_answer

_GREEDY = Sampling(temperature=0, max_new_tokens=48)


def show_examples(loaded: LoadedModel) -> None:
    print("\nThe built-in prompts:\n")
    Terminal(Session(loaded, Sampling(max_new_tokens=128, seed=0)), quiet=True).run_examples()


def show_score(loaded: LoadedModel, held_out: Sequence[Exercise]) -> None:
    # The first of each kind, whatever the model makes of it.
    shown = {(question.task, question.language): question.prompt for question in reversed(held_out)}
    print("\nA conversation. After the greeting, no question is in the training data.\n")
    terminal = Terminal(Session(loaded, _GREEDY), quiet=True)
    terminal.run_examples(["你好，你是谁？", *reversed(shown.values())], keep_history=True)

    prompts = [
        encode_prompt(loaded.tokenizer, loaded.chat_format, [Message("user", q.prompt)]) for q in held_out
    ]
    replies = dict(zip(held_out, generate_replies(loaded, prompts, _GREEDY), strict=True))
    ended = [question for question, reply in replies.items() if reply.finish_reason == "end"]
    right = [question for question in ended if replies[question].text == question.answer]
    print(
        f"\nScore: {len(right)}/{len(held_out)} ({len(right) / len(held_out):.0%}) of never-seen prompts, "
        "by exact match under greedy decoding"
    )
    for task in dict.fromkeys(question.task for question in held_out):
        print(f"  {task:13}{sum(q.task == task for q in right)}/{sum(q.task == task for q in held_out)}")
    print(
        f"  {len({q.answer for q in right})} distinct right answers; {len(ended)} replies ended by themselves"
    )
    for question in [question for question in held_out if question not in right][:3]:
        print(f"  missed: {question.prompt} -> {replies[question].text!r}, not {question.answer!r}")


def show_arithmetic(after_sft: Path, after_rl: Path, held_out: Path, device: str) -> None:
    calculator = Toolbox(["calculator"])
    taught, agent = (load_model(path, device=device) for path in (after_sft, after_rl))
    print("\nWith the calculator:\n")
    terminal = Terminal(Session(agent, _GREEDY, max_turns=0, tools=calculator), quiet=True)
    terminal.run_examples(["What is 347 * 29?", "347乘以29等于多少？"])

    print("Right answers to never-seen problems, under greedy decoding:\n")
    ways = {
        "without the tool": (taught, None),
        "after SFT": (taught, calculator),
        "after RL": (agent, calculator),
    }
    for way, (loaded, tools) in ways.items():
        right: dict[str, list[float]] = {}
        prompts = read_prompts([str(held_out)], DEFAULT_OPTIONS, tools, limit=None)
        for attempt in attempt_all(loaded, prompts, tools, _GREEDY, slots=32):
            right.setdefault("{task}, {language}".format(**attempt.prompt.record), []).append(
                judge_answer(attempt)
            )
        if tools is None:
            print(" " * 18 + "".join(f"{kind:>15}" for kind in right))
        print(f"  {way:16}" + "".join(f"{sum(each) / len(each):15.0%}" for each in right.values()))
