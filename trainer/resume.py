"""What makes a run the same run, and what to say when a command no longer matches it."""

from dataclasses import asdict, replace
from typing import Any

from model.errors import InputError
from model.weights import Weights
from trainer.checkpoints import RunFolder
from trainer.config import TrainConfig, result_settings
from trainer.inputs import Data
from trainer.recipes import DERIVED

_CONTENTS = {
    "tokenizer": "the tokenizer",
    "data": "the training data (--data_path)",
    "validation": "the held-out data (--val_path)",
    "base": "the starting weights (--from_weight)",
    "teacher": "the teacher (--from_teacher_weight)",
}


def run_identity(
    config: TrainConfig, start: Weights, data: Data, base: str | None, teacher: Weights | None, processes: int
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
    return InputError(
        f"{folder.path} holds a run that differs from this command in {', '.join(changes)}. Nothing was "
        f"changed. To go on with it, use its settings (--config {folder.path / 'config.yaml'}). To keep it "
        "and train another, give a new --save_weight or --out_dir. To discard it, add --restart."
    )
