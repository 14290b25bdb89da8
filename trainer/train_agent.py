"""Teach a chat model to use tools: GRPO on whole episodes, in which its calls are really run."""

import sys
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.dataset.prompts import PROMPTS
from pocketmind.trainer.cli.command import run_command
from pocketmind.trainer.cli.flags import read_flags
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.stage import Stage

STAGE = Stage(
    name="agent",
    defaults=TrainConfig(
        save_weight="agent",
        from_weight="full_sft",
        data_path=("agent_rl.jsonl",),
        overlong="drop",
        accumulation_steps=1,
        learning_rate=2e-5,
        thinking_ratio=None,
        lora_targets=("all",),
        batch_size=2,  # prompts
        num_generations=4,
        max_seq_len=1024,
        max_gen_len=768,
        max_total_len=2500,
        tools=("calculator",),
        max_turns=3,
    ),
    encoder=PROMPTS,
    per_token=False,
    loss_noise=5,
    fast_lr_scale=0.01,
    gentle_lr=2e-6,
    thinking_ratio=0.1,
    flag_groups=("RL", "GRPO", "Agent", "LoRA"),
    aliases={"beta": "kl_coef", "temperature": "sampling_temperature", "lora_name": "save_weight"},
)


def main(argv: list[str] | None = None) -> int:
    config = read_flags(STAGE, __doc__, argv)  # --help ends here, without waiting for torch

    from pocketmind.trainer.loop import train
    from pocketmind.trainer.rl.grpo import GroupSource, grpo_loss

    return train(STAGE, config, grpo_loss, source=GroupSource)


if __name__ == "__main__":
    run_command(main)
