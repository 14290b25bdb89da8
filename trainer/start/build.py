"""Build: the model, the optimizer and the plan, new or as a checkpoint has them. Nothing is written."""

import math
import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pocketmind.allocator import tune_cpu_memory
from pocketmind.errors import InputError
from pocketmind.hardware import has_flash_attention
from pocketmind.model.config import LMConfig
from pocketmind.model.kernels.fast_attention import varlen_works
from pocketmind.model.store.behaviour import record_behaviour
from pocketmind.model.store.building import build_model
from pocketmind.model.transformer import Transformer
from pocketmind.trainer.config import LENGTH_SETTINGS, RESULT_SETTINGS, SHAPE, TrainConfig, result_settings
from pocketmind.trainer.distributed.parallel import Parallel
from pocketmind.trainer.distributed.processes import Processes
from pocketmind.trainer.objectives import Objective, with_balance_loss
from pocketmind.trainer.optimizers import Optimizer
from pocketmind.trainer.report.metrics import Reporter
from pocketmind.trainer.run.checkpoints import read_best, restore_tensors
from pocketmind.trainer.run.clock import STOPWATCH
from pocketmind.trainer.run.folder import RunFolder, Saver
from pocketmind.trainer.run.progress import Progress
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.speed.compiling import compile_muon
from pocketmind.trainer.speed.execution import Execution, execution_flags
from pocketmind.trainer.speed.memory_estimate import Workload
from pocketmind.trainer.speed.memory_meter import MemoryMeter
from pocketmind.trainer.speed.plan import Plan
from pocketmind.trainer.speed.planner import Planner
from pocketmind.trainer.speed.shared_prefixes import with_shared_prefixes
from pocketmind.trainer.stage import Stage
from pocketmind.trainer.start import extension, inputs
from pocketmind.trainer.start.compare import Verdict
from pocketmind.trainer.start.fingerprint import objective_hash
from pocketmind.trainer.start.own_objective import check_objective, learn_after_checking
from pocketmind.trainer.start.resolve import Setup
from pocketmind.trainer.start.source_code import code_hash


def build(
    setup: Setup,
    verdict: Verdict,
    folder: RunFolder,
    stored: dict[str, Any] | None,
    processes: Processes,
    dtype: torch.dtype,
) -> Run:
    stage, config, device = setup.stage, setup.config, processes.device
    progress = Progress(**stored["progress"]) if stored else Progress()
    if stored and verdict is Verdict.EXTEND:
        progress = extension.extended(progress, config, stored["identity"], setup.files.steps_per_epoch)
    planner = _choose_plan(setup, stored, processes, dtype)
    if device.type == "cpu":
        tune_cpu_memory()

    longest = config.longest_sequence(setup.files.train.longest_sequence())
    model = inputs.make_model(setup.start, config, longest, processes)
    others = {}  # the networks that the objective takes beside the model
    if setup.teacher:
        teacher = build_model(setup.teacher.config, setup.teacher.tensors, device, dtype)
        others["teacher"] = teacher.eval().requires_grad_(False)
    if critic := stage.critic(model).eval() if stage.critic else None:  # a copy, so before it is compiled
        others["critic"] = critic
    objective = make_objective(stage, model.config, **others)
    if stage.has_own_objective and not progress.step:
        if stage.source is Stage.source or (setup.teacher and not config.on_policy):
            for network in others.values():  # in half precision, rounding would break the rule
                network.float()
            check_objective(objective, model, setup.files.samples(1) + setup.files.samples(2), config)
            if setup.teacher:
                teacher.to(dtype)
        elif not config.use_fsdp:  # only its source has samples that it can take, and is asked once a step
            stage = replace(stage, learn=partial(learn_after_checking, stage.learn))
    with STOPWATCH.timing("compiling"):
        planner.try_on(model, dtype)
    parallel = Parallel(model, processes, config.use_fsdp, critic)
    optimizer = _make_optimizer(model, critic, config, dtype, progress)
    if planner.plan.compiled:
        with STOPWATCH.timing("compiling"):
            compile_muon(optimizer)

    def lasting_tensors() -> list[torch.Tensor | None]:
        weights = [weight for network in (model, *others.values()) for weight in network.parameters()]
        state = [tensor for of_weight in optimizer.state.values() for tensor in of_weight.values()]
        return [*weights, *(weight.grad for weight in weights), *state]

    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
    meter = MemoryMeter(device, lasting_tensors)
    execution = Execution(parallel, dtype, scaler, planner.plan, planner.first_plan, meter)
    execution.follow(planner.plan)
    is_chat = stage.makes_chat_model or bool(config.lora_rank and setup.start.weights.is_chat)
    description = replace(setup.start.weights, tensors={}, is_chat=is_chat)
    origin = stored["model"]["origin"] if stored else _origin(setup, folder)
    best = math.inf, 0
    if stored:
        best = processes.from_main(partial(read_best, folder, stored["identity"], stage.score))
    now: dict[str, Any] = {
        "execution": execution_flags(config, processes),
        "objective_hash": objective_hash(stage),
        "fingerprint": setup.fingerprint,
    }
    run = Run(
        stage=stage,
        config=config,
        objective=objective,
        model=model,
        critic=critic,
        optimizer=optimizer,
        files=setup.files,
        total_steps=setup.total_steps,
        execution=execution,
        progress=progress,
        kept=stored["kept"] if stored else {},
        description=replace(description, origin=origin, behaviour=record_behaviour(description.config)),
        record=_record(setup, verdict, stored, optimizer) | now,
        folder=folder,
        saver=Saver(processes, best),
        reporter=Reporter(folder.path if processes.is_main else None, config.on_log),
    )
    _ = run.source  # made now, while the model still has its starting weights
    if stored:
        restore_tensors(run, stored)
    return run


def make_objective(stage: Stage, shape: LMConfig, **others: torch.nn.Module) -> Objective:
    objective: Objective = partial(stage.objective, **others)
    if shape.use_moe:
        objective = with_balance_loss(objective, stage.count)
    return with_shared_prefixes(objective) if stage.shares_prefixes else objective


def _make_optimizer(
    model: Transformer,
    critic: torch.nn.Module | None,
    config: TrainConfig,
    dtype: torch.dtype,
    progress: Progress,
) -> Optimizer:
    optimizer = Optimizer(model, config, dtype)
    extension.spare_the_embeddings(optimizer, config, progress)
    if critic:
        trained = [weight for weight in critic.parameters() if weight.requires_grad]
        peak_lr = config.critic_learning_rate or config.learning_rate
        optimizer.add_param_group({"params": trained, "weight_decay": 0.0, "peak_lr": peak_lr})
    return optimizer


def _record(
    setup: Setup, verdict: Verdict, stored: dict[str, Any] | None, optimizer: Optimizer
) -> dict[str, Any]:
    """How the run began, which each of its checkpoints repeats."""
    config, optimizers = setup.config, sorted({group["optimizer"] for group in optimizer.param_groups})
    given = {RESULT_SETTINGS.get(name, name) for name in config.given & {*RESULT_SETTINGS, *SHAPE}}
    if not stored:
        began = {"identity": setup.identity, "given": sorted(given), "preset": config.preset}
        return began | {
            "id": secrets.token_hex(8),
            "optimizers": optimizers,
            "code": code_hash(setup.stage, config),
        }
    if stored["optimizer"] and not {*optimizers} <= {*stored["optimizers"]}:
        raise InputError(
            f"This run did not begin with {' and '.join(optimizers)}, which trainer/optimizers.py now has. "
            "Nothing was changed. To go on with it, undo that edit. Otherwise give a new --save_weight."
        )
    record = {key: stored[key] for key in ("identity", "given", "preset", "id", "code")} | {
        "optimizers": optimizers
    }
    if verdict is Verdict.EXTEND:
        record["identity"] = stored["identity"] | {name: setup.identity[name] for name in LENGTH_SETTINGS}
        record["given"] = sorted({*stored["given"]} - {*LENGTH_SETTINGS} | given & {*LENGTH_SETTINGS})
    return record


def _choose_plan(
    setup: Setup, stored: dict[str, Any] | None, processes: Processes, dtype: torch.dtype
) -> Planner:
    config, device, shape = setup.config, processes.device, setup.start.weights.config
    flash = has_flash_attention(device) and varlen_works(device)
    teacher = setup.teacher.config if setup.teacher else None
    work = Workload(shape, config, device.type, dtype.itemsize, processes.count, teacher, flash)
    longest = max(int(part.lengths.max(initial=0)) for part in (setup.files.train, setup.files.validation))
    work = replace(work, has_critic=bool(setup.stage.critic), longest_prompt=longest)
    work = replace(work, has_reference=setup.stage.extends_from_base and bool(config.max_minutes))
    planner = Planner(work, setup.files, setup.total_steps, processes, setup.stage.shares_prefixes)
    kept = None
    # While the flags are the same so is the plan, and with it the rounding. But one that cut sequences
    # was a last resort, and the memory may well be there now.
    if (
        stored
        and stored["execution"] == execution_flags(config, processes)
        and not stored["plan"]["shortened"]
    ):
        kept = Plan(**stored["plan"]), Plan(**stored["first_plan"])
    without_int8 = bool(stored and stored["execution"]["int8"] is None and not stored["plan"]["int8"])
    planner.choose(setup.stage.per_token, kept, without_int8)
    return planner


def _origin(setup: Setup, folder: RunFolder) -> dict[str, Any]:
    """Where the weights came from. Names only: a shared file should not reveal anyone's folders."""
    base: dict[str, Any] = {"base_weight": setup.start.base_path.name} if setup.start.base_path else {}
    base |= {"hub_base": setup.start.hub_base} if setup.start.hub_base else {}
    base |= {"documents": True} if setup.config.lora_rank and not setup.stage.makes_chat_model else {}
    return {
        "run": folder.name,
        "stage": setup.stage.name,
        "data": [path.name for path in setup.files.train.files[:20]],
        "files": len(setup.files.train.files),
        "step_size": min(setup.files.step_size, len(setup.files.train)),
        "settings": result_settings(setup.config),
        "from_weight": Path(setup.config.from_weight).name,
        "base_context": setup.base_context,
        **base,
        "thinks": setup.stage.makes_chat_model
        and inputs.has_thoughts(setup.files.train, setup.start.weights.tokenizer),
        "parent": {key: value for key, value in setup.start.weights.origin.items() if key != "record"},
    }
