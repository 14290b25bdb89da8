"""Being told to stop."""

import signal
import threading
from types import FrameType
from typing import Any


class StopRequest:
    """Inside `with`, SIGTERM, SIGHUP and Ctrl-C only take note, so that the step can finish and be saved."""

    def __init__(self) -> None:
        self.received = 0
        self.agreed = 0  # the signal that all the processes have agreed to stop for
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        for name in (
            ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
        ):
            number = getattr(signal, name, None)
            if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: it was not Python's

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C will not wait; the last checkpoint stands
        self.received = number
