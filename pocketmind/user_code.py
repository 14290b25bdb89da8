"""Importing a user's own Python file: their tools, or their reward."""

import sys
import traceback
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType

from pocketmind.errors import InputError


def import_file(path: str | Path) -> ModuleType:
    """Run it, once for each state of it. It may import its neighbours, and what it prints goes to stderr."""
    file = Path(path).expanduser().resolve()
    try:
        return _import(file, file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


@cache
def _import(file: Path, source: bytes) -> ModuleType:
    module = sys.modules[f"user_{file.stem}"] = ModuleType(f"user_{file.stem}")  # dataclasses look it up
    module.__file__ = str(file)
    sys.path.append(str(file.parent))
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{explain(error, file)}. Fix that file.") from None
    return module


def explain(error: BaseException, file: Path) -> str:
    """The error, after the last line of `file` that led to it."""
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
    ]
    if isinstance(error, SyntaxError) and error.filename == str(file):
        return f"{file}, line {error.lineno}: SyntaxError: {error.msg}"
    return f"{file}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"
