"""Teach a chat model something new with a small LoRA adapter, leaving its weights as they are."""

import sys
from dataclasses import replace
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.dataset.encoding import CONVERSATIONS
from pocketmind.dataset.standard_files import LORA_FILE
from pocketmind.errors import InputError
from pocketmind.trainer.cli.command import run_command
from pocketmind.trainer.config import TrainConfig, settings_in
from pocketmind.trainer.library import command_of
from pocketmind.trainer.stage import Stage, lazy


def check(config: TrainConfig) -> None:
    if not config.has_base:
        raise InputError("A LoRA adapter needs weights to adapt. Give --from_weight.")
    if not config.lora_rank:
        raise InputError("--lora_rank must be at least 1, not 0.")


def named(config: TrainConfig) -> TrainConfig:
    """As in MiniMind, whose next command is `eval_llm.py --lora_weight lora_medical`."""
    if config.given & {"data_path", "save_weight"} or Path(config.data_path[0]).name != LORA_FILE:
        return config
    return replace(config, save_weight=Path(LORA_FILE).stem)


STAGE = Stage(
    name="lora",
    defaults=TrainConfig(
        save_weight="lora",
        from_weight="full_sft",
        data_path=(LORA_FILE,),
        overlong="truncate",
        epochs=10,
        batch_size=8,
        accumulation_steps=1,
        learning_rate=2e-3,
        lora_rank=8,  # with a rank, the run freezes the model and adds an adapter: model/lora.py
        lora_targets=("all",),
    ),
    encoder=CONVERSATIONS,
    objective=lazy("objectives:next_token_loss"),
    shares_prefixes=True,
    fast_lr_scale=0.5,
    gentle_lr=1e-4,
    settings=settings_in("LoRA"),
    main_flags=settings_in("LoRA"),
    check=check,
    named=named,
    aliases={"lora_name": "save_weight"},
)
main = command_of(STAGE, __doc__)

if __name__ == "__main__":
    run_command(main)
