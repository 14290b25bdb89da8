"""--predictions: every reply with its verdict, so that a score can be checked by eye."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pocketmind.errors import InputError
from pocketmind.files import atomic_write


def prediction(
    kind: str, prompt: str, reply: str, expected: Iterable[str] = (), verdict: bool | None = None, **more: Any
) -> dict[str, Any]:
    """`verdict` is None where there is nothing to check the reply against."""
    return {
        "kind": kind,
        "prompt": prompt,
        "reply": reply,
        "expected": [*expected],
        "verdict": verdict,
        **more,
    }


def check_destination(path: Path) -> None:
    """A slip of the hand must not replace the data or the weights."""
    try:
        with path.open("rb") as file:
            is_free = file.read(10) in (b"", b'{"model": ') and (
                not file.tell() or b'"verdict": ' in file.readline()
            )
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(
            f"Cannot write --predictions {path}: {error.strerror}. Name a .jsonl file."
        ) from error
    if not is_free:
        raise InputError(f"{path} holds something other than predictions. Give --predictions a new name.")


def write_predictions(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    with atomic_write(path) as file:
        for line in lines:  # half a character, which JSON data may hold, becomes its JSON escape
            file.write(f"{json.dumps(line, ensure_ascii=False)}\n".encode(errors="backslashreplace"))
