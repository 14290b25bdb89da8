"""What a run says of itself: as it starts, after a step, and as it ends."""

import math

from pocketmind.dataset.preparing import leaks
from pocketmind.trainer.config import MB
from pocketmind.trainer.report.status import Status
from pocketmind.trainer.run.best import end_with_best
from pocketmind.trainer.run.checkpoints import wait_for_writer
from pocketmind.trainer.run.coverage import data_seen, data_to_be_seen
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.speed.flops import device_peak_tflops
from pocketmind.trainer.speed.processes import Metrics


def log_start(run: Run, token_limit: float) -> None:
    config, plan, shape, files, say = run.config, run.plan, run.model.config, run.files, run.reporter.say
    in_adapter = sum(p.numel() for p in run.optimizer.parameters) if config.lora_rank else 0
    adapter = f", and an adapter of {in_adapter:,}" if in_adapter else ""
    parameters = run.model.count_parameters() - in_adapter
    say(f"Model: {parameters:,} parameters ({shape.d_model} x {shape.n_layers}){adapter}")
    if shape.architecture == "plus":
        say("With --architecture plus it runs only in PocketMind: no format that we export to can hold it.")
    say(f"Training data: {files.train.summary()}")
    say(f"Held out: {files.validation.summary() if len(files.validation) else 'nothing'}")
    for warning in files.train.warnings(run.description.tokenizer):
        say(warning)
    leaked, held_out = leaks(files.train, files.validation)
    if leaked:
        say(
            f"WARNING: {leaked:,} of the {held_out:,} held-out records are in the training data too, so the "
            "held-out figures will flatter the model. --dedup exact takes them out of training."
        )
    if config.drop_last and not config.data_weights and (left_out := len(files.train) % files.step_size):
        say(f"--drop_last drops {left_out:,} samples from each epoch.")
    limit = f" or {config.max_minutes:g} minutes" if config.max_minutes else ""
    int8 = ", int8 matmuls" if plan.int8 else ""
    step_size = files.step_size if config.data_weights else min(files.step_size, len(files.train))
    unit = f"prompts x {config.num_generations} replies" if run.stage.is_rl else "samples"
    say(
        f"Run: {run.total_steps:,} steps{limit} of {step_size:,} {unit}, {config.optimizer} at "
        f"{config.learning_rate:g}; micro-batches of up to {plan.token_budget:,} tokens, activation "
        f"checkpointing {plan.checkpointing}, {'compiled' if plan.compiled else 'not compiled'}{int8}"
    )
    say(data_to_be_seen(run, token_limit))
    say(f"Report: {run.folder.path / 'report.html'}")
    if run.progress.step:
        run.reporter.event(run.progress.step, "resume", f"Resuming from step {run.progress.step}.")


def log_step(run: Run, metrics: Metrics) -> None:
    progress = run.progress
    name = "reward" if run.stage.is_rl else "loss"
    figure = f"{name} {(run.source_metrics | metrics)[name]:.3f}"
    run.reporter.advance(progress.step, figure, run.clock.seconds_left(progress, run.total_steps))
    if progress.step == 1 or run.is_due(run.config.log_interval):
        perplexity = {"perplexity": math.exp(min(metrics["loss"], 700))} if run.stage.per_token else {}
        tokens_per_s, tflops = run.clock.speeds(progress)
        peak = device_peak_tflops(run.device, run.dtype)
        line = {
            "step": progress.step,
            **run.source_metrics,
            **metrics,
            **perplexity,
            "tokens": progress.tokens,
            "tokens_per_s": round(tokens_per_s, 1),
            "tflops": tflops,
            **({"mfu": tflops / (peak * run.processes.count)} if peak else {}),
            "peak_memory_mb": round(run.meter.peak_bytes() / MB, 1),
            "elapsed_s": round(progress.elapsed, 3),
        }
        run.reporter.training(line)


def status_now(run: Run) -> Status:
    progress = run.progress
    left = run.clock.seconds_left(progress, run.total_steps) or None  # unknown until a step has been timed
    return Status("running", progress.step, run.total_steps, progress.tokens, progress.elapsed, left)


def log_ending(run: Run) -> int:
    """Returns the exit code, once the last checkpoint is on the disk."""
    wait_for_writer(run)
    progress = run.progress
    if not progress.finished:
        return 128 + run.stop_signal
    run.reporter.bar.close()
    skipped = f", {progress.skipped} of them skipped" if progress.skipped else ""
    run.reporter.say(data_seen(run))
    end_with_best(run)
    if progress.rollbacks:
        run.reporter.say(
            f"Warning: this run diverged, and got to its end only at {0.5**progress.rollbacks:g} of its "
            "learning rate. One that starts with a lower --learning_rate may well end better."
        )
    run.reporter.say(
        f"Finished {progress.step} steps{skipped} in {progress.elapsed:.0f} s: {run.folder.weights_path}"
    )
    return 0
