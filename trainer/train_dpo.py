"""Teach a chat model to prefer one answer to another, by direct preference optimisation (DPO)."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from trainer.cli.command import run_command
from trainer.config import TrainConfig
from trainer.stage import Stage, run_stage

STAGE = Stage(
    name="dpo",
    defaults=TrainConfig(
        save_weight="dpo",
        from_weight="full_sft",
        data_path=("dataset/dpo.jsonl",),
        overlong="truncate",
        max_seq_len=1024,
        val_fraction=0.1,
        batch_size=8,
        accumulation_steps=1,
        learning_rate=3e-5,
    ),
    encode="PAIRS",
    objective="Preference",
    fast_rate=0.01,
    flag_group="DPO",
)


def main() -> int:
    return run_stage(STAGE, __doc__)


if __name__ == "__main__":
    run_command(main)
