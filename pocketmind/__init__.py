"""PocketMind as a library: `train` is here, and a model's names are in `pocketmind.model`."""

from pathlib import Path

# An install has model/, dataset/, trainer/ and scripts/ in this folder. A checkout has them beside it.
_here = Path(__file__).resolve().parent
if not (_here / "model").is_dir():
    __path__.append(str(_here.parent))
