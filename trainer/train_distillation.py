"""Teach a small model to chat from a larger one's probabilities, as well as from the answers."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from trainer.cli.command import run_command
from trainer.config import TrainConfig
from trainer.stage import Stage, run_stage

STAGE = Stage(
    name="distill",
    defaults=TrainConfig(
        save_weight="full_dist",
        from_weight="full_sft",
        data_path=("dataset/sft_mini_512.jsonl",),
        overlong="truncate",
        batch_size=16,
        accumulation_steps=1,
        learning_rate=5e-4,
    ),
    encode="CONVERSATIONS",
    objective="Distillation",
    fast_rate=0.3,
    flag_group="Distillation",
    aliases={
        "from_student_weight": "from_weight",
        "student_hidden_size": "d_model",
        "student_num_layers": "n_layers",
        "student_use_moe": "use_moe",
    },
)


def main() -> int:
    return run_stage(STAGE, __doc__)


if __name__ == "__main__":
    run_command(main)
