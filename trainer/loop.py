"""The training loop that every stage shares. `train_step` is the learning; `train` repeats it safely.

What is imported from trainer/run and trainer/speed keeps a run alive or makes it fast, so you can take
each call by its name and read on. Only two last resorts change what is learned, and both say so loudly:
a lower learning rate after divergence, and shorter samples when even one will not fit in memory.
"""

import math
from collections.abc import Callable

import torch
from torch.nn.utils import clip_grad_norm_

from pocketmind.dataset.batches import Sample, Source, collate_fn
from pocketmind.hardware import mixed_precision
from pocketmind.model.moe import balance_loss
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.objectives import Objective
from pocketmind.trainer.optimizers import lr_schedule
from pocketmind.trainer.rl.updates import has_moved_too_far, updates
from pocketmind.trainer.run import divergence, recovery
from pocketmind.trainer.run.checkpoints import save_checkpoint
from pocketmind.trainer.run.state import Diverged, Run
from pocketmind.trainer.run.summary import log_ending, log_step
from pocketmind.trainer.run.validation import validate
from pocketmind.trainer.speed.allocator import release_memory
from pocketmind.trainer.speed.processes import Metrics
from pocketmind.trainer.speed.shared_prefixes import share_prefixes
from pocketmind.trainer.stage import Stage
from pocketmind.trainer.start.build import open_run


def train(
    stage: Stage, config: TrainConfig, objective: Objective, source: Callable[[Run], Source] | None = None
) -> int:
    """Train until the run ends or is told to stop, and return the exit code. `source` replaces the files."""
    # A Run holds all the state: the model, the optimizer, the step reached. It is new, or from a checkpoint.
    with open_run(stage, config, objective, source) as run:
        if run is None:  # it had already finished
            return 0
        while not (run.progress.finished or run.stop_signal):
            try:
                samples = run.source.samples(run.step)  # once, so that a second attempt sees the same ones
                metrics = learn_from(run, samples)
                run.advance(samples)

                if divergence.check_step(run, metrics, samples):
                    log_step(run, metrics)
                if run.is_due(run.eval_interval):
                    validate(run)
                recovery.check_memory(run)
                if run.is_due(run.config.save_interval) or run.stop_signal:
                    save_checkpoint(run)
            except Diverged:
                divergence.roll_back(run)  # to the last checkpoint, at half the learning rate
        return log_ending(run)


def learn_from(run: Run, samples: list[Sample]) -> Metrics:
    """One update from all the samples. Only RL, whose replies are costly, may take several from them."""
    for part in updates(samples, run.config, run.step):
        while (attempt := train_step(run, part)) is None:
            release_memory(run.device)
        if has_moved_too_far(metrics := attempt, run.config):
            break
    return metrics


def train_step(run: Run, samples: list[Sample]) -> Metrics | None:
    """Update the weights once, from these samples. None: nothing was updated, and it must be tried again."""
    model, optimizer, scaler, config = run.model, run.optimizer, run.scaler, run.config

    # 1. Cut the step into micro-batches. With several GPUs, each process takes its part of the samples.
    samples = run.plan.fit(samples, config.max_seq_len)  # cuts off their ends, as that last resort only
    batches = collate_fn(run.processes.my_part(samples), run.plan.token_budget, config.max_batch_size)
    # The loss is a mean over the whole step, so that how the step is cut does not change the gradient.
    # It is a mean over tokens, except in DPO, where it is over pairs.
    count = run.stage.count(samples)
    n_tokens = sum(sample.length for sample in samples)

    # 2. Forward and backward. Each backward() adds its micro-batch's part to every weight's .grad.
    model.train()
    torch.manual_seed(run.step_seed)  # a repeated step draws the same dropout masks
    sums = []
    with recovery.OutOfMemoryGuard() as guard:
        optimizer.zero_grad()
        run.parallel.keep_in_step(len(batches))  # with sharded weights, all must make as many passes
        for batch in batches:
            batch = share_prefixes(batch, model.config).to(run.device)  # faster, and the same result
            with run.meter.watch_batch(batch):
                with mixed_precision(run.device, run.dtype):  # autocast: matmuls in half precision
                    loss, metrics = run.objective(model, batch, config)  # a sum, not a mean
                sums.append({"loss": loss.detach(), **metrics})
                if batch.layout.routing:  # a mixture of experts must also learn to use them evenly
                    weight = count * sum(batch.lengths) / n_tokens  # this micro-batch's part of the step
                    balance, metrics = balance_loss(batch.layout.routing, weight)
                    loss = loss + config.balance_weight * balance
                    sums.append(metrics)
                # Small gradients would round to zero in float16, so there the scaler multiplies the loss.
                scaler.scale(loss / count).backward()
    if recovery.shrink_if_out_of_memory(run, guard, batches):
        return None

    # 3. Add up the processes' gradients, and clip: one odd batch must not throw the weights far.
    run.parallel.sum_gradients()
    scaler.unscale_(optimizer)
    grad_norm = clip_grad_norm_(optimizer.parameters, config.grad_clip or math.inf)
    totals = run.processes.add_up(sums)  # the host first waits for the GPU here
    result: Metrics = {name: (total / count).tolist() for name, total in totals.items()}
    result["grad_norm"] = run.parallel.item(grad_norm)
    if recovery.adjust_loss_scale(run, result):  # scaler.update(); if float16 overflowed, redo the step
        return None

    # 4. Update the weights, unless the loss has blown up: one NaN would spread to them all.
    lr_fraction = lr_schedule(config, run.step, run.total_steps, run.time_used)
    result["lr"] = optimizer.set_lr(run.limit_lr(lr_fraction))
    if divergence.is_sound(run, result, samples):
        with run.meter.watch("update"):
            with recovery.OutOfMemoryGuard() as guard:
                optimizer.step()
            recovery.finish_update(run, guard)  # if memory ran out half-way
    result["padding"] = sum(b.filler for b in batches) / max(1, sum(len(b.tokens) for b in batches))
    return result
