"""MiniMind's standard data files, and the files that were the defaults before them."""

from pathlib import Path

PRETRAIN_FILE = "pretrain_t2t_mini.jsonl"
SFT_FILE = "sft_t2t_mini.jsonl"
LORA_FILE = "lora_medical.jsonl"

_OLDER_FILES = {
    PRETRAIN_FILE: "pretrain_hq.jsonl",
    SFT_FILE: "sft_mini_512.jsonl",
    LORA_FILE: "lora_identity.jsonl",
}


def default_file(folder: Path, name: str) -> Path:
    """The older default wins if it is there, so that a run begun on it keeps its data."""
    older = folder / _OLDER_FILES.get(name, name)
    return older if older.exists() else folder / name
