"""Taking one step, whatever goes wrong in it: out of memory, or numbers that are not finite."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from dataset.collate import MicroBatch, collate_fn
from dataset.steps import load_samples, share_out
from model.errors import RunError
from trainer.run.metrics import Reporter
from trainer.run.state import Run
from trainer.speed.memory_meter import is_out_of_memory, release_memory
from trainer.speed.plan import Plan

T = TypeVar("T")


@dataclass
class Work:
    """One step's micro-batches for this process, and its totals over all of them."""

    step: int
    plan: Plan
    batches: list[MicroBatch]
    count: int  # what the loss is a mean over: supervised tokens, or pairs
    tokens: int


@dataclass
class Outcome:
    work: Work
    figures: dict[str, Any]
    grad_norm: float
    finite: bool


class Stepper:
    def __init__(self, run: Run, reporter: Reporter) -> None:
        self.run, self.engine, self.reporter = run, run.engine, reporter
        self._upcoming: Work | None = None

    def take(self, step: int, rate_share: float) -> Outcome:
        """Compute the step's gradient, and update the weights unless it is not finite."""
        engine, processes = self.engine, self.run.processes
        loss_scale = None  # as it was before any backing off
        while True:
            work = self._work(step)
            figures = self._gradient(work)
            if figures is None:
                continue
            if engine.device.type != "cpu":  # the GPU is still busy, so this costs no time
                self._upcoming = self._work(step + 1)
            scale = engine.scaler.get_scale()
            loss_scale = loss_scale or scale
            grad_norm = engine.reduce()
            figures = processes.add_up(figures)
            finite_loss = math.isfinite(figures.get("loss", 0))
            if finite_loss and not math.isfinite(grad_norm) and scale > 1:
                continue  # only float16's loss scale was too high; it has been halved, so go again
            finite = finite_loss and math.isfinite(grad_norm)
            if not finite and engine.scaler.is_enabled():  # the scale was not to blame
                engine.scaler.load_state_dict({**engine.scaler.state_dict(), "scale": loss_scale})
            with engine.meter.watch("update"):
                for update in engine.optimizer.updates(rate_share) if finite else ():
                    self._insist(update, step)
            return Outcome(work, figures, grad_norm, finite)

    def _work(self, step: int) -> Work:
        run, plan = self.run, self.engine.plan
        if self._upcoming and (self._upcoming.step, self._upcoming.plan) == (step, plan):
            return self._upcoming
        samples = load_samples(run.data.train, run.steps.indices(step))
        if plan.shortened:
            samples = [sample.shortened(plan.length_limit(run.config.max_seq_len)) for sample in samples]
        mine = share_out(samples, run.processes.count)[run.processes.rank]
        batches = self.engine.in_lockstep(collate_fn(mine, plan.token_budget, run.config.max_batch_size))
        return Work(step, plan, batches, self.engine.objective.count(samples), sum(s.length for s in samples))

    def _gradient(self, work: Work) -> dict[str, Any] | None:
        """None if some process ran out of memory. The plan has then shrunk, and the step must be redone."""
        run = self.run
        # Dropout depends on the step alone, so a resumed or repeated step draws the same masks.
        if run.config.dropout:
            torch.manual_seed(hash((run.config.seed, work.step, run.processes.rank)) % 2**63)
        figures = self.unless_out_of_memory(
            lambda: self.engine.accumulate(work.batches, work.count, work.tokens)
        )
        return figures if self.all_fitted(figures is not None, work.batches, work.step) else None

    def unless_out_of_memory(self, attempt: Callable[[], T]) -> T | None:
        try:
            return attempt()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if self.engine.sharded:  # the others are inside a collective; our exit is what releases them
            raise RunError(
                "Out of memory under FSDP. The last checkpoint is intact: run the same command again with "
                "a lower --max_memory, or with --use_checkpoint."
            )
        release_memory(self.engine.device)  # only here, since the exception held the failed pass's tensors
        return None

    def all_fitted(self, fitted: bool, batches: list[MicroBatch], step: int) -> bool:
        """Compare notes. If any process ran out of memory, all of them move to a smaller plan."""
        report = None
        if not fitted:
            shared = [len(batch.tokens) for batch in batches if len(batch.sample_ids) > 1]
            report = max(shared, default=0)
        failures = [size for size in self.run.processes.gather(report) if size is not None]
        if not failures:
            return True
        plan = self.engine.plan
        smaller = plan.after_out_of_memory(max(failures), self.engine.objective.per_token)
        if smaller is None:
            raise RunError(
                f"Out of memory at step {step}, even with one sample at a time and activation checkpointing. "
                "The last checkpoint is intact. Free some memory and run the same command again."
            )
        kind = "shortened" if smaller[0].shortened > plan.shortened else "out_of_memory"
        self.reporter.event(step, kind, f"Out of memory at step {step}: {smaller[1]}. Redoing the step.")
        self.engine.follow(smaller[0])
        self.engine.meter.forget_sizes()
        return False

    def _insist(self, update: Callable[[], object], step: int) -> None:
        """Smaller micro-batches would not help the optimizer; freeing the cache, and a moment, may."""
        for attempt in range(3):
            if self.unless_out_of_memory(lambda: [update()]):
                return
            self.reporter.event(
                step, "out_of_memory", f"Out of memory in step {step}'s update. Trying again."
            )
            time.sleep(attempt)
        raise RunError(
            f"Out of memory in the optimizer at step {step}. The last checkpoint is intact. Free some "
            "memory and run the same command again."
        )
