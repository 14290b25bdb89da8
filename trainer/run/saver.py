"""Writing weights and checkpoints from a thread, so that a GPU trains on meanwhile."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from pocketmind.trainer.speed.processes import Processes


class Saver:
    def __init__(self, processes: Processes, best: tuple[float, int] = (math.inf, 0)) -> None:
        self.processes = processes
        self.best = best  # the held-out loss of the best weights so far, and their step
        self.saved_at = 0.0  # the last checkpoint's training time
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        self.wait()
        if self.processes.is_main:
            self._writing = self._thread.submit(write)
        if self.processes.device.type == "cpu":  # its tensors were not copied, to spare its memory
            self.wait()

    def wait(self) -> None:
        """A failed write is raised here, on every process."""
        writing, self._writing = self._writing, None
        self.processes.from_main(lambda: writing.result() if writing else None)

    def close(self) -> None:
        self._thread.shutdown()
