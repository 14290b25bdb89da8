"""Teach a chat model something new with a small LoRA adapter, leaving its weights as they are."""

import sys
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.dataset.encoding import CONVERSATIONS
from pocketmind.trainer.cli.command import run_command
from pocketmind.trainer.cli.flags import read_flags
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.stage import Stage

STAGE = Stage(
    name="lora",
    defaults=TrainConfig(
        save_weight="lora",
        from_weight="full_sft",
        data_path=("lora_identity.jsonl",),
        overlong="truncate",
        epochs=10,
        batch_size=8,
        accumulation_steps=1,
        learning_rate=2e-3,
        lora_rank=8,  # with a rank, the run freezes the model and adds an adapter: model/lora.py
        lora_targets=("all",),
    ),
    encoder=CONVERSATIONS,
    fast_lr_scale=0.5,
    gentle_lr=1e-4,
    flag_groups=("LoRA",),
    aliases={"lora_name": "save_weight"},
)


def main(argv: list[str] | None = None) -> int:
    config = read_flags(STAGE, __doc__, argv)  # --help ends here, without waiting for torch

    from pocketmind.trainer.loop import train
    from pocketmind.trainer.objectives import next_token_loss

    return train(STAGE, config, next_token_loss)


if __name__ == "__main__":
    run_command(main)
