"""What a run says of itself: after a step, and as it ends."""

import math
from collections.abc import Iterator
from typing import Any

from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.dataset.prepare.mixing import Mixture
from pocketmind.model.store.origin import doubts, remarks, with_best
from pocketmind.trainer.config import MB, MOST_PASSES, TrainConfig
from pocketmind.trainer.distributed.processes import Metrics
from pocketmind.trainer.report.status import Status
from pocketmind.trainer.run.clock import STOPWATCH
from pocketmind.trainer.run.folder import RunFolder
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.speed.flops import device_peak_tflops
from pocketmind.trainer.stage import Stage


def log_step(run: Run, samples: list[Sample], metrics: Metrics) -> None:
    progress, execution, name = run.progress, run.execution, run.stage.score.name
    figure = f"{name} {metrics[name]:.3f}"
    run.reporter.advance(progress.step, figure, run.clock.seconds_left(progress, run.total_steps))
    if progress.step == 1 or run.is_due(run.config.log_interval):
        is_cross_entropy = run.stage.loss_is_cross_entropy
        perplexity = {"perplexity": math.exp(min(metrics["loss"], 700))} if is_cross_entropy else {}
        tokens_per_s, tflops = run.clock.speeds(progress)
        peak = device_peak_tflops(run.device, execution.dtype)
        batches = collate_fn(samples, execution.plan.token_budget, run.config.max_batch_size)
        line = {
            "step": progress.step,
            **metrics,
            "lr": run.optimizer.param_groups[0]["lr"],
            "padding": sum(batch.filler for batch in batches) / sum(len(batch.tokens) for batch in batches),
            **perplexity,
            "tokens": progress.tokens,
            "tokens_per_s": round(tokens_per_s, 1),
            "tflops": tflops,
            **({"mfu": tflops / (peak * run.processes.count)} if peak else {}),
            "peak_memory_mb": round(execution.meter.peak_bytes() / MB, 1),
            "elapsed_s": round(progress.elapsed, 3),
        }
        run.reporter.training(line)


def status_now(run: Run) -> Status:
    progress, outcome, (best, step) = run.progress, run.outcome, run.saver.best
    if run.ends_with_best:
        outcome = with_best(outcome, step, run.stage.score.sign * best)
    left = run.clock.seconds_left(progress, run.total_steps) or None  # unknown until a step has been timed
    return Status.of(vars(progress), run.total_steps, outcome, left)


def log_ending(run: Run) -> None:
    """Once the last checkpoint is on the disk."""
    STOPWATCH.switch_to("saving")
    run.saver.wait()
    progress, say = run.progress, run.reporter.say
    if not progress.finished:
        return
    run.reporter.bar.close()
    say(data_seen(run))
    outcome = {**run.description.origin, **(status_now(run).outcome or {})}
    for line in how_it_went(outcome, run.stage, run.config, run.folder):
        say(line)
    say(STOPWATCH.summary())
    say(f"Finished {progress.step} steps in {progress.elapsed:.0f} s: {run.folder.weights_path}")


def how_it_went(
    outcome: dict[str, Any], stage: Stage, config: TrainConfig, folder: RunFolder
) -> Iterator[str]:
    """And what to do about it. A run that went as planned has nothing to say."""
    if notes := remarks(outcome):
        yield f"{'Warning: this' if doubts(outcome) else 'This'} run {'; and '.join(notes)}."
    if outcome.get("rollbacks"):
        yield "One that starts with a lower --learning_rate may well end better."
    if outcome.get("shortened"):
        yield "Free some memory or lower --max_seq_len, and add --restart."
    if outcome.get("better"):
        best, to_chat = folder.best_path, "--lora_name" if config.lora_rank else "--weight"
        yield (
            f"To use the best weights, give --from_weight {best} to the next stage, or {to_chat} {best} to "
            f"chat or export. The usual cause is {stage.score.usual_cause}."
        )


def data_seen(run: Run) -> str:
    progress, minutes = run.progress, run.config.max_minutes
    epochs, train = progress.step / run.files.steps_per_epoch, run.files.train
    seen = passes_in_words(epochs)
    if isinstance(train, Mixture):
        seen = f"its sources {', '.join(f'{passes:.3g}' for passes in train.passes(epochs))} times"
    said = f"It saw {seen}, {progress.tokens:,} tokens in all."
    fills_its_time = minutes and not run.config.given & {"epochs", "max_steps"}
    if fills_its_time and progress.step == run.total_steps and run.time_used < 0.95:
        said += (
            f" It ended after {progress.elapsed / 60:.1f} of its {minutes:g} minutes, since past "
            f"{MOST_PASSES} passes a model mostly memorises. Add data, or give --epochs."
        )
    return said


def passes_in_words(passes: float) -> str:
    if passes < 0.995:
        return f"{100 * passes:.2g}% of the data"
    return "all of the data once" if passes < 1.005 else f"the data {passes:.3g} times"
