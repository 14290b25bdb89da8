"""The training loop that every stage shares. `train_step` is the learning, and `train` repeats it safely.

What is imported from the subfolders keeps a run alive or makes it fast, so you can take each call by its
name and read on. Three last resorts change what is learned, and each says so: skipping a step whose loss
has blown up, rolling back at a lower learning rate, and shorter samples when even one will not fit in memory.
Smaller micro-batches change only the rounding, the dropout masks and the MoE balance loss.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_

from pocketmind.dataset.batches import Sample, Source, collate_fn
from pocketmind.errors import Stopped
from pocketmind.hardware import mixed_precision
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.distributed.parallel import gathered
from pocketmind.trainer.objectives import Objective
from pocketmind.trainer.optimizers import lr_schedule
from pocketmind.trainer.run import checkpoints, recovery, summary
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.stage import Stage
from pocketmind.trainer.start.opening import open_run


def train_step(run: Run, samples: list[Sample]) -> dict[str, Any]:
    """Update the weights once, from these samples. Any trouble leaves as an exception.

    `run` holds all the state: the model, the optimizer, the settings and the step reached (run/state.py).
    """
    model, optimizer, config, execution = run.model, run.optimizer, run.config, run.execution

    # 1. Cut the step into micro-batches that fit in memory.
    batches = collate_fn(samples, execution.plan.token_budget, config.max_batch_size, run.processes.my_part)
    count = run.stage.count(samples)  # the whole step's targets; in DPO its pairs, and in RL its replies

    # 2. Forward and backward. Each backward() adds its micro-batch's part to every weight's .grad.
    model.train()
    optimizer.zero_grad()
    torch.manual_seed(run.step_seed)  # a repeated step draws the same dropout masks
    sums = []
    with execution.passes(batches) as micro_batches:  # with several GPUs, it ends by summing their gradients
        for batch in micro_batches:
            with mixed_precision(run.device, execution.dtype):  # autocast: matmuls in half precision
                loss, metrics = run.objective(model, batch.to(run.device), config)  # a sum, not a mean
            # One divisor for the whole step, so how it was cut does not change the gradient.
            # Small gradients would round to zero in float16, so there the scaler multiplies the loss.
            execution.scaler.scale(loss / count).backward()
            sums.append({"loss": loss.detach(), **metrics})

    # 3. Clip: one odd batch must not throw the weights far. (`gathered` matters only under FSDP.)
    execution.scaler.unscale_(optimizer)
    grad_norm = gathered(clip_grad_norm_(optimizer.parameters, config.grad_clip or math.inf))
    means = run.processes.means(sums, count) | {"grad_norm": grad_norm.item()}  # the host waits for the GPU
    recovery.raise_if_unhealthy(run, means, samples)  # overflow, NaN or a spike: no weight has changed yet

    # 4. Update the weights. `limit_lr` lowers the schedule only after a rollback or an --extend.
    fraction = lr_schedule(config, run.step, run.total_steps, run.time_used)
    optimizer.set_lr(run.limit_lr(fraction))  # sets group["lr"], in each of optimizer.param_groups
    optimizer.step()
    return means


def take_step(run: Run) -> None:
    """Learn from the next samples, and log it."""
    samples = run.source.samples(run.step)  # no loader's state decides them, so a resume is exact
    update = partial(recovery.with_recovery, train_step, run)  # it retries, as when memory runs out
    try:
        metrics = run.stage.learn(run, samples, update)  # calls update(samples): once, except in RL
    except recovery.BadStep as fault:
        run.advance(samples)
        recovery.skip_step(run, fault)
    else:
        run.advance(samples, metrics["loss"])
        summary.log_step(run, samples, metrics)


def validate_and_save(run: Run) -> None:
    if run.is_due(run.eval_interval):
        run.stage.validate(run)
    recovery.check_memory(run)
    run.progress.finished = run.progress.ending is not None
    if run.is_time_to_save:
        checkpoints.save_checkpoint(run)


def train(
    stage: Stage,
    config: TrainConfig,
    objective: Objective | None = None,
    source: Callable[[Run], Source] | None = None,
) -> checkpoints.RunFolder:
    """What `pocketmind.train` calls, once it has made the config. The last two replace the stage's own."""
    stage = replace(stage, objective=objective or stage.objective, source=source or stage.source)
    # The run is new, or comes from its last checkpoint.
    with open_run(stage, config) as (folder, run):
        if run is None:  # it had already finished
            return folder
        while not (run.progress.finished or run.stop.agreed):
            try:
                if not run.progress.ending:  # a resumed run may lack only its last validation
                    take_step(run)
                validate_and_save(run)
            except recovery.Diverged:
                recovery.roll_back(run)  # to the last checkpoint, at half the learning rate
        summary.log_ending(run)
    if not run.progress.finished:
        raise Stopped(run.stop.agreed)  # the signal's number
    return folder
