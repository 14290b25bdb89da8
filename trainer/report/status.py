"""status.json, how a run stands; and facts.json, what a comparison must know beside config.yaml.

Every key is on users' disks, and in their scripts: never rename one.
"""

import json
import re
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pocketmind.files import atomic_write

_VERSION = 1
_FACTS_VERSION = 1


@dataclass(frozen=True)
class Status:
    state: str  # running, stopped, finished, diverged or failed; a reader may also find it stale
    step: int
    total_steps: int
    tokens: int = 0
    elapsed_s: float = 0.0
    seconds_left: float | None = None
    error: str | None = None
    ending: str | None = None  # of a finished run: "steps", "time" or "patience"
    rollbacks: int | None = None
    outcome: dict[str, Any] | None = None  # as its weights have it. Older runs lack these three
    written_at: float = 0.0  # in Unix time
    stale_after_s: float = 60.0  # a running one that is silent for longer has been killed

    @classmethod
    def of(
        cls, progress: Mapping[str, Any], total: int, outcome: dict[str, Any], left: float | None = None
    ) -> "Status":
        status = cls("running", progress["step"], total, progress["tokens"], progress["elapsed"], left)
        return replace(status, ending=progress["ending"], rollbacks=progress["rollbacks"], outcome=outcome)

    def save(self, folder: Path) -> None:
        content = {"format_version": _VERSION, **asdict(replace(self, written_at=time.time()))}
        with atomic_write(folder / "status.json") as file:
            file.write(json.dumps(content).encode())


def read_status(folder: Path) -> Status | None:
    """None for a run from before there was such a file."""
    try:
        content = json.loads((folder / "status.json").read_bytes())
        status = Status(**{f.name: content[f.name] for f in fields(Status) if f.name in content})
    except (OSError, ValueError, TypeError):
        return None
    if status.state != "running" or not _is_deserted(folder):
        return status
    saved = map(_step_of, checkpoints_in(folder))  # this file is written only every few seconds
    return replace(status, state="stale", step=max([status.step, *saved]))


def checkpoints_in(folder: Path) -> list[Path]:
    """Newest first."""
    named = (path for path in folder.glob("checkpoint_*.pt") if re.fullmatch(r"checkpoint_\d+", path.stem))
    return sorted(named, key=_step_of, reverse=True)


def _step_of(path: Path) -> int:
    return int(path.stem.partition("_")[2])


def _is_deserted(folder: Path) -> bool:
    """A run holds its folder's lock for as long as it lives."""
    from filelock import FileLock, Timeout  # here, since the quick start imports this before it installs

    try:
        with FileLock(folder / ".lock", timeout=0):
            return True
    except (Timeout, OSError):
        return False


@dataclass(frozen=True)
class Facts:
    """Older runs have no such file, and get these defaults."""

    parameters: int | None = None
    given: list[str] | None = None  # the settings that the user chose
    own: str | None = None  # the names of the user's builder and objective
    stage: str | None = None
    step_size: int | None = None  # samples, over all processes
    # The rest are hashes.
    computes: str | None = None  # what those two compute
    code: list[str] = field(default_factory=list)  # several, if it was resumed after an edit
    tokenizer: str | None = None
    inputs: str | None = None  # the training data, the starting weights and the teacher
    held_out: str | None = None  # the text that it is scored on, and in RL the reward

    def save(self, folder: Path) -> None:
        known = {name: fact for name, fact in asdict(self).items() if fact is not None}
        with atomic_write(folder / "facts.json") as file:
            file.write(json.dumps({"format_version": _FACTS_VERSION, **known}).encode())


def read_facts(folder: Path) -> Facts:
    try:
        content = json.loads((folder / "facts.json").read_bytes())
        return Facts(**{f.name: content[f.name] for f in fields(Facts) if f.name in content})
    except (OSError, ValueError, TypeError):
        return Facts()
