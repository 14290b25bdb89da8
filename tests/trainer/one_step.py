"""The loop's step on a model and a plan of the test's choosing, with no files around it."""

import copy
from dataclasses import MISSING, fields, replace

import torch

from pocketmind.trainer.distributed.parallel import Parallel
from pocketmind.trainer.distributed.processes import Processes
from pocketmind.trainer.loop import train_step
from pocketmind.trainer.objectives import next_token_loss
from pocketmind.trainer.optimizers import Optimizer
from pocketmind.trainer.run.progress import Progress
from pocketmind.trainer.run.recovery import with_recovery
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.speed.compiling import compile_model
from pocketmind.trainer.speed.execution import Execution
from pocketmind.trainer.speed.memory_meter import MemoryMeter
from pocketmind.trainer.start.build import make_objective
from pocketmind.trainer.train_full_sft import STAGE


def bare_run(model, config, plan, objective=next_token_loss, stage=STAGE, dtype=torch.float32, device="cpu"):
    """It trains a copy of the model."""
    device = torch.device(device)
    model, processes = copy.deepcopy(model).to(device), Processes(device)
    plan.apply(model)
    if plan.compiled:
        assert not (failure := compile_model(model, dtype, plan, stage.shares_prefixes)), failure
    scaler = torch.GradScaler(device.type, init_scale=2.0**10, enabled=dtype == torch.float16)
    parallel = Parallel(model, processes, use_fsdp=False)
    stage = replace(stage, objective=objective)
    parts = {
        "stage": stage,
        "config": config,
        "objective": make_objective(stage, model.config),
        "model": model,
        "optimizer": Optimizer(model, config, dtype),
        "total_steps": 100,
        "progress": Progress(),
        "execution": Execution(parallel, dtype, scaler, plan, plan, MemoryMeter(device, list)),
    }
    absent = [field.name for field in fields(Run) if field.default_factory is MISSING]
    return Run(**dict.fromkeys(absent) | parts)


def one_step(run, samples):
    return with_recovery(train_step, run, samples)


def flat_gradient(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([(p.grad if p.grad is not None else 0 * p).flatten().cpu() for p in trained])
