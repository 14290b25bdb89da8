"""This device's training speed for a shape, measured in a second or two."""

import math
import time
from dataclasses import replace

import torch

from pocketmind.model.config import LMConfig
from pocketmind.model.transformer import Transformer
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.speed.allocator import is_out_of_memory, release_memory, tune_cpu_memory
from pocketmind.trainer.speed.compiling import trial_pass
from pocketmind.trainer.speed.flops import flops_per_token, typical_flops
from pocketmind.trainer.speed.plan import Plan
from pocketmind.trainer.speed.processes import Processes

_IN_PASSES = 0.8  # of a run's time; the rest is the optimizer, validation and saving


def tokens_in_time(config: TrainConfig, shape: LMConfig, dtype: torch.dtype, processes: Processes) -> float:
    """About how many tokens --max_minutes leaves time for. The slowest process sets the pace."""
    if not config.max_minutes:
        return math.inf
    flops = min(processes.gather(_flops_per_second(shape, dtype, processes.device, bool(config.max_memory))))
    return 60 * config.max_minutes * _IN_PASSES * processes.count * flops / flops_per_token(shape)


def _flops_per_second(shape: LMConfig, dtype: torch.dtype, device: torch.device, sparing: bool) -> float:
    if device.type == "cpu":
        tune_cpu_memory()
    shape = replace(shape, n_layers=min(2, shape.n_layers))  # the other blocks would run just as these do
    tokens, best = (1024 if device.type == "cpu" else 8192) // (4 if sparing else 1), math.inf
    try:
        model = Transformer(shape).to(device)
        Plan(tokens).apply(model)
        for _ in range(3):  # the first pass is slow, and any may be disturbed
            start = time.monotonic()
            trial_pass(model, dtype, tokens)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            best = min(best, max(1e-3, time.monotonic() - start))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return typical_flops(device.type)
    del model
    release_memory(device)
    return tokens * flops_per_token(shape) / best
