"""Text to token ids and back, on top of the tokenizers library."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from pocketmind.errors import InputError

PAD_TOKEN, START_TOKEN, END_TOKEN = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_HARD_TEXTS = ("It's  12345.6\u3000元，<think>\n\n好😀</think>", " e\u0301 Ａ\r\n\t", "")


def without_surrogates(text: str) -> str:
    """Replace halves of characters, which JSON escapes and consoles can produce, with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Tokenizer:
    """A tokenizer.json. Markers enter a sequence only by id: one typed in a text stays text."""

    def __init__(self, json_text: str, start_token: str = START_TOKEN, end_token: str = END_TOKEN) -> None:
        self.json, self.start_token, self.end_token = json_text, start_token, end_token
        try:
            self._backend = tokenizers.Tokenizer.from_str(json_text)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"This is not a tokenizer.json of the tokenizers library ({error}).") from error
        self.start_id, self.end_id = self._marker_id(start_token), self._marker_id(end_token)
        pad_id = self._backend.token_to_id(PAD_TOKEN)
        self.pad_id: int = self.end_id if pad_id is None else pad_id
        self._backend.add_special_tokens([start_token, end_token])  # in case the file does not flag them
        self._backend.encode_special_tokens = True
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], start_token: str = START_TOKEN, end_token: str = END_TOKEN
    ) -> "Tokenizer":
        """Read a tokenizer.json, or the one in a folder."""
        file = Path(path) / "tokenizer.json" if Path(path).is_dir() else Path(path)
        remedy = "Give --tokenizer_path a tokenizer.json, or make one with trainer/train_tokenizer.py."
        try:
            return cls(file.read_text(encoding="utf-8-sig"), start_token, end_token)
        except OSError as error:
            raise InputError(f"Cannot read the tokenizer {file}: {error.strerror}. {remedy}") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not a tokenizer.json: it is not UTF-8 text. {remedy}") from error
        except InputError as error:
            raise InputError(f"{file}: {error} {remedy}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        # The library's own pickle forgets encode_special_tokens.
        return partial(type(self), self.json, self.start_token, self.end_token), ()

    def _marker_id(self, token: str) -> int:
        token_id: int | None = self._backend.token_to_id(token)
        if token_id is None:
            raise InputError(f"The tokenizer has no {token} token, which marks documents and turns.")
        return token_id

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two files that give the same ids, whichever version of the library wrote them."""
        spec = json.loads(self.json)
        model = spec["model"]
        model["merges"] = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", [])]
        vocab = model.pop("vocab")
        added = sorted((token["id"], token["content"]) for token in spec.get("added_tokens") or [])
        rules = _without_defaults([model, spec.get("normalizer"), spec.get("pre_tokenizer")])
        return hashlib.sha256(json.dumps([vocab, added, rules], sort_keys=True).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(without_surrogates(text), add_special_tokens=False).ids
        return ids

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Like `encode` on each text, but faster, and other threads run meanwhile."""
        return _encode_batch(self._backend, list(texts))

    def encode_flat(self, texts: Sequence[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """The ids of all the texts end to end [tokens], and how many each text has [texts]."""
        if self._fast_backend is not None:
            return _encode_flat(self._fast_backend, list(texts))
        each = self.encode_batch(texts)
        return np.fromiter(chain.from_iterable(each), np.uint32), np.fromiter(map(len, each), np.int64)

    @cached_property
    def _fast_backend(self) -> Any:
        """fastokens encodes ten times as fast. None for a kind of tokenizer that it lacks, or gets wrong."""
        try:
            import fastokens  # type: ignore[import-untyped]

            backend = fastokens.Tokenizer.from_json_str(self._backend.to_str())
            texts = [*_HARD_TEXTS, f"a{self.start_token} {self.end_token}\n"]
            found = _encode_flat(backend, texts)[0].tolist()
        except (ImportError, ValueError):
            return None
        return backend if found == list(chain.from_iterable(self.encode_batch(texts))) else None

    def decode(self, ids: Iterable[int], skip_markers: bool = False) -> str:
        text: str = self._backend.decode([int(i) for i in ids], skip_special_tokens=skip_markers)
        return text

    def stream(self, skip_markers: bool = False) -> "TextStream":
        return TextStream(self, skip_markers)

    @cached_property
    def pieces(self) -> list[bytes]:
        """The UTF-8 bytes that each token stands for, which may be a part of a character."""
        byte_level = "ByteLevel" in json.dumps(json.loads(self.json).get("decoder"))
        # Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        as_byte = {256 + number: byte for number, byte in enumerate(others)}
        pieces = [b""] * self.vocab_size
        for token, token_id in self._backend.get_vocab().items():
            if byte_level:
                pieces[token_id] = token.translate(as_byte).encode("latin-1", "replace")
            elif len(token) == 6 and token.startswith("<0x"):  # SentencePiece's spelling of a byte
                pieces[token_id] = bytes.fromhex(token[3:5])
            else:
                pieces[token_id] = token.replace("▁", " ").encode()
        for token_id, added in self._backend.get_added_tokens_decoder().items():
            pieces[token_id] = added.content.encode()
        return pieces

    def token_bytes(self) -> NDArray[np.int64]:
        """[vocab] how many bytes of text each token stands for. Markers stand for none."""
        sizes = np.fromiter(map(len, self.pieces), np.int64)
        sizes[[i for i, added in self._backend.get_added_tokens_decoder().items() if added.special]] = 0
        return sizes


class TextStream:
    """Decodes ids as they are generated. A Chinese character often spans tokens, so text may wait.

    The library's DecodeStream raises when a SentencePiece model draws half a character and then goes on.
    """

    def __init__(self, tokenizer: Tokenizer, skip_markers: bool) -> None:
        self._decode = partial(tokenizer.decode, skip_markers=skip_markers)
        self._shown: list[int] = []  # the last ids shown: some decoders treat a text's first token specially
        self._waiting: list[int] = []
        self._shown_of_waiting = 0  # characters

    def _waiting_text(self) -> str:
        return self._decode(self._shown + self._waiting)[len(self._decode(self._shown)) :]

    def push(self, token_id: int) -> str:
        """The whole characters that this token completes."""
        self._waiting.append(token_id)
        text = self._waiting_text()
        whole = text.rstrip("\ufffd")  # the next token may complete what now decodes as U+FFFD
        new = whole[self._shown_of_waiting :]
        self._shown_of_waiting += len(new)
        if text and whole == text:
            self._shown, self._waiting, self._shown_of_waiting = self._waiting, [], 0
        return new

    def flush(self) -> str:
        """What is still held back when the ids end."""
        rest = self._waiting_text()[self._shown_of_waiting :]
        self._shown, self._waiting, self._shown_of_waiting = [], [], 0
        return rest


def _encode_batch(backend: Any, texts: list[str]) -> list[list[int]]:
    try:
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    except (TypeError, UnicodeError):  # how the library reports a lone surrogate
        encodings = backend.encode_batch_fast(list(map(without_surrogates, texts)), add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def _encode_flat(backend: Any, texts: list[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    try:
        ids, ends = backend.encode_batch_flat(texts, split_special_tokens=True)
    except UnicodeError:  # a lone surrogate
        ids, ends = backend.encode_batch_flat(list(map(without_surrogates, texts)), split_special_tokens=True)
    return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(ends, "<i8"))


def _without_defaults(value: Any) -> Any:
    """Drop the settings that newer versions of the library spell out, or that do not touch the ids."""
    if isinstance(value, list):
        return [_without_defaults(item) for item in value]
    if isinstance(value, dict):
        return {
            key: _without_defaults(item)
            for key, item in value.items()
            if key != "trim_offsets" and (item is False if key == "use_regex" else item)
        }
    return value
