"""--preset auto: from the data's size and this device's speed to a shape, once for each run."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from pocketmind.allocator import release_memory, tune_cpu_memory
from pocketmind.errors import InputError, is_out_of_memory
from pocketmind.model.config import LMConfig
from pocketmind.model.store.building import new_model, skeleton
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.distributed.processes import Processes
from pocketmind.trainer.recipes import STEP_SCALE
from pocketmind.trainer.speed.compiling import trial_pass
from pocketmind.trainer.speed.execution import memory_limit
from pocketmind.trainer.speed.flops import flops_per_token, typical_flops
from pocketmind.trainer.speed.memory_estimate import Workload, can_fit
from pocketmind.trainer.speed.plan import Plan
from pocketmind.trainer.stage import Stage
from pocketmind.trainer.start import inputs, scaling

_CHOSEN = ("d_model", "n_layers", "n_heads")
_ROUNDS = 4  # of timing the shapes in turn: a shared machine can be slow for just one shape's turn
_IN_PASSES = 0.8  # of a run's time; the rest is the optimizer, validation and saving


def with_auto_shape(
    stage: Stage, config: TrainConfig, dtype: torch.dtype, processes: Processes, choose_again: bool
) -> TrainConfig:
    """The choice goes into `shape`, and so into config.yaml, where a resume finds it."""
    if config.preset != "auto" or config.has_base or config.shape.keys() >= {*_CHOSEN}:
        return config
    if given := [name for name in _CHOSEN if name in config.shape]:
        raise InputError(f"--preset auto chooses {given[0]} itself. Leave out one of the two flags.")
    assert config.save_weight is not None
    folder, name = inputs.out_dir(config), config.save_weight
    earlier = None if choose_again else processes.from_main(lambda: earlier_choice(folder, name))
    return replace(config, shape={**config.shape, **(earlier or _choose(stage, config, dtype, processes))})


def earlier_choice(out_dir: Path, name: str) -> dict[str, Any] | None:
    """That of the latest run of this name that --preset auto began."""
    pattern = re.escape(name) + r"_\d+(_moe)?"
    paths = [path for path in out_dir.glob("*/config.yaml") if re.fullmatch(pattern, path.parent.name)]
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
            settings = yaml.safe_load(path.read_bytes())
            if settings["preset"] == "auto":
                return {key: settings[key] for key in _CHOSEN}
    return None


def _choose(stage: Stage, config: TrainConfig, dtype: torch.dtype, processes: Processes) -> dict[str, int]:
    blank = processes.from_main(lambda: inputs.blank_weights(config, None))
    lengths = inputs.read_data(stage, config, blank)[0].epoch_lengths
    data_tokens, longest = float(lengths.sum()), int(lengths.max())
    planned = config.epochs * data_tokens
    if config.max_steps and config.batch_size:
        step_size = config.batch_size * (config.accumulation_steps or 1) * processes.count
        planned = config.max_steps * min(step_size, len(lengths)) * float(lengths.mean())
    elif config.max_steps:
        planned = (STEP_SCALE * config.max_steps) ** 2

    def shape(width: int) -> LMConfig:
        chosen = replace(config, shape={**config.shape, **scaling.SHAPES[width]})
        return inputs.new_shape(chosen, blank.tokenizer.vocab_size)

    def widths_that_fit() -> Iterator[int]:
        limit = min(processes.gather(memory_limit(config, processes.device)))
        for index, width in enumerate(scaling.SHAPES):
            work = Workload(shape(width), config, processes.device.type, dtype.itemsize, processes.count)
            if index and not can_fit(work, longest, limit):  # if the smallest cannot, the run itself says so
                return
            yield width

    widths = list(widths_that_fit())
    fastest: dict[int, float] = {}

    def in_time(width: int) -> float:
        fastest[width] = max(fastest.get(width, 0), tokens_in_time(config, shape(width), dtype, processes))
        return fastest[width]

    for _ in range(_ROUNDS if config.max_minutes else 1):
        width, tokens = scaling.best_width(widths, planned, data_tokens, in_time)
    model = shape(width)
    reason = f"{config.max_minutes:g} minutes on this device" if tokens < planned else "this data"
    processes.say(
        f"--preset auto chose {width} x {model.n_layers} ({skeleton(model).count_parameters():,} parameters) "
        f"for {reason}, which is about {tokens:,.0f} tokens."
    )
    if scaling.is_extrapolation(width, tokens):
        (narrowest, widest), (fewest, most) = scaling.FITTED_WIDTHS, scaling.FITTED_TOKENS
        processes.say(
            f"That is an extrapolation: its law was fitted on widths of {narrowest} to {widest}, and "
            f"{fewest:,.0f} to {most:,.0f} tokens."
        )
    return scaling.SHAPES[width]


def tokens_in_time(config: TrainConfig, shape: LMConfig, dtype: torch.dtype, processes: Processes) -> float:
    """About how many tokens --max_minutes leaves time for. The slowest process sets the pace."""
    if not config.max_minutes:
        return math.inf
    flops = min(processes.gather(_flops_per_second(shape, dtype, processes.device, bool(config.max_memory))))
    return 60 * config.max_minutes * _IN_PASSES * processes.count * flops / flops_per_token(shape)


def _flops_per_second(shape: LMConfig, dtype: torch.dtype, device: torch.device, sparing: bool) -> float:
    if device.type == "cpu":
        tune_cpu_memory()
    if not shape.builder:  # the other blocks would run just as these do
        shape = replace(shape, n_layers=min(2, shape.n_layers))
    tokens, best = (1024 if device.type == "cpu" else 8192) // (4 if sparing else 1), math.inf
    try:
        model = new_model(shape).to(device)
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
