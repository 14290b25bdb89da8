"""The one object that holds a run's state."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pocketmind.dataset.batches import FileSource, Sample, Source
from pocketmind.model.transformer import Transformer
from pocketmind.model.weights import Weights
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.objectives import Objective
from pocketmind.trainer.optimizers import Optimizer
from pocketmind.trainer.report.metrics import Reporter
from pocketmind.trainer.rl.critic import Critic
from pocketmind.trainer.run.clock import Clock
from pocketmind.trainer.run.folder import RunFolder
from pocketmind.trainer.run.progress import Progress
from pocketmind.trainer.run.signals import StopRequest
from pocketmind.trainer.speed.flops import sequence_flops
from pocketmind.trainer.speed.memory_meter import MemoryMeter
from pocketmind.trainer.speed.parallel import Parallel
from pocketmind.trainer.speed.plan import Plan
from pocketmind.trainer.speed.processes import Processes
from pocketmind.trainer.stage import Stage


class Diverged(Exception):
    """The loss has blown up, and skipping a step will not mend it."""


@dataclass
class Run:
    # What is learned, and from what.
    stage: Stage
    config: TrainConfig
    objective: Objective
    model: Transformer
    critic: Critic | None  # PPO's second network
    optimizer: Optimizer
    files: FileSource
    source: Source  # the files, unless the stage has its own
    total_steps: int
    progress: Progress
    kept: dict[str, Tensor]  # whatever the source wants kept in checkpoints

    # How a step is executed.
    processes: Processes
    parallel: Parallel
    dtype: torch.dtype  # of the matmuls; the weights stay in float32
    scaler: torch.GradScaler  # does nothing unless that is float16
    plan: Plan
    first_plan: Plan  # what the plan returns to, when there is room again
    meter: MemoryMeter

    # Where it is written.
    folder: RunFolder
    reporter: Reporter
    eval_interval: int
    description: Weights  # the file to write, all but its tensors
    record: dict[str, Any]  # what every checkpoint repeats: see stored.py
    clock: Clock = field(default_factory=Clock)
    signals: StopRequest = field(default_factory=StopRequest)
    stop_signal: int = 0  # the one that all the processes have agreed to stop for
    writing: Future[None] | None = None  # a checkpoint on its way to the disk
    best: tuple[float, int] = (math.inf, 0)  # the lowest held-out loss, and its step
    last_learned: list[Sample] = field(default_factory=list)  # the samples of the latest update
    source_metrics: dict[str, float] = field(default_factory=dict)  # what the source wants logged of a step
    scale_before_retry: float | None = None  # float16's loss scale, while lower ones are being tried

    @property
    def device(self) -> torch.device:
        return self.processes.device

    @property
    def step(self) -> int:
        """The number of the step to be taken now, from 1."""
        return self.progress.step + 1

    @property
    def step_seed(self) -> int:
        return hash((self.config.seed, self.step, self.processes.rank)) % 2**63

    @property
    def lr_ceiling(self) -> float:
        """As a fraction of the peak. After --extend, the rate climbs back over a second warm-up."""
        if self.progress.extended is None or self.step <= self.progress.extended[0]:
            return 1.0
        step, fraction = self.progress.extended
        return fraction + (self.step - step) / (self.config.warmup_steps or 1)

    def limit_lr(self, fraction: float) -> float:
        """The schedule's own, unless the run was extended or rolled back. Each rollback halves it."""
        return min(fraction, self.lr_ceiling) * 0.5**self.progress.rollbacks

    @property
    def time_used(self) -> float:
        """The fraction of --max_minutes that has gone."""
        return self.progress.elapsed / self.clock.budget

    def is_due(self, interval: int) -> bool:
        return self.progress.step % interval == 0 or self.progress.finished

    def advance(self, samples: list[Sample]) -> None:
        """Count a step as taken, and decide whether to go on. All must decide alike, so one clock counts."""
        progress, frozen = self.progress, bool(self.config.lora_rank)
        progress.step += 1
        for sample in self.plan.fit(samples, self.config.max_seq_len):
            progress.tokens += sample.length
            for (ids, _), targets in zip(sample.sequences, sample.targets_by_sequence, strict=True):
                self.clock.flops += sequence_flops(self.model.config, len(ids) - 1, targets, frozen)
        signals, times = zip(*self.processes.gather((self.signals.received, self.clock.now())), strict=True)
        self.stop_signal = max(signals)
        self.clock.tick(progress, times[0])
        progress.finished = progress.step == self.total_steps or self.clock.out_of_time(progress)

    def follow(self, plan: Plan) -> None:
        self.plan = plan
        for model in (self.model, self.critic.body) if self.critic else (self.model,):
            plan.apply(model)
        self.meter.forget_sizes()
