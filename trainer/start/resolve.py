"""Resolve: flags, data and starting weights -> all that decides a run's result. It writes only caches."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from pocketmind.dataset.batches import FileSource
from pocketmind.dataset.mixed_source import MixedSource
from pocketmind.dataset.mixing import Mixture, Samples
from pocketmind.errors import InputError
from pocketmind.model.config import LMConfig
from pocketmind.model.weights import Weights
from pocketmind.trainer.config import LENGTH_SETTINGS, RESULT_SETTINGS, SHAPE, TrainConfig, result_settings
from pocketmind.trainer.recipes import DERIVED, derive_settings, with_gentle_lr
from pocketmind.trainer.speed.probe import tokens_in_time
from pocketmind.trainer.speed.processes import Processes
from pocketmind.trainer.stage import Stage
from pocketmind.trainer.start import inputs
from pocketmind.trainer.start.from_adapter import with_adapters_settings


@dataclass(frozen=True)
class Setup:
    """Nothing in it is left to derive."""

    stage: Stage
    config: TrainConfig
    start: inputs.Start
    teacher: Weights | None
    files: FileSource
    identity: dict[str, Any]  # what `compare` sets beside a checkpoint's
    token_limit: float  # about what --max_minutes leaves time for
    notes: list[str]  # on the settings that were chosen for the user

    @property
    def total_steps(self) -> int:
        return self.config.max_steps or self.config.epochs * self.files.steps_per_epoch


def resolve(
    stage: Stage,
    config: TrainConfig,
    start: inputs.Start,
    stored: dict[str, Any] | None,
    processes: Processes,
    dtype: torch.dtype,
) -> Setup:
    """With a `stored` checkpoint, what the user left open is as it was in that run."""
    config = with_adapters_settings(config, start)
    gentle = "learning_rate" not in config.given and inputs.came_from_elsewhere(start.weights.origin)
    asked = config = stage.settle(with_gentle_lr(config, stage) if gentle else config, start.weights)
    shape = start.weights.config
    if stored:
        config, shape = _with_stored_settings(config, stored), _with_stored_shape(shape, config, stored)

    data = inputs.read_data(stage, config, start.weights)
    fingerprints = [part.fingerprint for part in data]
    if any(other != fingerprints for other in processes.gather(fingerprints)):
        raise InputError("The machines of this run hold different data. Copy the same files to each.")
    shape = inputs.with_trained_length(replace(shape, dropout=config.dropout), data[0], not config.has_base)
    start = replace(start, weights=replace(start.weights, config=shape))
    teacher = inputs.read_teacher(config, start.weights)

    limit = _token_limit(config, shape, stored, processes, dtype)
    config = derive_settings(config, stage, shape, data[0].epoch_lengths, processes.count, limit)
    shuffle = stored["identity"]["shuffle"] if stored else inputs.shuffle_after(stage, config, start.weights)
    identity = _identity(config, start, data, teacher, processes.count, shuffle)
    step_size = (stored["identity"] if stored else identity)["step_size"]
    train, validation = data
    if isinstance(train, Mixture):
        files: FileSource = MixedSource(train, validation, step_size, config.seed, shuffle)
    else:
        files = FileSource(*data, step_size, config.seed, config.drop_last, config.curriculum, shuffle)
    return Setup(stage, config, start, teacher, files, identity, limit, _notes(asked, config, gentle))


def _token_limit(
    config: TrainConfig,
    shape: LMConfig,
    stored: dict[str, Any] | None,
    processes: Processes,
    dtype: torch.dtype,
) -> float:
    if config.max_gen_len or not config.max_minutes:  # how long the model's own replies will be is not known
        return math.inf
    if stored and stored["progress"]["step"]:
        speed: float = stored["progress"]["tokens"] / max(1e-9, stored["progress"]["elapsed"])
        return 60 * config.max_minutes * speed
    return tokens_in_time(config, shape, dtype, processes)


def _notes(asked: TrainConfig, config: TrainConfig, gentle: bool) -> list[str]:
    notes = []
    if kept := [
        name for name in RESULT_SETTINGS if getattr(asked, name) not in (None, getattr(config, name))
    ]:
        values = ", ".join(f"{name} {getattr(config, name)}" for name in kept)
        notes.append(f"This run keeps the settings that it began with: {values}.")
    if gentle and config.learning_rate == asked.learning_rate:
        notes.append(
            "These weights were first trained elsewhere, so the learning rate is a gentle "
            f"{asked.learning_rate:g}. --learning_rate overrides it."
        )
    return notes


def _identity(
    config: TrainConfig,
    start: inputs.Start,
    data: tuple[Samples, Samples],
    teacher: Weights | None,
    processes: int,
    shuffle: int,
) -> dict[str, Any]:
    """Everything that decides the result. Files count by their content, wherever they are."""
    assert config.batch_size and config.accumulation_steps
    return {
        **asdict(start.weights.config),
        **result_settings(config),
        "step_size": config.batch_size * config.accumulation_steps * processes,
        "shuffle": shuffle,
        "tokenizer": start.weights.tokenizer.fingerprint,
        "data": data[0].fingerprint,
        "validation": data[1].fingerprint if config.val_path else None,
        "base": start.base_hash,
        "adapter": start.adapter_hash,
        "teacher": teacher.identity if teacher else None,
    }


def _with_stored_settings(config: TrainConfig, stored: dict[str, Any]) -> TrainConfig:
    """What was left to a default or a recipe stays as it was, whatever they would give today.

    A flag that the run began with and this command lacks is a change, and is refused like any other.
    """
    kept = {}
    for name, key in RESULT_SETTINGS.items():
        to_derive = name in DERIVED and getattr(config, name) is None
        if config.extend and name in LENGTH_SETTINGS and config.given & {*LENGTH_SETTINGS}:
            continue
        if (
            key in stored["identity"]
            and name not in config.given
            and (to_derive or key not in stored["given"])
        ):
            kept[name] = stored["identity"][key]
    return replace(config, **kept)


def _with_stored_shape(shape: LMConfig, config: TrainConfig, stored: dict[str, Any]) -> LMConfig:
    """The same for a new model's shape, whatever its preset means today."""
    if config.has_base or config.preset != stored["preset"]:
        return shape
    chosen = {*config.shape, *stored["given"], "vocab_size"}
    identity = stored["identity"]
    return replace(
        shape, **{name: identity[name] for name in SHAPE if name in identity and name not in chosen}
    )
