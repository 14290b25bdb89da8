"""Teach a chat model from rewards by PPO: a critic learns what to expect, and the model to do better."""

import sys
from dataclasses import replace
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.errors import InputError
from pocketmind.trainer.cli.command import run_command
from pocketmind.trainer.config import TrainConfig, settings_in
from pocketmind.trainer.library import command_of
from pocketmind.trainer.rl.stage import RL, check_rl_flags
from pocketmind.trainer.stage import lazy


def check(config: TrainConfig) -> None:
    check_rl_flags(config)
    if config.use_fsdp:
        raise InputError("PPO's critic cannot be sharded. Leave --use_fsdp out, or use train_grpo.py.")


STAGE = replace(
    RL,
    name="ppo",
    defaults=replace(RL.defaults, save_weight="ppo_actor", batch_size=12, kl_coef=0.02, update_iters=2),
    objective=lazy("rl.ppo:ppo_loss"),
    source=lazy("rl.ppo:CriticSource"),
    critic=lazy("rl.ppo:Critic"),
    settings=RL.settings + settings_in("PPO"),
    check=check,
)
main = command_of(STAGE, __doc__)

if __name__ == "__main__":
    run_command(main)
