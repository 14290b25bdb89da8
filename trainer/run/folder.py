"""A run's folder: its lock, and its last two checkpoints, each written whole or not at all."""

import glob
import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pocketmind.console import say
from pocketmind.errors import DamagedFile, InputError
from pocketmind.files import move_into_place, remove_partial_writes
from pocketmind.model.store.weights import Weights, checkpoint_state, read_description, stored_base
from pocketmind.storage import checksum, load_tensors, save_tensors
from pocketmind.trainer.cli.weight_flags import KEPT, unfinished_state
from pocketmind.trainer.distributed.processes import Processes
from pocketmind.trainer.run.stored import CHECKPOINT_VERSION, upgrade


class RunFolder:
    def __init__(self, out_dir: Path, name: str) -> None:
        self.name = name
        self.path = out_dir / name
        self.weights_path = out_dir / f"{name}.pth"
        self.best_path = self.path / "best.pth"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies, so a killed run never leaves a stale one."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0.2)  # a report that is being drawn holds it for a moment
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or give this one its own "
                "--save_weight or --out_dir."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Give another --out_dir."
            ) from error
        try:
            remove_partial_writes(self.weights_path)
            for partial in self.path.glob(".*.partial"):
                partial.unlink()
            yield
        finally:
            lock.release()

    def set_weights_aside(self) -> None:
        """Before a run writes others in their place. Those of a run that did not finish go with that run."""
        try:
            about = read_description(load_tensors(self.weights_path), self.weights_path)
            is_finished = not (about and unfinished_state(about["origin"], self.weights_path))
        except InputError:  # it cannot be read, so it is not ours to judge
            is_finished = self.weights_path.exists()
        kept = self.weights_path.with_name(KEPT)
        number = next(n for n in count(1) if not any(kept.glob(f"{glob.escape(self.name)}.{n}.*")))
        for path, suffix in ((self.best_path, "best.pth"), (self.weights_path, "pth")):
            if is_finished and path.exists():
                kept.mkdir(exist_ok=True)
                move_into_place(path, aside := kept / f"{self.name}.{number}.{suffix}")
                say(f"{path} is kept as {aside}.")
            path.unlink(missing_ok=True)

    def keep_base(self, base: Weights | None, identity: str | None) -> None:
        """A LoRA run's frozen weights are stored once, beside its checkpoints."""
        path = stored_base(self.path, identity)
        for other in {*self.path.glob("base_*.pth")} - {path}:
            other.unlink()
        if base and not path.exists():
            base.save(path)

    def forget_earlier_run(self) -> None:
        """What a new run would not at once replace."""
        for name in ("events.jsonl", "report.html", "samples.html", "status.json"):
            with suppress(OSError):
                (self.path / name).unlink()

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        named = (
            path for path in self.path.glob("checkpoint_*.pt") if re.fullmatch(r"checkpoint_\d+", path.stem)
        )
        return sorted(named, key=lambda path: -int(path.stem.partition("_")[2]))

    def load(self, older: bool = False) -> dict[str, Any] | None:
        """The newest checkpoint that is intact, or else the `older` one. None if the run has none."""
        paths = self.checkpoints()[:: -1 if older else 1]
        for path in paths:
            try:
                content = load_tensors(path)
                return upgrade(checkpoint_state(content, path), content["format_version"])
            except DamagedFile:
                say(f"Warning: {path} is damaged. Trying the checkpoint before it.")
        if paths:
            raise DamagedFile(
                f"Every checkpoint in {self.path} is damaged. Copy the folder again, start a new run from "
                f"--from_weight {self.weights_path} with another --save_weight, or use --restart."
            )
        return None

    def save(self, state: dict[str, Any], step: int) -> None:
        """Keep this one, and while the run goes on, the one before.

        Any later one is of a run being replaced, or is damaged.
        """
        path = self.path / f"checkpoint_{step:07d}.pt"
        digest = checksum([CHECKPOINT_VERSION, state])
        save_tensors({"format_version": CHECKPOINT_VERSION, "checksum": digest, "state": state}, path)
        paths = self.checkpoints()
        place = paths.index(path)
        for old in paths[:place] + paths[place + (1 if state["progress"]["finished"] else 2) :]:
            with suppress(PermissionError):  # open elsewhere, on Windows; the next save tries again
                old.unlink()


class Saver:
    """Writes weights and checkpoints from a thread, so that a GPU trains on meanwhile."""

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
