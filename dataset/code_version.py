"""A name for the code that turns files into tokens, so that editing it never leaves old tokens in use."""

import hashlib
import inspect
from contextlib import suppress
from pathlib import Path

import tokenizers

from pocketmind.dataset.encoding import Encoder

_ROOT = Path(__file__).resolve().parents[1]
_PATTERNS = (
    "dataset/read/*.py",
    "dataset/encoding.py",
    "dataset/corpus.py",
    "dataset/cache.py",
    "dataset/dedup.py",
    "model/chat.py",
    "model/generation/answer.py",
    "model/messages.py",
    "model/tokenizer.py",
)
# Read on import, so that this is the code that runs, even if a file is edited a minute later.
TOKEN_SOURCES = {file: file.read_bytes() for pattern in _PATTERNS for file in sorted(_ROOT.glob(pattern))}


def code_version(encoder: Encoder) -> str:
    sources = dict(TOKEN_SOURCES)
    with suppress(TypeError, OSError):  # a new stage may bring its own encoder, which may have no file
        own = Path(inspect.getfile(encoder.render)).resolve()
        sources.setdefault(own, own.read_bytes())
    return hashlib.sha256(b"\0".join([tokenizers.__version__.encode(), *sources.values()])).hexdigest()[:8]
