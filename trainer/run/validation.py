"""Looking at the model during a run: the held-out figures, and a few generated samples."""

import math
from typing import Any

import torch

from dataset.collate import collate_fn
from dataset.steps import share_out
from model.errors import RunError
from model.generation.generator import generate_replies
from model.generation.sampling import Sampling
from model.loading import LoadedModel
from trainer.run.state import Run
from trainer.step import Stepper


def affordable_interval(run: Run) -> int:
    """A held-out sample costs a third of a training one. Hundreds of steps that keep them under 5%."""
    steps = len(run.data.validation) / 3 / 0.05 / run.steps.size
    return 100 * max(1, math.ceil(steps / 100))


def validate(run: Run, stepper: Stepper) -> dict[str, Any]:
    """One line of metrics.jsonl: the objective's figures as means over the held-out samples."""
    engine, processes, step = run.engine, run.processes, run.progress.step
    samples = run.data.held_out(range(len(run.data.validation)))
    mine = share_out(samples, processes.count)[processes.rank]
    while True:
        batches = collate_fn(mine, engine.plan.token_budget, run.config.max_batch_size)
        sums = stepper.unless_out_of_memory(lambda: engine.measure(batches))  # noqa: B023 - called at once
        if stepper.all_fitted(sums is not None, batches, step):
            break
    totals = processes.add_up(sums or {})
    count = engine.objective.count(samples)
    line = {"step": step, **{f"val_{name}": float(total) / count for name, total in totals.items()}}
    if engine.objective.per_token:
        # Bits per byte of text, unlike loss per token, can be compared across tokenizers.
        sizes = torch.from_numpy(run.product.tokenizer.token_bytes())
        text_bytes = sum(
            int(sizes[ids[flags]].sum()) for sample in samples for ids, flags in sample.sequences
        )
        line["val_bpb"] = float(totals["loss"]) / math.log(2) / max(1, text_bytes)
    return line


def write_samples(run: Run, stepper: Stepper) -> None:
    """Continue two held-out prompts for the report. Sharded weights cannot generate on one process."""
    if run.engine.sharded or not run.processes.is_first:
        return
    prompts = []
    for sample in run.data.held_out(range(min(2, len(run.data.validation)))):
        ids, supervised = sample.sequences[0]
        given = int(supervised.argmax()) if run.product.is_chat else min(12, len(ids) - 1)
        prompts.append(ids[:given].tolist())
    tokenizer = run.product.tokenizer
    loaded = LoadedModel(run.engine.model.eval(), tokenizer, run.product.chat_format)
    try:
        with run.engine.eager():
            replies = stepper.unless_out_of_memory(
                lambda: generate_replies(loaded, prompts, Sampling(48, seed=0))
            )
    except RunError:  # not finite: the loop's own checks deal with that
        return
    for reply in replies or ():
        stepper.reporter.sample(
            run.progress.step, tokenizer.decode(reply.prompt, skip_markers=True), reply.text
        )
