"""The weight file: MiniMind's plain state dict, which describes itself in its `_metadata`."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from pocketmind.errors import DamagedFile, InputError
from pocketmind.hub_paths import hub_model
from pocketmind.model.chat import ChatFormat
from pocketmind.model.config import LMConfig
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.storage import check_version, checksum, save_tensors

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FORMAT_VERSIONS = {"model": 1, "adapter": 2, "checkpoint": 5}


@dataclass
class Weights:
    """All that a file says about a model, whichever format it came from."""

    tensors: dict[str, Tensor]  # by MiniMind's key names, lm_head.weight included even when tied
    config: LMConfig
    tokenizer: Tokenizer
    chat_format: ChatFormat
    is_chat: bool  # False for a pretrained model, which only continues text
    origin: dict[str, Any] = field(default_factory=dict)  # the run that made it, in plain values
    behaviour: dict[str, Any] | None = None  # what the code that trained it computed: see behaviour.py

    @cached_property
    def identity(self) -> str:
        """A hash of the tensors alone. An adapter records its base's."""
        return checksum(self.tensors)

    def describe(self) -> dict[str, Any]:
        """Everything but the tensors, in plain values. The keys are a stored format: never rename one."""
        return {
            "config": asdict(self.config),
            "tokenizer": self.tokenizer.json,
            "markers": [self.tokenizer.start_token, self.tokenizer.end_token],
            "chat_format": {
                "default_system": self.chat_format.default_system,
                "think_block": self.chat_format.think_block,
            },
            "is_chat": self.is_chat,
            "origin": self.origin,
            "behaviour": self.behaviour,
        }

    @classmethod
    def from_description(cls, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> "Weights":
        start, end = about["markers"]
        return cls(
            dict(tensors),
            config_of(about["config"]),
            Tokenizer(about["tokenizer"], start_token=start, end_token=end),
            ChatFormat(about["chat_format"]["default_system"], about["chat_format"]["think_block"]),
            about["is_chat"],
            about["origin"],
            about.get("behaviour"),
        )

    def save(self, path: Path) -> None:
        save_described(self.tensors, {"kind": "model", **self.describe()}, path)


def config_of(settings: Mapping[str, Any]) -> LMConfig:
    if unknown := settings.keys() - asdict(LMConfig()):
        raise InputError(
            f"These weights have the setting {min(unknown)}, which LMConfig in model/config.py lacks. "
            "Open them with the code that trained them."
        )
    return LMConfig(**settings)


def save_described(tensors: Mapping[str, Tensor], about: Mapping[str, Any], path: Path) -> None:
    """`_metadata` is an attribute, not a key, so a strict `load_state_dict` elsewhere is undisturbed."""
    about = {"format_version": FORMAT_VERSIONS[about["kind"]], **about}
    state = OrderedDict(tensors)
    state._metadata = {"pocketmind": {**about, "checksum": checksum([tensors, about])}}  # type: ignore[attr-defined]
    save_tensors(state, path)


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, Mapping) and content.keys() >= {"format_version", "checksum", "state"}


def checkpoint_state(content: Any, path: Path) -> dict[str, Any]:
    """What a loaded checkpoint holds, once its checksum does. trainer/run/stored.py lists the keys."""
    try:
        intact = content["checksum"] == checksum([content["format_version"], content["state"]])
    except (KeyError, TypeError, IndexError):
        intact = False
    if not intact:
        raise DamagedFile(f"{path} is damaged: its checksum does not match. Use the checkpoint before it.")
    check_version(path, content["format_version"], FORMAT_VERSIONS["checkpoint"])
    state: dict[str, Any] = content["state"]
    return state


def stored_base(run_folder: Path, identity: str | None) -> Path:
    """Where a LoRA run keeps the frozen weights that its checkpoints leave out."""
    return run_folder / f"base_{(identity or '')[:8]}.pth"


def base_of_run(run_folder: Path, identity: str | None, origin: Mapping[str, Any]) -> Path:
    """That copy. A base from Hugging Face has none, and is fetched by its revision."""
    copy = stored_base(run_folder, identity)
    return hub_model(origin["hub_base"]) if "hub_base" in origin and not copy.exists() else copy


def read_description(state: Any, path: Path) -> dict[str, Any] | None:
    """What a loaded file says of itself, once its checksum holds. None for a bare state dict."""
    if not isinstance(state, Mapping) or not state or not all(isinstance(t, Tensor) for t in state.values()):
        raise InputError(f"{path} is not a weight file. Pass a file such as out/full_sft_512.pth.")
    about = dict(getattr(state, "_metadata", {}).get("pocketmind", {}))
    if not about:
        return None
    check_version(path, about.get("format_version"), FORMAT_VERSIONS.get(about.get("kind", ""), 1))
    if about.pop("checksum", None) != checksum([state, about]):
        raise DamagedFile(
            f"{path} is damaged: its checksum does not match. Copy it again, or rerun the command that "
            "trained it, which writes it anew from the run's checkpoint."
        )
    return about
