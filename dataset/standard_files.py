"""MiniMind's two standard data files: their names in both generations, and the length that suits them."""

from collections.abc import Sequence
from pathlib import Path

PRETRAIN_FILE = "pretrain_t2t_mini.jsonl"
SFT_FILE = "sft_t2t_mini.jsonl"

_OLDER_FILES = {PRETRAIN_FILE: "pretrain_hq.jsonl", SFT_FILE: "sft_mini_512.jsonl"}
_FILES_WITH_TOOLS = (SFT_FILE, "sft_t2t.jsonl")
# Tool schemas come before the first answer, so a row that is cut among them teaches nothing and is dropped.
# They are JSON, which a tokenizer trained on mostly Chinese text spells at length. With two such tokenizers,
# a row with one call took 380 to 490 tokens with one schema, 710 to 900 with three, and 1,190 to 1,490 with
# all six of MiniMind's tools; 900 characters of reasoning and answer took 760. Samples are packed without
# padding, so short rows pay nothing for the room.
_LENGTH_WITH_TOOLS = 1536


def default_file(folder: Path, name: str) -> Path:
    """The older generation's file wins if it is there, so that a run begun on it keeps its data."""
    older = folder / _OLDER_FILES.get(name, name)
    return older if older.exists() else folder / name


def advised_length(paths: Sequence[str]) -> int | None:
    """The --max_seq_len for this data when the user gives none. None keeps the stage's own default."""
    return _LENGTH_WITH_TOOLS if any(Path(path).name in _FILES_WITH_TOOLS for path in paths) else None
