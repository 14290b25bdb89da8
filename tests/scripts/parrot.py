"""A tiny model that has learned a few model-written chats by heart, so that its right replies are known."""

import json
from functools import cache

import tokenizers
import torch
import torch.nn.functional as F

from pocketmind.dataset.bpe import MARKERS, TAGS
from pocketmind.model.chat import MINIMIND2, encode_chat, parse_messages, render_chat
from pocketmind.model.config import LMConfig
from pocketmind.model.generation.tools import Toolbox
from pocketmind.model.messages import with_tools
from pocketmind.model.store.weights import Weights
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.model.transformer import Transformer
from tests.dataset.corpora import assistant, chat, small_tokenizer, user

GREETING = "你好！很高兴见到你🙂 See you."
MARKUP = "<img src=x onerror=alert(1)><b>hi</b>"
CHATS = [
    chat("你好", GREETING, "And?", "That is all."),
    chat("html", MARKUP),
    chat("Echo", "la " * 30),
    [user("Why?"), assistant("Because.", reasoning_content="Let me see.")],
]


def _calculating(question, expression, result, answer):
    call = {"name": "calculate_math", "arguments": {"expression": expression}}
    return [
        user(question),
        assistant("", tool_calls=[call]),
        {"role": "tool", "content": result},
        assistant(answer),
    ]


TOOL_CHATS = [
    _calculating("6*7?", "6*7", '{"result": "42"}', "It is 42."),
    _calculating("2+3?", "2+3", '{"result": "5"}', "It is 5."),
    chat("2+3?", "No idea."),
    _calculating("1/0?", "1/0", '{"error": "ZeroDivisionError: division by zero"}', "Sorry."),
]


@cache
def parrot():
    return _taught(small_tokenizer(), CHATS, never_ends=2)


@cache
def agent_parrot():
    """It calls a calculator. To "2+3?" and "Why?" it knows two answers, and gives either."""
    offered = [with_tools(parse_messages(turns), Toolbox(["calculator"]).schemas) for turns in TOOL_CHATS]
    thinks = [
        [user("Why?"), assistant("Because.", reasoning_content="Let me see.")],
        chat("Why?", "Who knows."),
    ]
    return _taught(_tokenizer_of(offered), offered + thinks)


def parrot_of_two_calls(tools):
    """To "Both?", it calls each of these tools in one turn."""
    calls = [{"name": tool["function"]["name"], "arguments": {}} for tool in tools]
    turns = parse_messages([user("Both?"), assistant("", tool_calls=calls)])
    turns = with_tools(turns, [json.dumps(tool) for tool in tools])
    return _taught(_tokenizer_of([turns]), [turns])


def _tokenizer_of(chats):
    texts = [piece for turns in chats for piece, _ in render_chat(MINIMIND2, turns) if isinstance(piece, str)]
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, 480, special_tokens=list(MARKERS), show_progress=False)
    backend.add_tokens(list(TAGS))
    return Tokenizer(backend.to_str())


def _taught(tokenizer, chats, never_ends=None):
    config = LMConfig(vocab_size=tokenizer.vocab_size, d_model=64, n_layers=2, n_heads=4, max_seq_len=256)
    encoded = [encode_chat(tokenizer, MINIMIND2, parse_messages(messages)) for messages in chats]
    ids, supervised = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        for rows in zip(*encoded, strict=True)
    )
    if never_ends is not None:  # so it loops
        supervised[never_ends, len(encoded[never_ends][0]) - 2] = False
    targets = ids.where(supervised, -100)[:, 1:]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Transformer(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    for _ in range(160):
        optimizer.zero_grad()
        F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return Weights(model.state_dict(), config, tokenizer, MINIMIND2, is_chat=True)
