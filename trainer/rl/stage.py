"""What GRPO, PPO and agent training have in common. Their scripts each add an algorithm."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pocketmind.dataset.prompts import PROMPTS
from pocketmind.errors import InputError
from pocketmind.model.generation.answer import learned_to_think
from pocketmind.model.generation.tools import Toolbox
from pocketmind.trainer.config import TrainConfig, settings_in
from pocketmind.trainer.stage import Score, Stage, lazy

if TYPE_CHECKING:
    from pocketmind.model.store.weights import Weights


def check_rl_flags(config: TrainConfig) -> None:
    from pocketmind.trainer.rl.rewards import load_reward

    if config.rollout_engine == "sglang":
        raise InputError(
            "--rollout_engine sglang is not supported: PocketMind writes its replies itself, as one batch, "
            "from the weights that it is training. Leave that flag and the --sglang_* ones out."
        )
    if not config.has_base:
        raise InputError("Reinforcement learning improves a model that can already chat. Give --from_weight.")
    Toolbox(config.tools)
    for name in config.reward:
        load_reward(name, config)


def with_thinking_ratio(config: TrainConfig, start: "Weights", usual: float = 0.9) -> TrainConfig:
    """A model that cannot close a <think> block gives no answer after one, and so earns nothing."""
    learned = learned_to_think(start.origin, start.chat_format.think_block)
    if config.thinking_ratio and learned is False:
        raise InputError(
            f"{config.from_weight} never learned to think, so it would give no answer after --thinking_ratio "
            'opens a <think> block. Leave the flag out, or first fine-tune on data with "reasoning_content".'
        )
    if config.thinking_ratio is None:
        return replace(config, thinking_ratio=usual if learned else 0.0)
    return config


RL = Stage(
    name="rl",
    defaults=TrainConfig(
        from_weight="full_sft",
        data_path=("rlaif.jsonl",),
        overlong="drop",
        accumulation_steps=1,
        learning_rate=2e-5,
        thinking_ratio=None,
        lora_targets=("all",),
        max_seq_len=768,
        max_gen_len=1024,
    ),
    encoder=PROMPTS,
    per_token=False,
    shares_prefixes=True,  # the replies to one prompt
    fast_lr_scale=0.01,
    gentle_lr=2e-6,
    loss_noise=5,
    settings=settings_in("RL", "LoRA"),
    main_flags=("reward", "num_generations", "max_gen_len"),
    unused_flags=("debug_log_ratio", "sglang_base_url", "sglang_model_path", "sglang_shared_path"),
    aliases={"temperature": "sampling_temperature", "lora_name": "save_weight"},
    settle=with_thinking_ratio,
    learn=lazy("rl.source:learn"),
    validate=lazy("rl.source:validate"),
    score=Score("reward", -1, lambda best: 0.1, "too high a --learning_rate, or too small a --batch_size"),
    most_held_out=128,  # each is answered at every validation
)
