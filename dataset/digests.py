"""The SHA-256 of files, remembered while they are untouched: hashing a gigabyte takes a second or more."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pocketmind.dataset.read.reader import unreadable
from pocketmind.errors import RunError
from pocketmind.files import atomic_write

_WORTH_WAITING_BYTES = 1 << 25  # a smaller file is hashed again sooner than the clock ticks


class FileStamp(NamedTuple):
    """What any write to a file changes, even one that puts its date back."""

    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, file: Path) -> "FileStamp":
        stat = file.stat()
        return cls(stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)

    @property
    def tick_s(self) -> float:
        """At least one step of the file system's clock. FAT counts in two seconds, most in milliseconds."""
        return 0.05 if self.mtime_ns % 10**9 else 2.0

    def is_settled(self) -> bool:
        """Until the clock has ticked, a second write would leave the stamp as it is."""
        return time.time() - max(self.mtime_ns, self.ctime_ns) / 1e9 > self.tick_s


def file_digests(files: Sequence[Path], notes_path: Path) -> list[str]:
    """Hash each file, unless `notes_path` says that it has the stamp that it had when last hashed."""
    notes: dict[str, str] = {}
    with suppress(OSError, ValueError, TypeError):
        notes = dict(json.loads(notes_path.read_text(encoding="utf-8")))
    known, digests = len(notes), []
    for file in files:
        stamp = FileStamp.of(file)
        key = f"{file.resolve()} {list(stamp)}"
        if key not in notes and stamp.size > _WORTH_WAITING_BYTES and not stamp.is_settled():
            time.sleep(stamp.tick_s)
        settled = stamp.is_settled()  # asked before hashing, so that a write during it shows in the stamp
        digests.append(notes.get(key) or _hash_file(file))
        if settled:
            notes[key] = digests[-1]
    if len(notes) > known:
        with suppress(RunError, OSError), atomic_write(notes_path) as out:  # the notes only save time
            out.write(json.dumps(notes).encode())
    return digests


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise unreadable(path, error) from error
    return digest.hexdigest()
