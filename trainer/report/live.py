"""Keeping status.json and report.html up to date while a run goes, from a thread beside it."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pocketmind.console import say
from pocketmind.trainer.report.page import write_report
from pocketmind.trainer.report.status import Status

_PAUSE = 10.0  # seconds between pages; longer if drawing them would take over 1% of the time


class LiveReport:
    def __init__(self, folder: Path, status: Callable[[], Status]) -> None:
        self._folder, self._status, self._warned = folder, status, False
        self._ended = threading.Event()
        self._write(status())
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def end(self, state: str, error: str | None = None) -> None:
        self._ended.set()
        self._thread.join()
        self._write(replace(self._status(), state=state, error=error, seconds_left=None))

    def _keep_writing(self) -> None:
        pause = _PAUSE / 4
        while not self._ended.wait(pause):
            start = time.thread_time()
            self._write(replace(self._status(), stale_after_s=max(60.0, 4 * pause)))
            pause = max(_PAUSE, 100 * (time.thread_time() - start))

    def _write(self, status: Status) -> None:
        try:
            status.save(self._folder)
            write_report([self._folder], self._folder / "report.html")
        except Exception as error:  # whatever is wrong there, the run matters more
            if not self._warned:
                say(f"Warning: report.html was not updated ({error.__cause__ or error}). Training goes on.")
            self._warned = True
