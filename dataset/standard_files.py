"""MiniMind's two standard data files, by their names in both generations."""

from pathlib import Path

PRETRAIN_FILE = "pretrain_t2t_mini.jsonl"
SFT_FILE = "sft_t2t_mini.jsonl"

_OLDER_FILES = {PRETRAIN_FILE: "pretrain_hq.jsonl", SFT_FILE: "sft_mini_512.jsonl"}


def default_file(folder: Path, name: str) -> Path:
    """The older generation's file wins if it is there, so that a run begun on it keeps its data."""
    older = folder / _OLDER_FILES.get(name, name)
    return older if older.exists() else folder / name
