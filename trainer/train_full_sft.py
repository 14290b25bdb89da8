"""Teach a pretrained model to chat. Only the assistant's turns carry loss."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from trainer.cli.command import run_command
from trainer.config import TrainConfig
from trainer.stage import Stage, run_stage

STAGE = Stage(
    name="sft",
    defaults=TrainConfig(
        save_weight="full_sft",
        from_weight="pretrain",
        data_path=("dataset/sft_mini_512.jsonl",),
        overlong="truncate",
        batch_size=16,
        accumulation_steps=1,
        learning_rate=5e-4,
    ),
    encode="CONVERSATIONS",
    objective="NextToken",
    fast_rate=0.3,
)


def main() -> int:
    return run_stage(STAGE, __doc__)


if __name__ == "__main__":
    run_command(main)
