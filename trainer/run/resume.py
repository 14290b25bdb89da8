"""Finding the run that a command names, and telling whether it is still the same run."""

import re
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from model.console import say
from model.errors import InputError
from model.weights import Weights
from trainer.cli.weight_flags import check_shape, find_weights, shape_of, weight_name
from trainer.config import TrainConfig, result_settings
from trainer.recipes import DERIVED
from trainer.run import inputs
from trainer.run.checkpoints import RunFolder

_CONTENTS = {
    "tokenizer": "the tokenizer",
    "data": "the training data (--data_path)",
    "validation": "the held-out data (--val_path)",
    "base": "the starting weights (--from_weight)",
    "teacher": "the teacher (--from_teacher_weight)",
}


def run_identity(
    config: TrainConfig,
    start: Weights,
    data: inputs.Data,
    base: str | None,
    teacher: Weights | None,
    processes: int,
) -> dict[str, Any]:
    """Everything that decides the result. Files count by their content, wherever they are."""
    assert config.batch_size and config.accumulation_steps
    return {
        **asdict(start.config),
        **result_settings(config),
        "step_size": config.batch_size * config.accumulation_steps * processes,
        "tokenizer": start.tokenizer.fingerprint,
        "data": data.train.corpus.fingerprint,
        "validation": data.validation.corpus.fingerprint if config.val_path else None,
        "base": base,
        "teacher": teacher.identity if teacher else None,
    }


def with_stored_choices(config: TrainConfig, stored: dict[str, Any]) -> TrainConfig:
    """What the recipe derived at the start stays as it was, whatever it would derive today."""
    return replace(config, **{name: stored[name] for name in DERIVED if getattr(config, name) is None})


def differences(stored: dict[str, Any], now: dict[str, Any]) -> list[str]:
    # A step's samples may be spread over other batches, or other processes, than they were.
    per_process = [run["batch_size"] * run["accumulation_steps"] for run in (stored, now)]
    same_step = per_process[0] == per_process[1] or stored["step_size"] == now["step_size"]
    free = {"step_size", *(("batch_size", "accumulation_steps") if same_step else ())}
    if stored["max_steps"] and now["max_steps"]:
        free.add("epochs")
    changed = [name for name in stored if name not in free and stored[name] != now[name]]
    if "tokenizer" in changed:  # which changes every token, though the files may be the same
        changed = [name for name in changed if name not in ("data", "validation")]
    return [_CONTENTS.get(name) or f"{name} (was {stored[name]}, now {now[name]})" for name in changed]


def refuse_changed_run(folder: RunFolder, changes: list[str]) -> InputError:
    way_back = f"use the data and settings that it had (--config {folder.path / 'config.yaml'})"
    if changes == [_CONTENTS["base"]]:
        way_back = "restore the file that it started from, or move the new one away"
    return InputError(
        f"{folder.path} holds a run that differs from this command in {', '.join(changes)}. Nothing was "
        f"changed. To go on with it, {way_back}. To keep it and train another, give a new --save_weight "
        "or --out_dir. To discard it, add --restart."
    )


def find_start(
    config: TrainConfig, restart: bool, held: ExitStack
) -> tuple[RunFolder, Weights, str | None, dict[str, Any] | None]:
    """The run's folder, the model to start from and its hash, and the checkpoint to resume, if any."""
    assert config.save_weight is not None
    out_dir, base, path, missing = inputs.out_dir(config), None, None, None
    if inputs.has_base(config):
        try:
            path = find_weights(config.from_weight, out_dir, shape_of(config))
        except InputError as error:
            # A checkpoint holds the whole model, so a run copied elsewhere resumes without its base.
            pattern = re.escape(config.save_weight) + r"_\d+(_moe)?"
            runs = {
                p.parent.name
                for p in out_dir.glob("*/checkpoint_*.pt")
                if re.fullmatch(pattern, p.parent.name)
            }
            if restart or len(runs) != 1:
                raise
            name, missing = runs.pop(), error
        else:
            base = inputs.read_base(config, path)
            name = weight_name(config.save_weight, base.config)
    else:
        name = weight_name(config.save_weight, inputs.new_shape(config))

    folder = RunFolder(out_dir, name)
    if path and path.resolve() == folder.weights_path.resolve():
        raise InputError(f"This run would overwrite {path}, which it starts from. Give a new --save_weight.")
    held.enter_context(folder.locked())
    stored = None if restart else folder.load()
    if not stored and not restart and folder.weights_path.exists():
        raise InputError(
            f"{folder.weights_path} exists, and there is no checkpoint of its run to resume. To keep it, "
            "give a new --save_weight or --out_dir. To replace it, add --restart."
        )
    if base:
        return folder, base, base.identity, stored
    resumed = Weights.from_description({}, stored["model"]) if stored else None
    if stored and resumed and missing:
        if resumed.origin["from_weight"] != Path(config.from_weight).name:
            raise missing
        say(f"{config.from_weight} is not here, and is not needed: the run's checkpoint holds the model.")
        check_shape(folder.path, resumed.config, shape_of(config))
        return folder, resumed, stored["identity"]["base"], stored
    known = resumed.tokenizer if stored and resumed and stored["progress"]["step"] else None
    return folder, inputs.blank_weights(config, known), None, stored
