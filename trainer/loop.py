"""The training loop that every stage shares."""

import math
from contextlib import closing
from typing import Any

from trainer.run.clock import Clock
from trainer.run.metrics import Reporter
from trainer.run.recovery import (
    MEMORY_CHECK_INTERVAL,
    StopRequest,
    check_memory,
    note_skipped_step,
    roll_back,
)
from trainer.run.state import Run
from trainer.run.validation import affordable_interval, validate, write_samples
from trainer.schedule import rate_share
from trainer.speed.memory_estimate import MB
from trainer.step import Outcome, Stepper


def train(run: Run) -> int:
    """Train until the run ends or a signal stops it. Returns the exit code."""
    config, processes = run.config, run.processes
    assert config.warmup_steps is not None
    folder = run.folder.path if processes.is_first else None
    reporter = Reporter(folder, config, run.record["id"], run.progress.step, run.total_steps)
    with closing(reporter), StopRequest() as stop:
        stepper, clock = Stepper(run, reporter), Clock(run)
        _announce(run, reporter)
        eval_interval = config.eval_interval or affordable_interval(run)
        stopped_by = 0

        while not run.progress.finished and not stopped_by:
            progress = run.progress
            step = progress.step + 1
            share = rate_share(config.schedule, step, config.warmup_steps, run.total_steps, clock.time_used())
            share *= 0.5**progress.rollbacks
            outcome = stepper.take(step, share)

            progress.step, progress.tokens = step, progress.tokens + outcome.work.tokens
            signals, times = zip(*processes.gather((stop.signal, clock.now())), strict=True)
            stopped_by = max(signals)  # every process must decide alike, so one clock counts
            clock.tick(times[0])
            progress.finished = step == run.total_steps or clock.out_of_time()
            healthy = outcome.finite or not note_skipped_step(run, stepper)

            if outcome.finite:
                reporter.advance(step, float(outcome.figures["loss"]), clock.seconds_left())
                if step == 1 or step % config.log_interval == 0 or progress.finished:
                    reporter.training(_training_line(run, outcome, share, clock))
            if healthy and len(run.data.validation) and (step % eval_interval == 0 or progress.finished):
                line = validate(run, stepper)
                if healthy := math.isfinite(line["val_loss"]):
                    progress.val_loss = line["val_loss"]
                    reporter.validation(line)
                    if progress.finished or clock.may_spend_on_samples():
                        write_samples(run, stepper)
            if step % MEMORY_CHECK_INTERVAL == 0:
                check_memory(run, stepper)
            save_due = step % config.save_interval == 0 and outcome.finite
            if healthy and (save_due or progress.finished or stopped_by):
                if stopped_by and not progress.finished:
                    reporter.event(step, "stop", f"Stopping at step {step}. The same command resumes.")
                healthy = run.save()
            if not healthy:
                roll_back(run, stepper)

        run.wait_for_writer()
    if not run.progress.finished:
        return 128 + stopped_by
    skipped = f", {run.progress.skipped} of them skipped" if run.progress.skipped else ""
    processes.say(
        f"Finished {run.progress.step} steps{skipped} in {run.progress.elapsed:.0f} s: "
        f"{run.folder.weights_path}"
    )
    return 0


def _training_line(run: Run, outcome: Outcome, share: float, clock: Clock) -> dict[str, Any]:
    figures = {name: value.tolist() for name, value in outcome.figures.items()}
    if run.engine.objective.per_token:
        figures["perplexity"] = math.exp(min(figures["loss"], 700))
    filler = sum(batch.filler for batch in outcome.work.batches)
    positions = sum(len(batch.tokens) for batch in outcome.work.batches)
    return {
        "step": run.progress.step,
        **figures,
        "lr": run.engine.optimizer.rate * share,
        "grad_norm": outcome.grad_norm,
        "tokens": run.progress.tokens,
        "tokens_per_s": round(clock.tokens_per_second(), 1),
        "padding": filler / max(1, positions),
        "peak_memory_mb": round(run.engine.meter.peak_bytes() / MB, 1),
        "elapsed_s": round(run.progress.elapsed, 3),
    }


def _announce(run: Run, reporter: Reporter) -> None:
    config, plan, shape = run.config, run.engine.plan, run.engine.model.config
    trained = sum(parameter.numel() for parameter in run.engine.optimizer.parameters)
    adapter = f", and an adapter of {trained:,}" if config.lora_rank else ""
    reporter.say(
        f"Model: {shape.count_parameters():,} parameters ({shape.d_model} x {shape.n_layers}){adapter}"
    )
    reporter.say(f"Training data: {run.data.train.summary()}")
    reporter.say(f"Held out: {run.data.validation.summary() if len(run.data.validation) else 'nothing'}")
    if run.steps.left_out:
        reporter.say(f"--drop_last drops {run.steps.left_out:,} samples from each epoch.")
    limit = f" or {config.max_minutes:g} minutes" if config.max_minutes else ""
    reporter.say(
        f"Run: {run.total_steps:,} steps{limit} of {run.steps.size:,} samples, {config.optimizer} at "
        f"{config.learning_rate:g}; micro-batches of up to {plan.token_budget:,} tokens, activation "
        f"checkpointing {plan.checkpointing}, {'compiled' if plan.compiled else 'not compiled'}"
    )
    if run.progress.step:
        reporter.event(run.progress.step, "resume", f"Resuming from step {run.progress.step}.")
