"""Saving and loading nested tensors safely, with a checksum, since torch notices no flipped bit."""

import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pocketmind.errors import DamagedFile, InputError
from pocketmind.files import atomic_write


def checksum(value: object) -> str:
    """A hash of tensors and plain values, in dicts and lists at any depth."""
    digest = hashlib.sha256()

    def add(item: object) -> None:
        if isinstance(item, torch.Tensor):
            digest.update(f"{item.dtype}{list(item.shape)}".encode())
            digest.update(item.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(item, Mapping):
            add(sorted(item.items(), key=lambda pair: str(pair[0])))
        elif isinstance(item, list | tuple):
            digest.update(f"[{len(item)}".encode())
            for element in item:
                add(element)
        elif type(item) not in (str, int, float, bool, type(None)):
            # torch would save a numpy scalar or a Path, and refuse it only when the run must resume.
            raise TypeError(f"{type(item)} cannot be stored, because it could not be loaded safely")
        else:
            digest.update(f"{item!a},".encode())  # repr() of rare characters differs between Pythons

    add(value)
    return digest.hexdigest()


def save_tensors(value: object, path: Path) -> None:
    with atomic_write(path) as file:
        torch.save(value, file)


def load_tensors(path: Path) -> Any:
    """Read a torch file without ever running code from it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises nearly anything, depending on where it is hit
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise
        if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
            raise InputError(f"Cannot open {path}: {error.strerror}.") from error
        with path.open("rb") as file:
            pointer = file.read(24).startswith(b"version https://git-lfs")
        if pointer:
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from error
        raise DamagedFile(
            f"{path} is cut short, damaged, or holds more than tensors. Copy or download it again, or rerun "
            "the command that trained it, which writes it anew from the run's checkpoint."
        ) from error


def check_version(path: Path, found: object, known: int) -> None:
    if not isinstance(found, int) or found > known:
        raise InputError(
            f"{path} has format version {found}; this PocketMind reads up to {known}. Update it."
        )
