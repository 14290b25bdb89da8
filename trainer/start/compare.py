"""Finding the run that a command names, and telling whether it is still the same run."""

import re
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pocketmind.console import say
from pocketmind.dataset.mixing import Samples
from pocketmind.errors import InputError
from pocketmind.model.config import LMConfig
from pocketmind.model.lora import is_adapter
from pocketmind.model.weights import Weights
from pocketmind.trainer.cli.weight_flags import check_shape, find_weights, weight_name
from pocketmind.trainer.config import LENGTH_SETTINGS, RESULT_SETTINGS, SHAPE, TrainConfig, result_settings
from pocketmind.trainer.recipes import DERIVED
from pocketmind.trainer.run.folder import RunFolder
from pocketmind.trainer.start import inputs
from pocketmind.trainer.start.from_adapter import find_base, start_from_adapter

_CONTENTS = {
    "tokenizer": "the tokenizer",
    "data": "the training data (--data_path)",
    "validation": "the held-out data (--val_path)",
    "base": "the starting weights (--from_weight)",
    "adapter": "the starting adapter (--from_weight)",
    "teacher": "the teacher (--from_teacher_weight)",
}


def run_identity(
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


def chosen_settings(config: TrainConfig) -> list[str]:
    """The keys of the identity that the user chose."""
    return sorted(
        RESULT_SETTINGS.get(name, name) for name in config.given if name in {*RESULT_SETTINGS, *SHAPE}
    )


def with_stored_settings(config: TrainConfig, stored: dict[str, Any]) -> TrainConfig:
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


def with_stored_shape(shape: LMConfig, config: TrainConfig, stored: dict[str, Any]) -> LMConfig:
    """The same for a new model's shape, whatever its preset means today."""
    if inputs.has_base(config) or config.preset != stored["preset"]:
        return shape
    chosen = {*config.shape, *stored["given"], "vocab_size"}
    identity = stored["identity"]
    return replace(
        shape, **{name: identity[name] for name in SHAPE if name in identity and name not in chosen}
    )


def differences(stored: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Each key that has changed, and how, in words."""
    # A step's samples may be spread over other batches, or other processes, than they were.
    per_process = [run["batch_size"] * run["accumulation_steps"] for run in (stored, now)]
    same_step = per_process[0] == per_process[1] or stored["step_size"] == now["step_size"]
    free = {"step_size", *(("batch_size", "accumulation_steps") if same_step else ())}
    if stored["max_steps"] and now["max_steps"]:
        free.add("epochs")
    changed = [name for name in stored if name not in free and stored[name] != now.get(name)]
    if "tokenizer" in changed:  # which changes every token, though the files may be the same
        changed = [name for name in changed if name not in ("data", "validation")]
    return {
        name: _CONTENTS.get(name) or f"{name} (was {stored[name]}, now {now.get(name)})" for name in changed
    }


def refuse_changed_run(folder: RunFolder, changes: dict[str, str]) -> InputError:
    way_back = f"use the data and settings that it had (--config {folder.path / 'config.yaml'})"
    if changes.keys() <= {*LENGTH_SETTINGS}:
        way_back = f"add --extend if this is a larger total, or else {way_back}"
    elif list(changes) in (["base"], ["adapter"]):
        way_back = "restore the file that it started from, or move the new one away"
    return InputError(
        f"{folder.path} holds a run that differs from this command in {', '.join(changes.values())}. "
        f"Nothing was changed. To go on with it, {way_back}. To keep it and train another, give a new "
        "--save_weight or --out_dir. To discard it, add --restart."
    )


def find_start(config: TrainConfig, held: ExitStack) -> tuple[RunFolder, inputs.Start, dict[str, Any] | None]:
    """The run's folder, locked for as long as `held`; the model to start from; and any checkpoint."""
    assert config.save_weight is not None
    out_dir, start, paths, missing = inputs.out_dir(config), None, [], None
    if inputs.has_base(config):
        try:
            paths = [find_weights(config.from_weight, out_dir, inputs.expected_shape(config))]
            paths += [find_base(config, paths[0])] if is_adapter(paths[0]) else []
        except InputError as error:
            # A checkpoint holds the whole model, so a run copied elsewhere resumes without its base.
            pattern = re.escape(config.save_weight) + r"_\d+(_moe)?"
            names = {path.parent.name for path in out_dir.glob("*/checkpoint_*.pt")}
            runs = [name for name in names if re.fullmatch(pattern, name)]
            if config.restart or len(runs) != 1:
                raise
            name, missing = runs[0], error
        else:
            start = _read_start(config, *paths)
            name = weight_name(config.save_weight, start.weights.config)
    else:
        name = weight_name(config.save_weight, inputs.new_shape(config))

    folder = RunFolder(out_dir, name)
    for path in paths:
        if path.resolve() == folder.weights_path.resolve() or path.resolve().parent == folder.path.resolve():
            raise InputError(
                f"This run would overwrite {path}, which it starts from. Give a new --save_weight. "
                "To train the same run for longer, leave --from_weight as it was, and add --extend."
            )
    if config.extend and not folder.checkpoints():
        raise InputError(
            f"There is no run to extend in {folder.path}. Give the flags that it began with, or leave "
            "--extend out to start one."
        )
    held.enter_context(folder.locked())
    stored = None if config.restart else folder.load()
    if not stored and not config.restart and folder.weights_path.exists():
        raise InputError(
            f"{folder.weights_path} exists, and there is no checkpoint of its run to resume. To keep it, "
            "give a new --save_weight or --out_dir. To replace it, add --restart."
        )
    if start:
        return folder, start, stored
    resumed = Weights.from_description({}, stored["model"]) if stored else None
    if stored and resumed and missing:
        if resumed.origin["from_weight"] != Path(config.from_weight).name:
            raise missing
        say(f"{config.from_weight} or its base is not here, and is not needed: the checkpoint has it all.")
        check_shape(folder.path, resumed.config, inputs.expected_shape(config))
        identity = stored["identity"]
        return folder, inputs.Start(resumed, identity["base"], adapter_hash=identity["adapter"]), stored
    known = resumed.tokenizer if stored and resumed and stored["progress"]["step"] else None
    return folder, inputs.Start(inputs.blank_weights(config, known)), stored


def _read_start(config: TrainConfig, path: Path, base_of_adapter: Path | None = None) -> inputs.Start:
    if base_of_adapter:
        start = start_from_adapter(config, path, base_of_adapter)
    else:
        base = inputs.read_base(config, path)
        start = inputs.Start(base, base.identity)
    start.weights.config = inputs.with_changed_settings(start.weights.config, config)
    return start
