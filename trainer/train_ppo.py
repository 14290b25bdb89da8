"""Teach a chat model from rewards by PPO: a critic learns what to expect, and the model to do better."""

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
    name="ppo",
    defaults=TrainConfig(
        save_weight="ppo_actor",
        from_weight="full_sft",
        data_path=("rlaif.jsonl",),
        overlong="drop",
        accumulation_steps=1,
        learning_rate=2e-5,
        thinking_ratio=None,
        lora_targets=("all",),
        batch_size=12,  # prompts, each with one reply
        max_seq_len=768,
        max_gen_len=1024,
        kl_coef=0.02,
        update_iters=2,
    ),
    encoder=PROMPTS,
    per_token=False,
    loss_noise=5,
    fast_lr_scale=0.01,
    gentle_lr=2e-6,
    thinking_ratio=0.9,
    flag_groups=("RL", "PPO", "LoRA"),
    aliases={"temperature": "sampling_temperature", "lora_name": "save_weight"},
)


def main(argv: list[str] | None = None) -> int:
    config = read_flags(STAGE, __doc__, argv)  # --help ends here, without waiting for torch

    from pocketmind.trainer.loop import train
    from pocketmind.trainer.rl.ppo import CriticSource, ppo_loss

    return train(STAGE, config, ppo_loss, source=CriticSource)


if __name__ == "__main__":
    run_command(main)
