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
    from torch import nn

DERIVED = ("batch_size", "accumulation_steps", "learning_rate", "adamw_rate", "weight_decay", "warmup_steps")
FAST: dict[str, Any] = {"optimizer": "muon", "schedule": "hold_decay", **dict.fromkeys(DERIVED)}


STEP_SCALE = 3.5
MUON_RATE = 0.003  # at width 128 and small steps; a wider model takes less
ADAMW_OVER_MUON = 6.0  # an embedding row is updated rarely, so it needs longer strides


def start_as_identity(model: "nn.Module") -> None:
    """With its output projections at zero a block adds nothing, so the first steps have no noise to undo."""
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            parameter.detach().zero_()


def best_step_tokens(run_tokens: float) -> float:
    """A longer run gains more from less noisy steps than from more of them."""
    return STEP_SCALE * math.sqrt(run_tokens)


def rate_growth(step_tokens: float) -> float:
    """A less noisy step can be a longer one, up to a point. The embeddings gain nothing from it."""
    return min(2.0, max(1.0, math.sqrt(step_tokens / 2000)))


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
        step_tokens = best_step_tokens(config.epochs * samples * mean_length)
        if config.max_steps:  # tokens = steps x B and B = c sqrt(tokens), so B = c^2 steps
            step_tokens = STEP_SCALE**2 * config.max_steps
        step_tokens = min(step_tokens, best_step_tokens(token_limit))
        per_process = max(1, round(min(step_tokens / mean_length, samples) / processes))
        accumulation = accumulation or math.ceil(per_process / 128)
        batch_size = math.ceil(per_process / accumulation)
    accumulation = accumulation or 1

    step_samples = batch_size * accumulation * processes
    steps = config.max_steps or config.epochs * math.ceil(samples / step_samples)
    steps = max(1, int(min(steps, token_limit / (step_samples * mean_length))))
    rate = stage.fast_rate * MUON_RATE * math.sqrt(128 / d_model) * (1 if config.optimizer == "muon" else 0.5)
    growth = rate_growth(step_samples * mean_length)
    rate = config.learning_rate or _round(rate * growth)
    derived: dict[str, Any] = {
        "batch_size": batch_size,
        "accumulation_steps": accumulation,
        "learning_rate": rate,
        "adamw_rate": _round(ADAMW_OVER_MUON * rate / growth) if config.optimizer == "muon" else None,
        "weight_decay": 0.1,
        "warmup_steps": min(100, steps // (50 if config.recipe == "fast" else 10)),
    }
    return replace(
        config, **{name: value for name, value in derived.items() if getattr(config, name) is None}
    )


def _round(value: float) -> float:
    return float(f"{value:.2g}")
