"""From a command's settings to a Run: a new one, a resumed one, or the news that it has finished."""

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pocketmind.dataset.batches import FileSource, Source
from pocketmind.dataset.mixed_source import MixedSource
from pocketmind.dataset.mixing import Mixture
from pocketmind.errors import DamagedFile, InputError, RunError
from pocketmind.files import atomic_write
from pocketmind.hardware import has_flash_attention
from pocketmind.model.building import build_model
from pocketmind.model.kernels.fast_attention import varlen_works
from pocketmind.model.weights import Weights, read_description
from pocketmind.storage import load_tensors
from pocketmind.trainer.cli.flags import config_yaml
from pocketmind.trainer.config import LENGTH_SETTINGS, RESULT_SETTINGS, TrainConfig, result_settings
from pocketmind.trainer.objectives import Objective
from pocketmind.trainer.optimizers import Optimizer
from pocketmind.trainer.recipes import derive_settings, with_gentle_lr
from pocketmind.trainer.report.live import LiveReport
from pocketmind.trainer.report.metrics import Reporter
from pocketmind.trainer.rl.critic import Critic
from pocketmind.trainer.rl.settings import with_thinking_ratio
from pocketmind.trainer.run.best import read_best
from pocketmind.trainer.run.checkpoints import restore_tensors, save_checkpoint, write_weights
from pocketmind.trainer.run.divergence import DivergedForGood
from pocketmind.trainer.run.folder import RunFolder
from pocketmind.trainer.run.progress import Progress
from pocketmind.trainer.run.state import Diverged, Run
from pocketmind.trainer.run.stored import read_plan, read_progress
from pocketmind.trainer.run.summary import log_start, status_now
from pocketmind.trainer.run.validation import affordable_interval, validate
from pocketmind.trainer.speed.allocator import is_out_of_memory, release_memory, tune_cpu_memory
from pocketmind.trainer.speed.execution import choose_dtype, execution_flags
from pocketmind.trainer.speed.memory_estimate import Workload
from pocketmind.trainer.speed.memory_meter import MemoryMeter
from pocketmind.trainer.speed.parallel import Parallel
from pocketmind.trainer.speed.planner import Planner
from pocketmind.trainer.speed.probe import tokens_in_time
from pocketmind.trainer.speed.processes import Processes, join_processes
from pocketmind.trainer.stage import Stage
from pocketmind.trainer.start import compare, extension, inputs
from pocketmind.trainer.start.auto_shape import with_auto_shape
from pocketmind.trainer.start.from_adapter import with_adapters_settings


@contextmanager
def open_run(
    stage: Stage, config: TrainConfig, objective: Objective, source: Callable[[Run], Source] | None = None
) -> Iterator[Run | None]:
    """A run that is ready for its next step, or None if it has finished. Its folder is locked meanwhile."""
    inputs.check_flags(stage, config)
    with join_processes(config.device) as processes, ExitStack() as held:
        try:
            yield _start(stage, config, objective, source, processes, held)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RunError) or not is_out_of_memory(error):
                raise
            raise RunError(
                "Out of memory, outside the part of a step that can shrink. Any checkpoint is intact. Free "
                "some memory, or use a smaller model: scripts/plan_memory.py shows what fits."
            ) from error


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


@dataclass
class _Setup:
    """All that decides a run's result, with nothing left to derive."""

    config: TrainConfig
    start: inputs.Start
    teacher: Weights | None
    files: FileSource
    identity: dict[str, Any]
    token_limit: float  # about what --max_minutes leaves time for

    @property
    def total_steps(self) -> int:
        return self.config.max_steps or self.config.epochs * self.files.steps_per_epoch


def _start(
    stage: Stage,
    config: TrainConfig,
    objective: Objective,
    source: Callable[[Run], Source] | None,
    processes: Processes,
    held: ExitStack,
) -> Run | None:
    """Nothing that was there is touched until every check has passed."""
    dtype = choose_dtype(config, processes)
    config = with_auto_shape(stage, config, dtype, processes)
    folder, start, stored = processes.from_main(lambda: compare.find_start(config, held))
    asked = with_adapters_settings(config, start)
    gentle = "learning_rate" not in config.given and inputs.came_from_elsewhere(start.weights.origin)
    asked = with_gentle_lr(asked, stage) if gentle else asked
    asked = with_thinking_ratio(asked, stage, start.weights)

    setup, before_extension = _settle(stage, asked, start, stored, processes, dtype), None
    if stored and (changes := compare.differences(stored["identity"], setup.identity)):
        base_is_gone = inputs.has_base(config) and not start.weights.tensors
        if not stored["progress"]["step"] and not base_is_gone:  # no step was made, so none is lost
            setup, stored = _settle(stage, asked, start, None, processes, dtype), None
        elif config.extend and changes.keys() <= {*LENGTH_SETTINGS}:
            extension.check_longer(setup.config, stored, setup.files.steps_per_epoch)
            if base_is_gone and "reference" in stored["kept"]:  # DPO's
                raise InputError(f"To extend, this run needs {config.from_weight} again, as its reference.")
            before_extension = extension.with_length_of(setup.config, stored["identity"])
            given = {*stored["given"]} - {*LENGTH_SETTINGS} | config.given & {*LENGTH_SETTINGS}
            stored |= {"identity": stored["identity"] | _lengths(setup.identity), "given": sorted(given)}
        else:
            raise compare.refuse_changed_run(folder, changes)
    if stored:
        _say_what_is_kept(asked, setup.config, processes)
    if stored and stored["progress"]["finished"] and not before_extension:
        processes.from_main(partial(_mend_weights, stored, folder, processes))
        processes.say(
            f"This run has already finished: {folder.weights_path}. Add --extend and a larger total to "
            "train it further; or --restart to train it again, as you must after editing the code."
        )
        return None
    if gentle and setup.config.learning_rate == asked.learning_rate:
        processes.say(
            "These weights were first trained elsewhere, so the learning rate is a gentle "
            f"{asked.learning_rate:g}. --learning_rate overrides it."
        )

    run = _build(stage, setup, objective, folder, stored, processes, dtype)
    held.enter_context(closing(run.reporter))
    if source:  # while the model still has its starting weights
        run.source = source(run)
    if stored:
        restore_tensors(run, stored)
        run.best = processes.from_main(partial(read_best, folder))
    if before_extension:
        extension.extend(run, before_extension)
    extension.spare_the_embeddings(run)
    limit, start = setup.token_limit, replace(setup.start, weights=run.description, adapter=None)
    is_new, needs_saving = not stored, not stored or before_extension
    del stored, setup  # the run has its own copies
    try:
        if needs_saving:  # something to roll back to, and a record of what was asked
            save_checkpoint(run)
        _begin(run, start, limit, is_new, held)
    except Diverged:
        raise InputError(
            f"The weights in {config.from_weight} are not finite. Start from an earlier file."
        ) from None
    if before_extension:
        message = f"Extended at step {run.progress.step}. The learning rate warms up again."
        run.reporter.event(run.progress.step, "extend", message)
    return run


def _lengths(identity: dict[str, Any]) -> dict[str, Any]:
    return {name: identity[name] for name in LENGTH_SETTINGS}


def _begin(run: Run, start: inputs.Start, token_limit: float, is_new: bool, held: ExitStack) -> None:
    """From here on the folder is this run's."""
    if is_new:
        run.processes.from_main(run.folder.forget_earlier_run)
    run.processes.from_main(partial(_write_config, run, start))
    release_memory(run.device)
    run.reporter.begin(run.config, run.record["id"], run.progress.step, run.total_steps)
    if run.processes.is_main:
        held.enter_context(_reported(run))
    log_start(run, token_limit)
    if not run.progress.step:
        validate(run)
    held.enter_context(run.signals)
    run.clock.start(run.progress, run.config.max_minutes)


def _settle(
    stage: Stage,
    config: TrainConfig,
    start: inputs.Start,
    stored: dict[str, Any] | None,
    processes: Processes,
    dtype: torch.dtype,
) -> _Setup:
    shape = start.weights.config
    if stored:
        config, shape = (
            compare.with_stored_settings(config, stored),
            compare.with_stored_shape(shape, config, stored),
        )
    data = inputs.read_data(stage, config, start.weights)
    shape = replace(shape, dropout=config.dropout)
    shape = inputs.with_trained_length(shape, data[0], is_new=not inputs.has_base(config))
    start = replace(start, weights=replace(start.weights, config=shape))
    teacher = inputs.read_teacher(config, start.weights)
    fingerprints = [part.fingerprint for part in data]
    if any(other != fingerprints for other in processes.gather(fingerprints)):
        raise InputError("The machines of this run hold different data. Copy the same files to each.")
    if stage.is_rl:  # how long its replies will be is not known
        limit = math.inf
    elif stored and stored["progress"]["step"]:
        speed = stored["progress"]["tokens"] / max(1e-9, stored["progress"]["elapsed"])
        limit = 60 * config.max_minutes * speed if config.max_minutes else math.inf
    else:
        limit = tokens_in_time(config, shape, dtype, processes)
    shuffle = stored["identity"]["shuffle"] if stored else inputs.shuffle_after(stage, config, start.weights)
    config = derive_settings(config, stage, shape, data[0].epoch_lengths, processes.count, limit)
    identity = compare.run_identity(config, start, data, teacher, processes.count, shuffle)
    step_size = (stored["identity"] if stored else identity)["step_size"]
    train, validation = data
    if isinstance(train, Mixture):
        files: FileSource = MixedSource(train, validation, step_size, config.seed, shuffle)
    else:
        files = FileSource(*data, step_size, config.seed, config.drop_last, config.curriculum, shuffle)
    return _Setup(config, start, teacher, files, identity, limit)


def _build(
    stage: Stage,
    setup: _Setup,
    objective: Objective,
    folder: RunFolder,
    stored: dict[str, Any] | None,
    processes: Processes,
    dtype: torch.dtype,
) -> Run:
    config, files, device = setup.config, setup.files, processes.device
    execution = execution_flags(config, processes)
    planner = _choose_plan(stage, setup, stored, processes, dtype)
    if device.type == "cpu":
        tune_cpu_memory()
    model = inputs.make_model(setup.start, config, device, warn=processes.is_main)
    frozen: list[torch.Tensor] = []
    if setup.teacher:
        teacher = build_model(setup.teacher.config, setup.teacher.tensors, device, dtype)
        objective = partial(objective, teacher=teacher.eval().requires_grad_(False))
        frozen = list(teacher.parameters())
    critic = Critic(model) if "PPO" in stage.flag_groups else None  # a copy, so before it is compiled
    planner.try_on(model, dtype)
    if critic:
        planner.plan.apply(critic.body)
    parallel = Parallel(model, processes, config.use_fsdp, critic)
    optimizer = Optimizer(model, config, dtype, critic)

    def lasting_tensors() -> list[torch.Tensor | None]:
        weights = [*model.parameters(), *optimizer.parameters, *frozen]
        return [*weights, *(weight.grad for weight in weights), *optimizer.tensors.values()]

    began = {"identity": setup.identity, "given": compare.chosen_settings(config), "preset": config.preset}
    began["id"] = secrets.token_hex(8)
    origin = stored["model"]["origin"] if stored else _origin(stage, setup, folder)
    return Run(
        stage=stage,
        config=config,
        objective=objective,
        model=model,
        critic=critic,
        optimizer=optimizer,
        files=files,
        source=files,
        total_steps=setup.total_steps,
        progress=read_progress(stored["progress"]) if stored else Progress(),
        kept=stored["kept"] if stored else {},
        processes=processes,
        parallel=parallel,
        dtype=dtype,
        scaler=torch.GradScaler(device.type, enabled=dtype == torch.float16),
        plan=planner.plan,
        first_plan=planner.first_plan,
        meter=MemoryMeter(device, lasting_tensors),
        folder=folder,
        reporter=Reporter(folder.path if processes.is_main else None),
        eval_interval=config.eval_interval or affordable_interval(files, config.num_generations),
        description=replace(setup.start.weights, tensors={}, is_chat=stage.makes_chat_model, origin=origin),
        record={**{key: (stored or began)[key] for key in began}, "execution": execution},
    )


def _choose_plan(
    stage: Stage, setup: _Setup, stored: dict[str, Any] | None, processes: Processes, dtype: torch.dtype
) -> Planner:
    config, device, shape = setup.config, processes.device, setup.start.weights.config
    flash = has_flash_attention(device) and varlen_works(device)
    teacher = setup.teacher.config if setup.teacher else None
    work = Workload(shape, config, device.type, dtype.itemsize, processes.count, teacher, flash)
    longest = max(int(part.lengths.max(initial=0)) for part in (setup.files.train, setup.files.validation))
    work = replace(work, has_critic="PPO" in stage.flag_groups, longest_prompt=longest)
    planner, kept = Planner(work, setup.files, setup.total_steps, processes), None
    # While the flags are the same so is the plan, and with it the rounding. But one that cut sequences
    # was a last resort, and the memory may well be there now.
    if (
        stored
        and stored["execution"] == execution_flags(config, processes)
        and not stored["plan"]["shortened"]
    ):
        kept = read_plan(stored["plan"]), read_plan(stored["first_plan"])
    without_int8 = bool(stored and stored["execution"]["int8"] is None and not stored["plan"]["int8"])
    planner.choose(stage.per_token, kept, without_int8)
    return planner


def _say_what_is_kept(asked: TrainConfig, settled: TrainConfig, processes: Processes) -> None:
    kept = [name for name in RESULT_SETTINGS if getattr(asked, name) not in (None, getattr(settled, name))]
    if kept:
        values = ", ".join(f"{name} {getattr(settled, name)}" for name in kept)
        processes.say(f"This run keeps the settings that it began with: {values}.")


def _mend_weights(stored: dict[str, Any], folder: RunFolder, processes: Processes) -> None:
    """A finished run's checkpoint still holds its weights. Any other whole file there is the user's."""
    path = folder.weights_path
    try:
        if path.exists():
            read_description(load_tensors(path), path)
            return
    except DamagedFile:
        processes.say(f"{path} was damaged, and is written again from the run's checkpoint.")
    except InputError:
        return
    write_weights(stored, path)


def _origin(stage: Stage, setup: _Setup, folder: RunFolder) -> dict[str, Any]:
    """Where the weights came from. Names only: a shared file should not reveal anyone's folders."""
    base = {"base_weight": setup.start.base_path.name} if setup.start.base_path else {}
    return {
        "run": folder.name,
        "stage": stage.name,
        "data": [path.name for path in setup.files.train.files[:20]],
        "settings": result_settings(setup.config),
        "from_weight": Path(setup.config.from_weight).name,
        **base,
        "thinks": stage.makes_chat_model
        and inputs.has_thoughts(setup.files.train, setup.start.weights.tokenizer),
        "parent": setup.start.weights.origin,
    }


def _write_config(run: Run, start: inputs.Start) -> None:
    def anywhere(path: Any) -> Any:  # so that --config works from any folder
        return str(Path(path).absolute()) if path and Path(path).exists() else path

    config = replace(run.config, base_weight=str(start.base_path)) if start.base_path else run.config
    names = ["out_dir", "tokenizer_path", "from_teacher_weight", "base_weight", "reward_model_path"]
    names += ["from_weight"] if Path(config.from_weight).name != config.from_weight else []
    paths = {name: anywhere(getattr(config, name)) for name in names}
    paths |= {name: tuple(map(anywhere, getattr(config, name))) for name in ("data_path", "val_path")}
    for name in ("reward", "tools"):
        paths[name] = tuple(
            anywhere(item) if item.endswith(".py") else item for item in getattr(config, name)
        )
    with atomic_write(run.folder.path / "config.yaml") as file:
        file.write(config_yaml(run.stage, replace(config, **paths)).encode())
