"""The fast recipe: what it switches on, and the batch size and rates that it derives.

docs/performance.md has the measurements behind the constants.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from model.config import LMConfig
from trainer.config import TrainConfig
from trainer.stage import Stage

if TYPE_CHECKING:
    from numpy.typing import NDArray

DERIVED = ("batch_size", "accumulation_steps", "learning_rate", "adamw_rate", "weight_decay", "warmup_steps")
FAST: dict[str, Any] = {"optimizer": "muon", "schedule": "hold_decay", **dict.fromkeys(DERIVED)}


def derive_settings(
    config: TrainConfig,
    stage: Stage,
    model: LMConfig,
    lengths: "NDArray[Any]",
    processes: int,
    token_limit: float = math.inf,
) -> TrainConfig:
    """Fill in every setting that is still None. `token_limit` is about what --max_minutes allows."""
    samples, mean_length, d_model = len(lengths), float(lengths.mean()), model.d_model
    batch_size, accumulation = config.batch_size, config.accumulation_steps
    if batch_size is None:
        # The best step grows with the square root of the run's tokens: D = steps x B and B = c sqrt(D).
        c = 2.0
        step_tokens = (
            c * c * config.max_steps
            if config.max_steps
            else c * math.sqrt(config.epochs * samples * mean_length)
        )
        step_tokens = min(step_tokens, c * math.sqrt(token_limit))
        per_process = max(1, round(min(step_tokens / mean_length, samples) / processes))
        accumulation = accumulation or math.ceil(per_process / 128)
        batch_size = math.ceil(per_process / accumulation)
    accumulation = accumulation or 1

    step_samples = batch_size * accumulation * processes
    steps = config.max_steps or config.epochs * math.ceil(samples / step_samples)
    steps = max(1, int(min(steps, token_limit / (step_samples * mean_length))))
    rate = stage.fast_rate * 0.008 * math.sqrt(128 / d_model) * (1 if config.optimizer == "muon" else 0.25)
    rate = config.learning_rate or _round(rate)
    derived = {
        "batch_size": batch_size,
        "accumulation_steps": accumulation,
        "learning_rate": rate,
        "adamw_rate": rate if config.optimizer == "muon" else None,
        "weight_decay": 0.1,
        "warmup_steps": min(100, steps // (50 if config.recipe == "fast" else 10)),
    }
    return replace(
        config, **{name: value for name, value in derived.items() if getattr(config, name) is None}
    )


def _round(value: float) -> float:
    return float(f"{value:.2g}")
