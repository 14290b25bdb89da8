"""Replies are costly to write, so RL may learn from a step's several times. Other stages update once."""

from collections.abc import Iterator

import numpy as np

from pocketmind.dataset.batches import Sample
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.speed.processes import Metrics


def updates(samples: list[Sample], config: TrainConfig, step: int) -> Iterator[list[Sample]]:
    """The samples of each of the step's updates."""
    size = config.mini_batch_size or len(samples)
    for iteration in range(config.update_iters):
        order = np.random.RandomState([config.seed, step, iteration]).permutation(len(samples))
        for first in range(0, len(samples), size):
            yield [samples[i] for i in sorted(order[first : first + size])]


def has_moved_too_far(metrics: Metrics, config: TrainConfig) -> bool:
    """From the policy that wrote the replies: they then say little about this one."""
    return not metrics.get("approx_kl", 0) <= config.early_stop_kl
