"""Reading prompts and printing replies. Replies go to stdout; every remark goes to stderr."""

import io
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, cast

from pocketmind.console import say
from pocketmind.dataset.read.lines import UNDECODABLE, detect_encoding, open_text
from pocketmind.errors import InputError
from pocketmind.model.generation.answer import final_words, split_answer, written_calls

if TYPE_CHECKING:
    from pocketmind.model.generation.generator import Reply
    from pocketmind.scripts.chat.session import Session

CHAT_PROMPTS = (
    "你好，你是谁？",
    "法国的首都是哪里？",
    "大象和猫，哪个更大？",
    "翻译成英文：三只白色的猫",
    "海水为什么是咸的？",
    "写一首关于秋天的短诗。",
    "What can you do?",
    "What is the capital of Japan?",
    "Give me three tips for learning a language.",
)
TEXT_PROMPTS = (
    "中国的首都是",
    "春天到了，",
    "学习一门外语，最重要的是",
    "The capital of France is",
    "Once upon a time",
)

_ENDINGS = {
    "length": "[Cut at the length limit. --max_new_tokens raises it.]",
    "loop": "[Stopped: the reply was repeating itself. Try --repetition_penalty 1.2.]",
    None: "[Interrupted.]",
}
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Terminal:
    def __init__(self, session: "Session", show_speed: bool = True, quiet: bool = False) -> None:
        self.session, self.show_speed, self.quiet = session, show_speed, quiet

    def answer(self, text: str, label: str = "") -> bool:
        """Print the reply as it is written. False if Ctrl-C cut it short."""
        if self.session.tools:
            return self._answer_with_tools(text, label)
        reply, shown, started = None, 0, time.perf_counter()
        with suppress(KeyboardInterrupt), closing(self.session.stream(text)) as stream:
            for reply in stream:
                if len(reply.tokens) == 1:
                    _show(label + self.session.opening)
                _show(reply.text[shown:])
                shown = len(reply.text)
        _show("\n")
        if reply is None:
            return False
        if not self.quiet:
            self._remark(reply, len(reply.tokens), time.perf_counter() - started)
        return reply.finish_reason is not None

    def _answer_with_tools(self, text: str, label: str) -> bool:
        """Only its end shows whether a turn is the answer, so nothing is printed as it is written."""
        started = time.perf_counter()
        try:
            episode = self.session.answer_with_tools(text)
        except KeyboardInterrupt:
            say(_ENDINGS[None])
            return False
        for use in chain.from_iterable(episode.uses):
            say(str(use))
        last = episode.texts[-1]
        if thought := split_answer(last, finished=True, has_tools=False).reasoning:
            say(_CONTROL_CHARACTERS.sub("", f"<think>\n{thought}\n</think>"))
        _show(f"{label}{final_words(last)}\n")
        if written_calls(last) and not episode.cut_off:
            say(f"[Stopped after {len(episode.replies)} turns: the model was still calling tools.]")
        if not self.quiet:
            tokens = sum(len(reply.tokens) for reply in episode.replies)
            self._remark(episode.replies[-1], tokens, time.perf_counter() - started)
        return True

    def _remark(self, reply: "Reply", tokens: int, seconds: float) -> None:
        if self.session.open_thinking and reply.finish_reason == "end" and "</think>" not in reply.text:
            say(
                "[It never closed its <think> block, so that text is its whole answer. It seems never to "
                "have learned to think: leave --open_thinking out.]"
            )
        if reply.finish_reason == "length" and len(reply.tokens) < reply.sampling.max_new_tokens:
            say("[Cut: the context is full. The prompt and the reply share it.]")
        elif reply.finish_reason in _ENDINGS:
            say(_ENDINGS[reply.finish_reason])
        used, trained = len(reply.prompt) + len(reply.tokens) - 1, self.session.context_len
        if used > trained:
            say(
                f"[That took {used:,} tokens. The model was trained on {trained:,}, and is weaker past them.]"
            )
        if forgotten := self.session.forgotten:
            say(f"[Forgot the oldest {'turn' if forgotten == 1 else f'{forgotten} turns'} to make room.]")
        if self.show_speed:
            say(f"[{tokens} tokens, {tokens / seconds:.0f} tokens/s]")

    def run_examples(self, prompts: Iterable[str] | None = None, keep_history: bool = False) -> None:
        """Show each prompt with its reply. Two interrupted replies in a row end the list."""
        is_chat, finished = self.session.loaded.is_chat, True
        for text in prompts or (CHAT_PROMPTS if is_chat else TEXT_PROMPTS):
            _show(f"You:   {text}\n" if is_chat else "")
            finished = self._answer_unless_stopped(text, "Model: " if is_chat else text, finished)
            if not keep_history:
                self.session.turns = []
                _show("\n")

    def converse(self) -> None:
        """Answer each line of standard input, typed or piped."""
        typed, is_chat, finished = sys.stdin.isatty(), self.session.loaded.is_chat, True
        if typed:
            clear = "/clear forgets the history, " if is_chat else ""
            say(f"Type a message. {clear}Ctrl-C ends a reply, an empty line quits.")
            say("A first line of 0 runs the built-in prompts instead.")
        lines = _typed_lines() if typed else filter(None, map(str.rstrip, piped_lines()))
        for number, text in enumerate(lines):
            if number == 0 and text.strip() == "0":  # MiniMind opens with a menu: 0 or 1
                self.run_examples()
                return
            if number == 0 and text.strip() == "1":
                say("[A first line of 1 only chooses typing, as in MiniMind.]")
            elif text.strip() == "/clear":
                self.session.turns = []
                say("[History cleared.]")
            elif typed:
                try:
                    self.answer(text, "Model: " if is_chat else text)
                except InputError as error:
                    say(f"error: {error}")
            else:
                finished = self._answer_unless_stopped(text, "", finished)

    def _answer_unless_stopped(self, text: str, label: str, last_finished: bool) -> bool:
        # With the next prompt always ready there is no idle moment in which Ctrl-C could quit.
        finished = self.answer(text, label)
        if not finished and not last_finished:
            raise KeyboardInterrupt
        return finished


def _show(text: str) -> None:
    # A model can write any byte, and a terminal would obey an escape sequence.
    print(_CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows has no readline, and its console needs none
        import_module("readline")  # gives input() arrow keys, and a backspace that knows wide characters
    with suppress(EOFError):
        while line := input("You:   ").rstrip():
            yield line


def piped_lines() -> Iterator[str]:
    """With their line ends. A Windows shell pipes text in its own code page."""
    piped = cast(io.BufferedReader, sys.stdin.buffer)
    if (encoding := detect_encoding(piped.peek())) != "utf-8":
        say(f"[The piped input is read as {encoding}. If that is wrong, send it as UTF-8.]")
    for line in open_text(piped, encoding):
        if UNDECODABLE in line or "\0" in line:
            raise InputError("The piped input is not UTF-8 text. Save it as UTF-8, or convert it with iconv.")
        yield line.removeprefix("\ufeff")
