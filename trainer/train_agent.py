"""Teach a chat model to use tools: GRPO on whole episodes, in which its calls are really run."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.errors import InputError
from pocketmind.trainer.cli.command import run_command
from pocketmind.trainer.config import TrainConfig, settings_in
from pocketmind.trainer.library import command_of
from pocketmind.trainer.rl.stage import with_thinking_ratio
from pocketmind.trainer.train_grpo import STAGE as GRPO


def check(config: TrainConfig) -> None:
    GRPO.check(config)
    if not config.tools:
        raise InputError("An agent needs --tools: calculator, or a .py file of functions.")
    if config.max_total_len and config.max_total_len <= config.max_seq_len + 8:
        raise InputError(
            f"--max_total_len {config.max_total_len} leaves no room after a prompt of --max_seq_len "
            f"{config.max_seq_len}. Raise the first, or lower the second."
        )


STAGE = replace(
    GRPO,
    name="agent",
    defaults=replace(
        GRPO.defaults,
        save_weight="agent",
        data_path=("agent_rl.jsonl",),
        num_generations=4,
        max_seq_len=1024,
        max_gen_len=768,
        max_total_len=2500,
        tools=("calculator",),
        max_turns=3,
    ),
    settings=GRPO.settings + settings_in("Agent"),
    main_flags=("reward", "num_generations", "tools"),
    check=check,
    settle=partial(with_thinking_ratio, usual=0.1),
)
main = command_of(STAGE, __doc__)

if __name__ == "__main__":
    run_command(main)
