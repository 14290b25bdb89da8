"""Replies are costly to write, so RL may update the weights several times from one step's."""

from collections.abc import Callable, Iterator

import numpy as np

from pocketmind.dataset.batches import Sample
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.rl.source import ReplySource
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.speed.processes import Metrics


def learn(run: Run, replies: list[Sample], update: Callable[[list[Sample]], Metrics]) -> Metrics:
    """Returns the figures of the replies, and the metrics of the last update."""
    for mini_batch in mini_batches(replies, run.config, run.step):
        metrics = update(mini_batch)
        if metrics.get("approx_kl", 0) > run.config.early_stop_kl:  # the replies say little about this policy
            break
    assert isinstance(run.source, ReplySource)
    return run.source.figures | metrics


def mini_batches(replies: list[Sample], config: TrainConfig, step: int) -> Iterator[list[Sample]]:
    size = config.mini_batch_size or len(replies)
    for iteration in range(config.update_iters):
        order = np.random.RandomState([config.seed, step, iteration]).permutation(len(replies))
        for first in range(0, len(replies), size):
            yield [replies[i] for i in sorted(order[first : first + size])]
