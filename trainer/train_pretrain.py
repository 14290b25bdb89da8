"""Teach a new model to continue text. Trains a tokenizer first if there is none."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from trainer.cli.command import run_command
from trainer.config import TrainConfig
from trainer.stage import Stage, run_stage

STAGE = Stage(
    name="pretrain",
    defaults=TrainConfig(save_weight="pretrain", data_path=("dataset/pretrain_hq.jsonl",)),
    encode="DOCUMENTS",
    objective="NextToken",
    makes_chat_model=False,
)


def main() -> int:
    return run_stage(STAGE, __doc__)


if __name__ == "__main__":
    run_command(main)
