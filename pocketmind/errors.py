"""The ways that a command ends early on purpose. Anything else is a bug, and keeps its traceback."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType

from pocketmind.model.config import InputError as InputError


class DamagedFile(InputError):
    """A file that was cut short or changed after it was written."""


class RunError(RuntimeError):
    """The work could not be finished, and what was saved before is intact. Commands exit with 1."""


class Stopped(KeyboardInterrupt):
    """A run was told to stop, and has saved. Commands exit with 128 plus the signal's number."""

    def __init__(self, signal: int) -> None:
        super().__init__("The run has saved and stopped. The same call resumes it.")
        self.signal = signal


def is_out_of_memory(error: BaseException | None) -> bool:
    # Only CUDA's allocator has an exception of its own; the others must be known by their words.
    words = "DefaultCPUAllocator|out of memory|bad_alloc|ALLOC_FAILED|could not create a primitive"
    said = isinstance(error, RuntimeError) and bool(re.search(words, str(error)))
    return said or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def first_line(error: BaseException) -> str:
    """Enough of a library's error to quote in a message of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


def nearest(word: str, known: Iterable[str]) -> str:
    """A suggestion to append to an error about a misspelt name."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def import_extra(module: str, needed_for: str, package: str = "") -> ModuleType:
    """Import an optional dependency, or give the line that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.split(".")[0]
        raise InputError(f"{needed_for} needs {package}. Install it with: pip install {package}") from error
