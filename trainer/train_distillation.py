"""Teach a small model to chat from a larger one's probabilities, as well as from the answers."""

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
    name="distill",
    defaults=TrainConfig(
        save_weight="full_dist",
        from_weight="full_sft",
        data_path=("sft_t2t_mini.jsonl",),
        overlong="truncate",
        batch_size=16,
        accumulation_steps=1,
        learning_rate=5e-4,
    ),
    encoder=CONVERSATIONS,
    fast_lr_scale=0.3,
    gentle_lr=5e-6,
    flag_groups=("Distillation",),  # the run loads --from_teacher_weight, and hands it to the objective
    aliases={
        "from_student_weight": "from_weight",
        "student_hidden_size": "d_model",
        "student_num_layers": "n_layers",
        "student_use_moe": "use_moe",
    },
)


def main(argv: list[str] | None = None) -> int:
    config = read_flags(STAGE, __doc__, argv)  # --help ends here, without waiting for torch

    from pocketmind.trainer.loop import train
    from pocketmind.trainer.objectives import distillation_loss

    return train(STAGE, config, distillation_loss)


if __name__ == "__main__":
    run_command(main)
