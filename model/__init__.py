"""Loading, running and saving a model. These names stay the same in every release."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pocketmind.errors import InputError
    from pocketmind.model.config import LMConfig
    from pocketmind.model.generation.sampling import Sampling
    from pocketmind.model.generation.texts import generate, respond
    from pocketmind.model.loading import load_model
    from pocketmind.model.store.saving import save_model
    from pocketmind.model.transformer import Transformer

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
    "InputError": "pocketmind.errors",
    "LMConfig": "pocketmind.model.config",
    "Sampling": "pocketmind.model.generation.sampling",
    "Transformer": "pocketmind.model.transformer",
    "generate": "pocketmind.model.generation.texts",
    "load_model": "pocketmind.model.loading",
    "respond": "pocketmind.model.generation.texts",
    "save_model": "pocketmind.model.store.saving",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that a command's --help never waits for torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
