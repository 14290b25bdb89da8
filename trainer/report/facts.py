"""facts.json: what a comparison must know of a run, and its config.yaml does not say."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from pocketmind.files import atomic_write

_VERSION = 1


@dataclass(frozen=True)
class Facts:
    """Older runs have no such file, and get these defaults."""

    parameters: int | None = None
    given: list[str] | None = None  # the settings that the user chose
    # The rest are hashes.
    code: list[str] = field(default_factory=list)  # several, if it was resumed after an edit
    tokenizer: str | None = None
    inputs: str | None = None  # the training data, the starting weights and the teacher
    held_out: str | None = None  # the text that it is scored on, and in RL the reward

    def save(self, folder: Path) -> None:
        with atomic_write(folder / "facts.json") as file:
            file.write(json.dumps({"format_version": _VERSION, **asdict(self)}).encode())


def read_facts(folder: Path) -> Facts:
    try:
        content = json.loads((folder / "facts.json").read_bytes())
        return Facts(**{f.name: content[f.name] for f in fields(Facts) if f.name in content})
    except (OSError, ValueError, TypeError):
        return Facts()
