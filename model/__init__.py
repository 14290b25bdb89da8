"""PocketMind as a library. These names stay the same in every release; all else is internal."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .config import LMConfig
    from .errors import InputError
    from .generation.sampling import Sampling
    from .generation.texts import generate, respond
    from .loading import load_model
    from .saving import save_model
    from .transformer import Transformer

__all__ = [
    "InputError",
    "LMConfig",
    "Sampling",
    "Transformer",
    "generate",
    "load_model",
    "respond",
    "save_model",
]

_MODULES = {
    "InputError": "errors",
    "LMConfig": "config",
    "Sampling": "generation.sampling",
    "Transformer": "transformer",
    "generate": "generation.texts",
    "load_model": "loading",
    "respond": "generation.texts",
    "save_model": "saving",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that a command's --help never waits for torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
