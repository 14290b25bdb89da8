"""A run's folder: its lock, and its last two checkpoints, each written whole or not at all."""

import glob
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pocketmind.console import say
from pocketmind.errors import DamagedFile, InputError
from pocketmind.files import discard, move_into_place, remove_partial_writes
from pocketmind.model.store.weights import Weights, checkpoint_state, read_description, stored_base
from pocketmind.storage import checksum, load_tensors, save_tensors
from pocketmind.trainer.cli.weight_flags import KEPT
from pocketmind.trainer.config import LENGTH_SETTINGS
from pocketmind.trainer.distributed.processes import Processes
from pocketmind.trainer.report.status import checkpoints_in
from pocketmind.trainer.run.stored import CHECKPOINT_VERSION, upgrade


class RunFolder:
    def __init__(self, out_dir: Path, name: str) -> None:
        self.name = name
        self.path = out_dir / name
        self.weights_path = out_dir / f"{name}.pth"
        self.best_path = self.path / "best.pth"
        self._written: dict[Path, int] = {}  # the times of the files that it need not read to know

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

    def set_aside(self, *paths: Path) -> None:
        """Move weights to kept/, under one number."""
        kept = self.weights_path.with_name(KEPT)
        number = next(n for n in count(1) if not any(kept.glob(f"{glob.escape(self.name)}.{n}.*")))
        for path in filter(Path.exists, paths):
            aside = kept / f"{self.name}.{number}.{'pth' if path == self.weights_path else path.name}"
            kept.mkdir(exist_ok=True)
            move_into_place(path, aside)
            say(f"{path} is kept as {aside}.")

    def read_own(self, path: Path, identity: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        """A file's tensors and origin, if this run wrote it, perhaps before an --extend."""
        with suppress(InputError):
            origin = (read_description(tensors := load_tensors(path), path) or {}).get("origin", {})
            theirs = origin.get("record", {}).get("identity", {})
            if theirs and all(
                theirs.get(key) == identity[key] for key in identity.keys() - {*LENGTH_SETTINGS}
            ):
                return tensors, origin
        return None

    def keep_unless_own(self, path: Path, state: dict[str, Any]) -> None:
        """A run may write over its own unfinished weights, or repeat a write. Any other file is kept."""
        if path.exists() and self._written.get(path) != path.stat().st_mtime_ns:
            origin = (self.read_own(path, state["identity"]) or (None, {}))[1]
            if origin.get("ending") != "unfinished" and origin != state["model"]["origin"]:
                self.set_aside(path)

    @contextmanager
    def replacing(self, path: Path, state: dict[str, Any]) -> Iterator[None]:
        self.keep_unless_own(path, state)
        yield
        self._written[path] = path.stat().st_mtime_ns

    def keep_base(self, base: Weights | None, identity: str | None) -> None:
        """A LoRA run's frozen weights are stored once, beside its checkpoints."""
        path = stored_base(self.path, identity)
        self.set_aside(*{*self.path.glob("base_*.pth")} - {path})
        if base and not path.exists():
            base.save(path)

    def forget_earlier_run(self) -> None:
        """What a new run would not at once replace."""
        for name in ("events.jsonl", "report.html", "samples.html", "status.json"):
            with suppress(OSError):
                (self.path / name).unlink()

    def checkpoints(self) -> list[Path]:
        return checkpoints_in(self.path)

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
                discard(old)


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
