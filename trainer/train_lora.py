"""Teach a chat model something new with a small LoRA adapter, leaving its weights as they are."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from trainer.cli.command import run_command
from trainer.config import TrainConfig
from trainer.stage import Stage, run_stage

STAGE = Stage(
    name="lora",
    defaults=TrainConfig(
        save_weight="lora",
        from_weight="full_sft",
        data_path=("dataset/lora_identity.jsonl",),
        overlong="truncate",
        epochs=10,
        batch_size=8,
        accumulation_steps=1,
        learning_rate=2e-3,
        lora_rank=8,
        lora_targets=("all",),
    ),
    encode="CONVERSATIONS",
    objective="NextToken",
    fast_rate=0.5,
    flag_group="LoRA",
    aliases={"lora_name": "save_weight"},
)


def main() -> int:
    return run_stage(STAGE, __doc__)


if __name__ == "__main__":
    run_command(main)
