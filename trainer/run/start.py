"""From a command's settings to a Run: a new one, a resumed one, or the news that it has finished."""

import secrets
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dataset.collate import collate_fn
from dataset.steps import Steps, load_samples
from model.errors import InputError, RunError
from model.files import atomic_write
from model.hardware import has_flash_attention
from model.kernels.fast_attention import varlen_works
from model.loading import build_model
from model.transformer import Transformer
from model.weights import Weights
from trainer import objectives
from trainer.cli.flags import config_yaml
from trainer.config import TrainConfig, result_settings
from trainer.engine import Engine, mixed_precision
from trainer.loop import train
from trainer.recipes import derive_settings
from trainer.run import inputs
from trainer.run.checkpoints import RunFolder
from trainer.run.resume import differences, find_start, refuse_changed_run, run_identity, with_stored_choices
from trainer.run.state import Progress, Run, write_weights
from trainer.speed.execution import choose_dtype, choose_plan, execution_flags, token_limit
from trainer.speed.memory_estimate import Workload
from trainer.speed.memory_meter import is_out_of_memory
from trainer.speed.plan import Plan
from trainer.speed.processes import Processes, join_processes
from trainer.stage import Stage


def start_run(stage: Stage, config: TrainConfig, restart: bool) -> int:
    config = inputs.check_flags(stage, config)
    with join_processes(config.device) as processes, ExitStack() as held:
        try:
            run = open_run(stage, config, restart, processes, held)
            return train(run) if run else 0
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RunError) or not is_out_of_memory(error):
                raise
            raise RunError(
                "Out of memory, outside the part of a step that can shrink. Any checkpoint is intact. Free "
                "some memory, or use a smaller model: scripts/plan_memory.py shows what fits."
            ) from error


def open_run(
    stage: Stage, config: TrainConfig, restart: bool, processes: Processes, held: ExitStack
) -> Run | None:
    """Nothing that was there is touched until every check has passed. `held` keeps the folder's lock."""
    dtype = choose_dtype(config, processes)
    folder, start, base, stored = processes.from_first(lambda: find_start(config, restart, held))
    data = inputs.read_data(stage, config, start)
    start.config = inputs.with_trained_length(start.config, data.train)
    teacher = inputs.read_teacher(config, start)
    if any(other != data.fingerprint() for other in processes.gather(data.fingerprint())):
        raise InputError("The machines of this run hold different data. Copy the same files to each.")

    def settle(config: TrainConfig) -> tuple[TrainConfig, dict[str, Any]]:
        limit = token_limit(config, start.config, processes)
        config = derive_settings(config, stage, start.config, data.train.lengths, processes.count, limit)
        return config, run_identity(config, start, data, base, teacher, processes.count)

    if stored:
        resumed, identity = settle(with_stored_choices(config, stored["identity"]))
        changes = differences(stored["identity"], identity)
        base_is_gone = inputs.has_base(config) and not start.tensors
        if changes and (stored["progress"]["step"] or base_is_gone):
            raise refuse_changed_run(folder, changes)
        stored = None if changes else stored  # a run that never made a step has nothing to lose
    config, identity = (resumed, stored["identity"]) if stored else settle(config)
    if stored and stored["progress"]["finished"]:
        if processes.is_first and not folder.weights_path.exists():
            write_weights(stored, folder)
        processes.say(
            f"This run has already finished: {folder.weights_path}. Add --restart to train it again."
        )
        return None

    steps = Steps(data.train.lengths, identity["step_size"], config.seed, config.drop_last, config.curriculum)
    work = Workload(
        start.config,
        config,
        processes.device.type,
        dtype.itemsize,
        processes.count,
        teacher.config if teacher else None,
        has_flash_attention(processes.device) and varlen_works(processes.device),
    )
    flags = execution_flags(config, processes)
    # A plan that cut sequences was a last resort. The memory may well be there now.
    if stored and stored["execution"] == flags and not stored["plan"]["shortened"]:
        plan, first_budget = Plan(**stored["plan"]), stored["first_budget"]
    else:
        plan = choose_plan(work, steps, processes)
        first_budget = plan.token_budget

    model = inputs.make_model(start, config, processes.device)
    objective = getattr(objectives, stage.objective)(config, _place(teacher, processes, dtype))
    if stored:
        objective.saved = stored["objective"]
    else:
        _prepare(objective, model, data, plan, processes, dtype)
    engine = Engine(model, objective, config, processes, dtype, plan)
    if any(processes.gather(engine.plan != plan)):  # it could not be compiled, and so needs more memory
        engine.follow(choose_plan(replace(work, config=replace(config, use_compile=False)), steps, processes))
        first_budget = engine.plan.token_budget
    record = {
        "identity": identity,
        "execution": flags,
        "first_budget": first_budget,
        "id": stored["id"] if stored else secrets.token_hex(8),
    }
    origin = stored["model"]["origin"] if stored else _origin(stage, config, folder, start, data)
    product = replace(start, tensors={}, is_chat=stage.makes_chat_model, origin=origin)
    progress = Progress(**stored["progress"]) if stored else Progress()
    run = Run(config, processes, folder, engine, data, steps, product, record, progress)
    if stored:
        engine.load(stored)
    elif not run.save():  # step 0: something to roll back to, and a record of what was asked
        raise InputError(f"The weights in {config.from_weight} are not finite. Start from an earlier file.")
    processes.from_first(lambda: _write_config(stage, config, folder, is_new=not stored))
    return run


def _place(teacher: Weights | None, processes: Processes, dtype: torch.dtype) -> Transformer | None:
    if teacher is None:
        return None
    return build_model(teacher.config, teacher.tensors, processes.device, dtype).eval().requires_grad_(False)


def _prepare(
    objective: objectives.NextToken,
    model: Transformer,
    data: inputs.Data,
    plan: Plan,
    processes: Processes,
    dtype: torch.dtype,
) -> None:
    """Show the objective every sample, each process taking its share."""
    train, held_out = (
        range(processes.rank, len(part), processes.count) for part in (data.train, data.validation)
    )

    def batches() -> Any:
        for first in range(0, len(train), 1024):
            yield from collate_fn(load_samples(data.train, train[first : first + 1024]), plan.token_budget)
        yield from collate_fn(data.held_out(held_out), plan.token_budget)

    with mixed_precision(processes.device, dtype):
        objective.prepare(model.eval(), batches(), len(data.train) + len(data.validation))
    if objective.saved is not None:
        objective.saved = torch.stack(processes.gather(objective.saved)).sum(0)


def _origin(
    stage: Stage, config: TrainConfig, folder: RunFolder, start: Weights, data: inputs.Data
) -> dict[str, Any]:
    """Where the weights came from. Names only: a shared file should not reveal anyone's folders."""
    return {
        "run": folder.name,
        "stage": stage.name,
        "data": [path.name for path in data.train.corpus.files[:20]],
        "settings": result_settings(config),
        "from_weight": Path(config.from_weight).name,
        "parent": start.origin,
    }


def _write_config(stage: Stage, config: TrainConfig, folder: RunFolder, is_new: bool) -> None:
    def anywhere(path: Any) -> Any:  # so that --config works from any folder
        return str(Path(path).absolute()) if path and Path(path).exists() else path

    paths = {
        name: anywhere(getattr(config, name)) for name in ("out_dir", "tokenizer_path", "from_teacher_weight")
    }
    paths |= {name: tuple(map(anywhere, getattr(config, name))) for name in ("data_path", "val_path")}
    base = (
        anywhere(config.from_weight)
        if Path(config.from_weight).name != config.from_weight
        else config.from_weight
    )
    with atomic_write(folder.path / "config.yaml") as file:
        file.write(config_yaml(stage, replace(config, from_weight=base, **paths)).encode())
    if is_new:
        (folder.path / "events.jsonl").unlink(missing_ok=True)
