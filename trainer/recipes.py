"""The fast recipe: what it switches on, and the batch size and learning rates that it derives.

docs/performance.md has the measurements behind the constants.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pocketmind.model.config import LMConfig
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.stage import Stage

if TYPE_CHECKING:
    from numpy.typing import NDArray

DERIVED = (
    "batch_size",
    "accumulation_steps",
    "learning_rate",
    "adamw_learning_rate",
    "warmup_steps",
    "final_gain",
    "table_decay",
)
FAST: dict[str, Any] = {
    "optimizer": "muon",
    "adam_beta1": 0.8,  # embeddings learn sooner with a short memory; by 0.5 wide ones oscillate
    "adam_beta2": 0.95,
    "schedule": "hold_decay",
    "zero_init": True,
    **dict.fromkeys(DERIVED),
}

FEWEST_STEPS = 100
STEP_SCALE = 3.5
MUON_LR = 0.003  # at width 128 and small steps; a wider model takes less
ADAMW_OVER_MUON = 6.0  # an embedding row is updated rarely, so it needs longer strides
LORA_OVER_FULL = 10  # an adapter starts from zero, and has few weights to move
FIRST_LOGITS_STD = 0.64  # with larger gains, a small change in the output layer does more


def best_step_tokens(run_tokens: float) -> float:
    """A longer run gains more from less noisy steps than from more of them."""
    return STEP_SCALE * math.sqrt(run_tokens)


def lr_growth(step_tokens: float) -> float:
    """A less noisy step can be a longer one, up to a point. The embeddings gain nothing from it."""
    return min(2.0, max(1.0, math.sqrt(step_tokens / 2000)))


def with_enough_steps(
    config: TrainConfig, lengths: "NDArray[Any]", processes: int, token_limit: float
) -> TrainConfig:
    """A default batch suits MiniMind's data. With little data or time, it would leave too few steps."""
    is_set = config.given & {"batch_size", "accumulation_steps", "max_steps"}
    if is_set or config.max_gen_len:  # RL compares the replies of a step, and its batches are small already
        return config
    mean_length = float(lengths.mean())
    samples = min(config.epochs * len(lengths), token_limit / mean_length)
    most = max(1, int(samples / FEWEST_STEPS / processes))
    if config.batch_size is None:  # the fast recipe's
        is_over = best_step_tokens(samples * mean_length) / mean_length / processes > most
        return replace(config, batch_size=most) if is_over else config
    accumulation = min(config.accumulation_steps or 1, math.ceil(most / config.batch_size))
    batch_size = min(config.batch_size, most // accumulation)
    return replace(config, batch_size=batch_size, accumulation_steps=accumulation)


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
    lr = stage.fast_lr_scale * MUON_LR * math.sqrt(128 / d_model) * (1 if config.optimizer == "muon" else 0.5)
    growth = lr_growth(step_samples * mean_length)
    lr = config.learning_rate or _round(lr * growth)
    derived: dict[str, Any] = {
        "batch_size": batch_size,
        "accumulation_steps": accumulation,
        "learning_rate": lr,
        "adamw_learning_rate": _round(ADAMW_OVER_MUON * lr / growth) if config.optimizer == "muon" else None,
        "warmup_steps": min(100, steps // (50 if config.recipe == "fast" else 10)),
        "final_gain": _round(FIRST_LOGITS_STD / (0.02 * math.sqrt(d_model))),  # embeddings start at 0.02
    }
    if model.architecture == "plus" and not config.has_base:
        given = config.adamw_learning_rate if config.optimizer == "muon" else None
        table_lr = given or derived["adamw_learning_rate"] or lr
        derived["table_decay"] = forgetful_decay(table_lr, samples / step_samples)
    return replace(
        config, **{name: value for name, value in derived.items() if getattr(config, name) is None}
    )


def forgetful_decay(lr: float, steps_per_pass: float) -> float:
    """The weight decay under which a table's row fades within a fifth of a pass, unless it is used again.

    A rare bigram's row would otherwise store the token that followed it, and a second pass recite that.
    """
    return _round(1 / (lr * max(10, steps_per_pass / 5)))


def with_gentle_lr(config: TrainConfig, stage: Stage) -> TrainConfig:
    """Our defaults suit a small model that is still learning. They would undo a fully trained one."""
    lr = stage.gentle_lr * (LORA_OVER_FULL if config.lora_rank and not stage.defaults.lora_rank else 1)
    adamw_lr = config.adamw_learning_rate or (lr if config.optimizer == "muon" else None)
    return replace(config, learning_rate=lr, adamw_learning_rate=adamw_lr)


def _round(value: float) -> float:
    return float(f"{value:.2g}")
