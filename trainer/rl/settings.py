"""What the RL stages check and settle before they start."""

from dataclasses import replace

from pocketmind.errors import InputError
from pocketmind.model.generation.thinking import learned_to_think
from pocketmind.model.generation.tools import Toolbox
from pocketmind.model.weights import Weights
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.rl.rewards import load_reward
from pocketmind.trainer.stage import Stage

HELD_OUT_PROMPTS = 128  # at most: each is answered at every validation


def check_rl_flags(stage: Stage, config: TrainConfig) -> None:
    if config.rollout_engine == "sglang":
        raise InputError(
            "--rollout_engine sglang is not supported: PocketMind writes its replies itself, as one batch, "
            "from the weights that it is training. Leave that flag and the --sglang_* ones out."
        )
    if config.from_weight.lower() == "none":
        raise InputError("Reinforcement learning improves a model that can already chat. Give --from_weight.")
    if "GRPO" in stage.flag_groups and config.num_generations < 2:
        raise InputError("--num_generations must be at least 2: each reply is judged against its group.")
    if "PPO" in stage.flag_groups and config.use_fsdp:
        raise InputError("PPO's critic cannot be sharded. Leave --use_fsdp out, or use train_grpo.py.")
    if "Agent" in stage.flag_groups and not config.tools:
        raise InputError("An agent needs --tools: calculator, or a .py file of functions.")
    if config.max_total_len and config.max_total_len <= config.max_seq_len + 8:
        raise InputError(
            f"--max_total_len {config.max_total_len} leaves no room after a prompt of --max_seq_len "
            f"{config.max_seq_len}. Raise the first, or lower the second."
        )
    Toolbox(config.tools)
    for name in config.reward:
        load_reward(name, config)


def with_thinking_ratio(config: TrainConfig, stage: Stage, start: Weights) -> TrainConfig:
    """A model that cannot close a <think> block gives no answer after one, and so earns nothing."""
    learned = learned_to_think(start.origin, start.chat_format.think_block)
    if config.thinking_ratio and learned is False:
        raise InputError(
            f"{config.from_weight} never learned to think, so it would give no answer after --thinking_ratio "
            'opens a <think> block. Leave the flag out, or first fine-tune on data with "reasoning_content".'
        )
    if config.thinking_ratio is None:
        return replace(config, thinking_ratio=stage.thinking_ratio if learned else 0.0)
    return config
