"""How a chat model's replies end: with its end marker, in a loop, or not at all."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np
from tqdm import tqdm

from pocketmind.dataset.prepare.corpus import Corpus
from pocketmind.model.chat import Message, encode_prompt
from pocketmind.model.generation.generator import Generator
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.loading import LoadedModel
from pocketmind.scripts.chat.terminal import CHAT_PROMPTS
from pocketmind.scripts.scoring.gaps import wilson_interval
from pocketmind.scripts.scoring.predictions import prediction


def built_in_prompts(loaded: LoadedModel) -> list[list[int]]:
    return [
        encode_prompt(loaded.tokenizer, loaded.chat_format, [Message("user", text)]) for text in CHAT_PROMPTS
    ]


def prompts_of(corpus: Corpus, max_seq_len: int, count: int) -> list[list[int]]:
    """The first conversations whose question fits, each up to its first answer."""
    records = np.flatnonzero(corpus.needed <= max_seq_len + 1)[:count]
    prompts = []
    for start, length in zip(corpus.starts[records, 0], corpus.lengths[records, 0], strict=True):
        first_answer = corpus.supervised[start : start + length].argmax()
        prompts.append(corpus.tokens[start : start + first_answer].tolist())
    return prompts


def score_replies(
    loaded: LoadedModel, prompts: Sequence[Sequence[int]], count: int, sampling: Sampling, slots: int
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Write `count` replies, going round the prompts again if there are fewer."""
    generator = Generator(loaded, min(slots, count), max(map(len, prompts)) + sampling.max_new_tokens)
    replies = []
    for number, prompt in enumerate(
        tqdm(list(islice(cycle(prompts), count)), "Replies", leave=False, disable=None)
    ):
        while len(generator.active) == generator.slots:
            generator.step()
        # A seed each: with one for all, every reply would have the same luck.
        replies.append(generator.start(prompt, replace(sampling, seed=(sampling.seed or 0) * count + number)))
    while generator.active:
        generator.step()
    endings = Counter(reply.finish_reason for reply in replies)
    predictions = [
        prediction("reply", loaded.tokenizer.decode(reply.prompt), reply.text, ending=reply.finish_reason)
        for reply in replies
    ]
    return {
        "end_rate": endings["end"] / count,
        "end_interval": wilson_interval(endings["end"], count),
        "loop_rate": endings["loop"] / count,
        "loop_interval": wilson_interval(endings["loop"], count),
        "cut_rate": endings["length"] / count,
        "mean_reply_tokens": sum(len(reply.tokens) for reply in replies) / count,
        "replies": count,
    }, predictions
