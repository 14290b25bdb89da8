"""`pocketmind.train`. The training scripts call it too."""

import json
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pocketmind.console import say_once
from pocketmind.errors import InputError, RunError, nearest
from pocketmind.trainer.cli.flags import make_config, parse_flags
from pocketmind.trainer.stage import Stage, stages


@dataclass(frozen=True)
class Result:
    weights: Path
    folder: Path  # of its checkpoints, metrics and report
    state: str  # as in status.json
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl


def train(stage: str | Stage, **settings: Any) -> Result:
    """Run a stage, or resume it, as its command does. The settings are that command's flags.

    Bad input raises InputError, and a failed run RunError. Ctrl-C saves, and then raises KeyboardInterrupt.
    """
    if not isinstance(stage, Stage):
        if stage not in (known := stages()):
            raise InputError(f"The stages are {', '.join(known)}; not {stage!r}.{nearest(str(stage), known)}")
        stage = known[stage]
    config = stage.named(make_config(stage, settings))

    import torch

    from pocketmind.allocator import release_everything
    from pocketmind.trainer import loop

    try:
        with torch.random.fork_rng(devices=[]):  # the run seeds torch, and the caller's draws go on as before
            folder = loop.train(stage, config)
    except (InputError, RunError, KeyboardInterrupt) as error:
        _forget_variables(error)
        raise
    finally:
        release_everything()
        say_once.cache_clear()
    log = folder.path / "metrics.jsonl"  # under torchrun, only the main process's machine has it
    lines = log.read_bytes().splitlines() if log.exists() else []
    return Result(folder.weights_path, folder.path, "finished", [json.loads(line) for line in lines])


def command_of(stage: Stage, description: str | None) -> Callable[..., Result]:
    """A training script's `main`: `train`, with the command line for its settings."""

    def main(argv: Sequence[str] | None = None) -> Result:
        return train(stage, **parse_flags(stage, description, argv))

    return main


def _forget_variables(error: BaseException | None) -> None:
    """A notebook keeps the last exception, whose frames would keep the model in memory."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
