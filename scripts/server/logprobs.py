"""Scored tokens, in the JSON of OpenAI's two routes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pocketmind.model.generation.reply import Scored
from pocketmind.model.tokenizer import Tokenizer


def _spelled(piece: bytes) -> str:
    """A token may hold a part of a character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def for_chat(scored: Sequence[Scored], tokenizer: Tokenizer) -> dict[str, Any]:
    def entry(token: int, log_prob: float) -> dict[str, Any]:
        return {
            "token": _spelled(tokenizer.pieces[token]),
            "logprob": log_prob,
            "bytes": list(tokenizer.pieces[token]),
        }

    words = [each for each in scored if each.token not in (tokenizer.end_id, tokenizer.pad_id)]
    return {
        "content": [
            entry(*each[:2]) | {"top_logprobs": [entry(*top) for top in each.likeliest]} for each in words
        ]
    }


def for_text(scored: Sequence[Scored], first: int, tokenizer: Tokenizer) -> dict[str, Any]:
    """From number `first` on. Nothing predicts a prompt's first token: its NaN is sent as null."""
    pieces, sizes = tokenizer.pieces, tokenizer.token_bytes()
    starts = (
        sum(byte & 0xC0 != 0x80 for byte in pieces[each.token]) * bool(sizes[each.token]) for each in scored
    )
    offsets, rest = list(accumulate(starts, initial=0))[first:-1], scored[first:]
    known = [each.log_prob == each.log_prob for each in rest]
    return {
        "tokens": [_spelled(pieces[each.token]) for each in rest],
        "token_logprobs": [
            each.log_prob if scores else None for each, scores in zip(rest, known, strict=True)
        ],
        "top_logprobs": [
            {_spelled(pieces[token]): value for token, value in [*each.likeliest, each[:2]]}
            if scores
            else None
            for each, scores in zip(rest, known, strict=True)
        ],
        "text_offset": offsets,
    }
