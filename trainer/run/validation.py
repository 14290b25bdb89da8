"""Looking at the model without training it: the held-out metrics, and a few generated texts."""

import math
import re
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, TypeVar

import torch

from pocketmind.dataset.batches import Batch, FileSource, Sample, collate_fn
from pocketmind.dataset.mixing import Mixture
from pocketmind.errors import RunError
from pocketmind.hardware import mixed_precision
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.texts import generate_replies
from pocketmind.model.loading import LoadedModel
from pocketmind.trainer.run.best import note_validation
from pocketmind.trainer.run.divergence import is_spike
from pocketmind.trainer.run.recovery import OutOfMemoryGuard, largest_failure
from pocketmind.trainer.run.state import Diverged, Run
from pocketmind.trainer.speed.allocator import release_memory
from pocketmind.trainer.speed.compiling import uncompiled
from pocketmind.trainer.speed.shared_prefixes import share_prefixes

T = TypeVar("T")
Means = dict[str, float]


class NoRoomToEvaluate(RunError):
    pass


def affordable_interval(files: FileSource, replies: int = 1) -> int:
    """A held-out sample costs a third of a training one. Hundreds of steps that keep them under 5%."""
    steps = len(files.validation) / 3 / 0.05 / (files.step_size * replies)
    return 100 * max(1, math.ceil(steps / 100))


@torch.no_grad()
def evaluate(
    run: Run, samples: Sequence[Sample], score: Callable[[Batch], T], bar: Any = None, runs_model: bool = True
) -> list[T]:
    """`score` of each micro-batch of this process's part. Running out of memory leaves the plan alone."""
    run.model.eval()
    mine, budget, pauses = run.processes.my_part(samples), run.plan.token_budget, [0, 1]
    while True:
        batches, results = collate_fn(mine, budget, run.config.max_batch_size), []
        with (
            OutOfMemoryGuard() as guard,
            mixed_precision(run.device, run.dtype),
            uncompiled(run.plan.compiled),
        ):
            run.parallel.keep_in_step(len(batches) * runs_model)  # no other network is sharded
            for batch in batches:
                results.append(score(share_prefixes(batch, run.model.config).to(run.device)))
                if bar is not None:
                    bar.update(len(batch.sample_ids) * run.processes.count)
        largest = largest_failure(run, guard, batches)
        run.parallel.reshard()
        if largest is None:
            return results
        if not largest and not pauses:
            raise NoRoomToEvaluate(
                "Out of memory while scoring, even one sample at a time. Any checkpoint is intact. Free some "
                "memory, or lower --max_seq_len."
            )
        release_memory(run.device)
        time.sleep(0 if largest else pauses.pop(0))
        budget = max(1, min(budget, largest) // 2)
        message = f"Out of memory while scoring: trying again with micro-batches of {budget} tokens."
        run.reporter.event(run.progress.step, "out_of_memory", message)


def validate(run: Run) -> None:
    """Log the objective's means over the held-out samples. Raises Diverged if the weights are ruined."""
    progress = run.progress
    try:
        samples = run.source.held_out()
        samples, means, by_source = _measure(run, samples)
        if run.stage.is_rl:
            if means:
                run.reporter.validation(_line(run, means, by_source))
                note_validation(run, -means["reward"])
            return
        # A high held-out loss may be mere overfitting. Ruined weights also fail on what they just learned.
        in_doubt = run.last_learned and (not means or is_spike(run, means["loss"], samples))
        if in_doubt and is_spike(run, _means(run, run.last_learned)["loss"], run.last_learned):
            raise Diverged
    except NoRoomToEvaluate:  # training may still fit, and matters more
        message = f"Out of memory: step {progress.step} has no validation. Training is not affected."
        run.reporter.event(progress.step, "out_of_memory", message)
        return
    if not means:
        return
    if not math.isfinite(means["loss"]):
        raise Diverged
    line = _line(run, means, by_source)
    if run.stage.per_token:  # bits per byte of text, unlike loss per token, compare across tokenizers
        sizes = run.description.tokenizer.token_bytes()
        text_bytes = sum(int(sizes[ids[mask]].sum()) for sample in samples for ids, mask in sample.sequences)
        line["val_bpb"] = means["loss"] * run.stage.count(samples) / math.log(2) / max(1, text_bytes)
    run.reporter.validation(line)
    note_validation(run, means["loss"])
    if progress.finished or (progress.step and run.clock.may_generate(progress, run.total_steps)):
        _generate_for_report(run, samples[:2])


def _measure(run: Run, samples: list[Sample]) -> tuple[list[Sample], Means, list[Means]]:
    """The samples that the run is judged by, their means, and with --data_weights each source's."""
    data, sources = run.files.validation, len(run.config.data_weights)
    if not isinstance(data, Mixture):
        return samples, _means(run, samples), []
    groups = [samples[start:end] for start, end in pairwise(data.starts)]
    each = [_means(run, group) for group in groups]
    if len(groups) > sources:  # a --val_path for them all
        return groups[-1], each[-1], each[:sources]
    parts = [
        (run.stage.count(g) / run.stage.count(samples), means)
        for g, means in zip(groups, each, strict=True)
        if g
    ]
    return samples, {name: sum(w * means[name] for w, means in parts) for name in max(each, key=len)}, each


def _line(run: Run, means: Means, by_source: list[Means]) -> dict[str, Any]:
    line: dict[str, Any] = {
        "step": run.progress.step,
        **{f"val_{name}": mean for name, mean in means.items()},
    }
    if by_source:
        name = "reward" if run.stage.is_rl else "loss"
        line[f"val_{name}_by_source"] = [source.get(name) for source in by_source]
    return line


def _means(run: Run, samples: Sequence[Sample]) -> Means:
    if not samples:
        return {}
    if run.stage.is_rl:  # its loss only points the way. Its held-out replies come with their own figures
        return {
            name: fmean(float(sample.extras[name][0]) for sample in samples) for name in samples[0].extras
        }

    def score(batch: Batch) -> dict[str, torch.Tensor]:
        loss, metrics = run.objective(run.model, batch, run.config)
        return {"loss": loss, **metrics}

    totals = run.processes.add_up(evaluate(run, samples, score))
    return {name: float(total) / run.stage.count(samples) for name, total in totals.items()}


def _generate_for_report(run: Run, samples: Sequence[Sample]) -> None:
    """Continue the samples' prompts. Sharded weights cannot generate on one process."""
    if run.parallel.sharded or not run.processes.is_main:
        return
    about, prompts = run.description, []
    for sample in samples:
        ids, mask = sample.sequences[0]
        prompts.append(ids[: int(mask.argmax()) if about.is_chat else min(12, len(ids) - 1)].tolist())
    loaded = LoadedModel(run.model.eval(), about.tokenizer, about.chat_format)
    try:
        with OutOfMemoryGuard(), uncompiled(run.plan.compiled):
            # So few tokens would not repay recording a graph, which empties the allocator's cache.
            for reply in generate_replies(loaded, prompts, Sampling(48, seed=0), cuda_graphs=False):
                run.reporter.sample(run.progress.step, as_turns(run, reply.prompt), reply.text)
    except RunError:  # not finite: the loop's own checks deal with that
        return


def as_turns(run: Run, prompt: Sequence[int]) -> str:
    """A chat as `user: ...` lines."""
    tokenizer = run.description.tokenizer
    if not run.description.is_chat:
        return tokenizer.decode(prompt, skip_markers=True)
    text = tokenizer.decode(prompt).replace(tokenizer.end_token, "")
    return re.sub(re.escape(tokenizer.start_token) + r"(\w+)\n", r"\1: ", text).strip()
