"""What every command shares: where files go by default, flag types, messages and exit codes."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from pocketmind.console import say
from pocketmind.errors import InputError, RunError, Stopped, first_line, is_out_of_memory, nearest
from pocketmind.host_memory import spare_address_space

ROOT = Path(__file__).resolve().parents[2]
DTYPES = ("auto", "float32", "bfloat16", "float16")


def in_checkout() -> bool:
    """Whether the program that runs is a script in a checkout, and not `pocketmind` or a notebook."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    is_inside = script is not None and Path(script).resolve().is_relative_to(ROOT)
    return is_inside and (ROOT / "pyproject.toml").exists() and not os.environ.get("POCKETMIND_INSTALLED")


def home() -> Path:
    """The folder that holds out/ and dataset/."""
    return ROOT if in_checkout() else Path.cwd()


def switch(value: object) -> bool:
    """Read a switch as either generation of MiniMind spells it: 0, 1, True or False."""
    word = str(value).lower()
    if word not in ("0", "1", "true", "false"):
        raise argparse.ArgumentTypeError(f"expected 0, 1, True or False, not {value!r}")
    return word in ("1", "true")


class _Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        return action.help if action.default is None else super()._get_help_string(action)


class Parser(argparse.ArgumentParser):
    """An argument parser that shows defaults, and answers a mistake with one line."""

    def __init__(self, description: str | None = None, help_flag: str = "--help", **options: Any) -> None:
        self.help_flag = help_flag
        super().__init__(
            description=description, **{"formatter_class": _Help, "allow_abbrev": False, **options}
        )

    def add_switch(self, *flags: str, help: str, default: bool | None = False) -> None:
        self.add_argument(
            *flags, type=switch, nargs="?", const=True, default=default, metavar="0|1", help=help
        )

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: "):
            message += "." + nearest(message.split()[2].split("=")[0], self._option_string_actions)
        raise InputError(f"{message} ({self.help_flag} lists the flags)")


def run_command(main: Callable[[], object]) -> NoReturn:
    """Run an entry script's `main`, and turn expected failures into a message and an exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A GBK console cannot show every character. A pipe or a file must lose none.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    # Importing torch makes so many objects that the collector would spend seconds walking them again and
    # again, and once more at exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    spare_address_space()
    try:
        main()
        sys.exit(0)
    except (InputError, RunError) as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.signal if isinstance(stop, Stopped) else signal.SIGINT))
    except BrokenPipeError:  # whoever read our output has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (MemoryError, RuntimeError, ImportError, OSError) as error:
        if not is_out_of_memory(error) and "failed to map segment" not in str(error):  # of a library
            raise
        say(
            f"error: {first_line(error)}. The usual cause is too little memory, or a low `ulimit -v`. "
            "Loading torch alone needs about 700 MB of that, a tiny run 1,100 MB, and CUDA several GB."
        )
        sys.exit(1)
