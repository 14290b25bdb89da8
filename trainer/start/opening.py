"""From a command's settings to a Run: resolve, compare, build. Only then is a file touched."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pocketmind.allocator import release_memory
from pocketmind.console import say
from pocketmind.errors import DamagedFile, InputError, RunError, is_out_of_memory
from pocketmind.files import atomic_write
from pocketmind.model.store.weights import read_description
from pocketmind.storage import load_tensors
from pocketmind.trainer.cli.flags import config_yaml
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.distributed.processes import Processes, join_processes
from pocketmind.trainer.report.metrics import LiveReport
from pocketmind.trainer.report.page import write_report
from pocketmind.trainer.report.status import Status, read_status
from pocketmind.trainer.run.checkpoints import (
    finish_best,
    keep_if_best,
    result_of,
    save_checkpoint,
    write_runs_weights,
)
from pocketmind.trainer.run.clock import STOPWATCH
from pocketmind.trainer.run.folder import RunFolder
from pocketmind.trainer.run.recovery import DivergedForGood
from pocketmind.trainer.run.state import Diverged, Run
from pocketmind.trainer.run.summary import how_it_went, status_now
from pocketmind.trainer.speed.execution import choose_dtype
from pocketmind.trainer.stage import Stage
from pocketmind.trainer.start import inputs
from pocketmind.trainer.start.announce import log_start
from pocketmind.trainer.start.auto_shape import with_auto_shape
from pocketmind.trainer.start.build import build
from pocketmind.trainer.start.compare import Verdict, compare
from pocketmind.trainer.start.locate import find_start
from pocketmind.trainer.start.resolve import resolve


@contextmanager
def open_run(stage: Stage, config: TrainConfig) -> Iterator[tuple[RunFolder, Run | None]]:
    """The folder, locked meanwhile, and a run that is ready for its next step, or None if it has finished."""
    STOPWATCH.reset()
    inputs.check_flags(stage, config)
    with join_processes(config.device) as processes, ExitStack() as held:
        try:
            yield _start(stage, config, processes, choose_dtype(config, processes), held)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RunError) or not is_out_of_memory(error):
                raise
            raise RunError(
                "Out of memory, outside the part of a step that can shrink. Any checkpoint is intact. Free "
                "some memory, or use a smaller model: scripts/plan_memory.py shows what fits."
            ) from error


def _start(
    stage: Stage,
    asked: TrainConfig,
    processes: Processes,
    dtype: torch.dtype,
    held: ExitStack,
    is_new: bool = False,
) -> tuple[RunFolder, Run | None]:
    config = with_auto_shape(stage, asked, dtype, processes, choose_again=is_new and asked.restart)
    folder, start, stored = processes.from_main(lambda: find_start(config, held, is_new))

    setup = resolve(stage, config, start, stored, processes, dtype)
    verdict = compare(setup, folder, stored)
    if verdict is Verdict.NEW and not is_new and (stored or (asked.restart and asked.preset == "auto")):
        held.close()  # and begin again, since a new run keeps no choice of the one that it replaces
        del start, stored, setup
        return _start(stage, asked, processes, dtype, held, is_new=True)
    for note in setup.notes:
        processes.say(note)
    if stored and verdict is Verdict.DONE:
        processes.from_main(partial(_repair, stored, folder, setup.total_steps))
        ended = (status.outcome if (status := read_status(folder.path)) else None) or {}
        for line in how_it_went(stored["model"]["origin"] | ended, stage, config, folder):
            processes.say(line)
        processes.say(
            f"This run has already finished: {folder.weights_path}. Add --extend and a larger total to "
            "train it further; or --restart to train it again, as you must after editing the trainer."
        )
        return folder, None
    run = build(setup, verdict, folder, stored, processes, dtype)

    # From here on the folder is this run's.
    held.callback(run.reporter.close)
    held.callback(run.saver.close)
    if verdict is Verdict.NEW:
        processes.from_main(partial(folder.set_aside, folder.best_path, folder.weights_path))
        processes.from_main(folder.forget_earlier_run)
    elif stored and stored["progress"]["finished"]:  # it is extended, and may never do better than it has
        processes.from_main(partial(folder.set_aside, folder.weights_path))
        if run.progress.val_loss is not None:
            keep_if_best(run, run.progress.val_loss)
    try:
        if verdict is not Verdict.RESUME:  # something to roll back to, and a record of what was asked
            save_checkpoint(run)
        to_keep = start.weights if config.lora_rank and "hub_base" not in run.description.origin else None
        processes.from_main(partial(folder.keep_base, to_keep, start.base_hash))
        base_path, token_limit = start.base_path, setup.token_limit
        del stored, start, setup, to_keep  # the run has its own copies of their tensors
        _begin(run, verdict, base_path, token_limit, held)
    except Diverged:
        what = f"The weights in {config.from_weight} are" if config.has_base else "This new model's loss is"
        raise InputError(f"{what} not finite. Start from an earlier file, or check your edits.") from None
    return folder, run


def _begin(run: Run, verdict: Verdict, base_path: Path | None, token_limit: float, held: ExitStack) -> None:
    before = read_status(run.folder.path)
    run.processes.from_main(partial(_write_config, run, base_path))
    release_memory(run.device)
    run.reporter.begin(run.config, run.record["id"], run.progress.step, run.total_steps)
    if run.processes.is_main:
        held.enter_context(_reported(run))
    log_start(run, token_limit)
    if verdict is not Verdict.NEW:
        killed = "The run was killed. " if before and before.state in ("running", "stale") else ""
        run.reporter.event(run.progress.step, "resume", f"{killed}Resuming from step {run.progress.step}.")
    if verdict is Verdict.RESUME and run.config.restart:
        run.reporter.say(
            "--restart would only repeat this run, since nothing has changed. It goes on instead."
        )
    if verdict is Verdict.EXTEND:
        message = f"Extended at step {run.progress.step}. The learning rate warms up again."
        run.reporter.event(run.progress.step, "extend", message)
    if not run.progress.step:
        run.stage.validate(run)
    STOPWATCH.switch_to("steps")
    held.enter_context(run.stop)
    run.clock.start(run.progress, run.config.max_minutes)
    run.saver.saved_at = run.progress.elapsed
    held.enter_context(run.clock)


@contextmanager
def _reported(run: Run) -> Iterator[None]:
    """status.json and report.html follow the run, and say how it ended, whatever the way."""
    live = LiveReport(run.folder.path, partial(status_now, run))
    try:
        yield
    except KeyboardInterrupt:
        live.end("stopped")
        raise
    except BaseException as error:
        said = str(error) if isinstance(error, RunError | InputError) else f"{type(error).__name__}: {error}"
        live.end("diverged" if isinstance(error, DivergedForGood) else "failed", said)
        raise
    live.end("finished" if run.progress.finished else "stopped")


def _repair(stored: dict[str, Any], folder: RunFolder, total_steps: int) -> None:
    """A finished run's checkpoint has all that a kill or an accident may have taken."""
    if "weights" not in stored:  # it has no checkpoint, and is known from its weights
        return
    path, result = folder.weights_path, result_of(stored, folder)
    is_lost = not path.exists()
    try:
        if not is_lost:  # any whole file there is the user's
            read_description(load_tensors(path), path)
    except InputError as error:
        is_lost = isinstance(error, DamagedFile)
    if is_lost:
        step = result["model"]["origin"].get("step", stored["progress"]["step"])
        say(f"{path} was missing or damaged, and is written again with the run's weights of step {step}.")
        write_runs_weights(stored, folder)
    if (status := read_status(folder.path)) and (is_lost or status.state != "finished"):
        finish_best(stored, folder)
        keys, origin = [*status.outcome, "last_step"] if status.outcome else [], result["model"]["origin"]
        status = Status.of(
            stored["progress"], total_steps, {key: origin[key] for key in keys if key in origin}
        )
        replace(status, state="finished").save(folder.path)
    with suppress(RunError):
        write_report([folder.path], folder.path / "report.html")


def _write_config(run: Run, base_path: Path | None) -> None:
    def anywhere(path: Any) -> Any:  # so that --config works from any folder
        return str(Path(path).absolute()) if path and Path(path).exists() else path

    config = replace(run.config, base_weight=str(base_path)) if base_path else run.config
    if (hub_base := run.description.origin.get("hub_base")) and not base_path:  # its main branch may move on
        config = replace(config, from_weight=hub_base)
    names = [
        "out_dir",
        "tokenizer_path",
        "from_teacher_weight",
        "base_weight",
        "reward_model_path",
        "idea",
        "map",
    ]
    names += ["from_weight"] if Path(config.from_weight).name != config.from_weight else []
    paths = {name: anywhere(getattr(config, name)) for name in names}
    paths |= {name: tuple(map(anywhere, getattr(config, name))) for name in ("data_path", "val_path")}
    for name in ("reward", "tools"):
        paths[name] = tuple(
            anywhere(item) if item.endswith(".py") else item for item in getattr(config, name)
        )
    with atomic_write(run.folder.path / "config.yaml") as file:
        file.write(config_yaml(run.stage, replace(config, **paths)).encode())
