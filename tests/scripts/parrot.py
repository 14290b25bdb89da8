"""A tiny model that has learned a few model-written chats by heart, so that its right replies are known."""

from functools import cache

import torch
import torch.nn.functional as F

from model.chat import MINIMIND2, encode_chat, parse_messages
from model.config import LMConfig
from model.transformer import Transformer
from model.weights import Weights
from tests.dataset.corpora import assistant, chat, small_tokenizer, user

GREETING = "你好！很高兴见到你🙂 See you."
MARKUP = "<img src=x onerror=alert(1)><b>hi</b>"
CHATS = [
    chat("你好", GREETING, "And?", "That is all."),
    chat("html", MARKUP),
    chat("Echo", "la " * 30),
    [user("Why?"), assistant("Because.", reasoning_content="Let me see.")],
]


@cache
def parrot():
    tokenizer = small_tokenizer()
    config = LMConfig(vocab_size=tokenizer.vocab_size, d_model=64, n_layers=2, n_heads=4, max_seq_len=256)
    encoded = [encode_chat(tokenizer, MINIMIND2, parse_messages(messages)) for messages in CHATS]
    ids, supervised = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        for rows in zip(*encoded, strict=True)
    )
    supervised[2, len(encoded[2][0]) - 2] = False  # never taught to end its echo, so it loops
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
