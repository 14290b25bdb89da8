"""Talking to whoever runs a command."""

import sys
from functools import cache


def say(message: str) -> None:
    """Progress and warnings go to stderr, so that stdout holds only a command's result."""
    print(message, file=sys.stderr, flush=True)


say_once = cache(say)
