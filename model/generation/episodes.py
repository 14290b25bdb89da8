"""From prompts to finished answers, as one batch. With tools, an answer takes several turns:

    prompt | reply with a call | the tool's result | reply with the answer

The ids are never decoded and tokenized again between turns, so an episode holds the very tokens drawn.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from pocketmind.model.chat import Message, encode_prompt
from pocketmind.model.generation.answer import written_calls
from pocketmind.model.generation.generator import Generator, Reply
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.tools import Toolbox, ToolUse

MAX_TURNS = 8


@dataclass(eq=False)
class Episode:
    prompt: Sequence[int]
    sampling: Sampling
    thinking: bool = False  # whether the prompt, and so each turn, ends inside a <think> block
    offered: Collection[str] | None = None  # the names of the tools that it may call, if not all
    replies: list[Reply] = field(default_factory=list)  # one for each turn
    uses: list[list[ToolUse]] = field(default_factory=list)  # after each reply but the last

    @property
    def texts(self) -> list[str]:
        return ["<think>\n" * self.thinking + reply.text for reply in self.replies]

    @property
    def cut_off(self) -> bool:
        return self.replies[-1].finish_reason not in ("end", "stop")


def play(
    generator: Generator,
    episodes: Sequence[Episode],
    tools: Toolbox | None = None,
    max_turns: int = MAX_TURNS,
) -> None:
    """Finish every episode. Neighbours with one prompt read it once; a free slot goes to the next in line."""
    waiting: list[list[Episode]] = []
    for _, alike in groupby(episodes, key=lambda episode: list(episode.prompt)):
        group = list(alike)
        waiting += [group[first : first + generator.slots] for first in range(0, len(group), generator.slots)]
    waiting.reverse()
    generator.keep_finished = tools is not None
    playing: list[Episode] = []
    while waiting or playing:
        if waiting and len(playing) + len(waiting[-1]) <= generator.slots:
            group = waiting.pop()
            replies = generator.start_group(group[0].prompt, [episode.sampling for episode in group])
            for episode, reply in zip(group, replies, strict=True):
                episode.replies, episode.uses = [reply], []
            playing += group
        else:
            generator.step()
        for episode in playing if tools else ():
            while (last := episode.replies[-1]).kept:  # it has just ended
                if tools and len(episode.replies) < max_turns:
                    _use_tools(generator, episode, tools)
                last.kept = None
        playing = [episode for episode in playing if not episode.replies[-1].finish_reason]


def _use_tools(generator: Generator, episode: Episode, tools: Toolbox) -> None:
    """If its latest reply makes calls, and there is room for their results, start its next turn."""
    reply = episode.replies[-1]
    calls = written_calls(episode.texts[-1]) if reply.finish_reason == "end" else []
    if not calls:
        return
    uses = [tools.use(call, episode.offered) for call in calls]
    results = [Message("tool", use.result) for use in uses]
    mid_chat = replace(generator.chat_format, default_system=None)
    tokens = generator.tokenizer.encode("\n")  # which follows every end marker
    tokens += encode_prompt(generator.tokenizer, mid_chat, results, episode.thinking)
    if reply.read + 1 + len(tokens) >= generator.length:
        reply.finish_reason = "length"
        return
    episode.uses.append(uses)
    episode.replies.append(generator.extend(reply, tokens))
