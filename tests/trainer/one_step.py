"""The loop's step on a model and a plan of the test's choosing, with no files around it."""

import copy
from dataclasses import fields

import torch

from pocketmind.trainer.objectives import next_token_loss
from pocketmind.trainer.optimizers import Optimizer
from pocketmind.trainer.run.clock import Clock
from pocketmind.trainer.run.progress import Progress
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.speed.compiling import compile_model
from pocketmind.trainer.speed.memory_meter import MemoryMeter
from pocketmind.trainer.speed.parallel import Parallel
from pocketmind.trainer.speed.processes import Processes
from pocketmind.trainer.train_pretrain import STAGE


def bare_run(model, config, plan, objective=next_token_loss, stage=STAGE, dtype=torch.float32, device="cpu"):
    """It trains a copy of the model."""
    device = torch.device(device)
    model, processes = copy.deepcopy(model).to(device), Processes(device)
    plan.apply(model)
    if plan.compiled:
        assert not (failure := compile_model(model, dtype, plan.token_budget)), failure
    parts = {
        "stage": stage,
        "config": config,
        "objective": objective,
        "model": model,
        "optimizer": Optimizer(model, config, dtype),
        "total_steps": 100,
        "progress": Progress(),
        "processes": processes,
        "parallel": Parallel(model, processes, use_fsdp=False),
        "dtype": dtype,
        "scaler": torch.GradScaler(device.type, init_scale=2.0**10, enabled=dtype == torch.float16),
        "plan": plan,
        "meter": MemoryMeter(device, list),
        "clock": Clock(),
    }
    return Run(**{**dict.fromkeys(field.name for field in fields(Run)), **parts})


def flat_gradient(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([(p.grad if p.grad is not None else 0 * p).flatten().cpu() for p in trained])
