"""Teach a chat model from rewards: it writes several replies to each prompt, and learns from the better."""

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
    if config.num_generations < 2:
        raise InputError("--num_generations must be at least 2: each reply is judged against its group.")


STAGE = replace(
    RL,
    name="grpo",
    defaults=replace(RL.defaults, save_weight="grpo", batch_size=2, num_generations=6),  # prompts x replies
    objective=lazy("rl.grpo:grpo_loss"),
    source=lazy("rl.grpo:GroupSource"),
    settings=RL.settings + settings_in("GRPO"),
    aliases={**RL.aliases, "beta": "kl_coef"},
    check=check,
)
main = command_of(STAGE, __doc__)

if __name__ == "__main__":
    run_command(main)
