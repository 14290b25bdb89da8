"""Teach a small model to chat from a larger one's probabilities, as well as from the answers."""

import sys
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.dataset.encoding import CONVERSATIONS
from pocketmind.errors import InputError
from pocketmind.trainer.cli.command import run_command
from pocketmind.trainer.config import TrainConfig, settings_in
from pocketmind.trainer.library import command_of
from pocketmind.trainer.stage import Stage, lazy


def check(config: TrainConfig) -> None:
    if not config.from_teacher_weight and not config.teacher_shape:
        raise InputError("Distillation needs a teacher. Give --from_teacher_weight a name or a path.")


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
    objective=lazy("objectives:distillation_loss"),  # the run loads the teacher, and hands it over
    shares_prefixes=True,
    fast_lr_scale=0.3,
    gentle_lr=5e-6,
    settings=settings_in("Distillation"),
    main_flags=("from_teacher_weight", "alpha", "temperature"),
    check=check,
    aliases={
        "from_student_weight": "from_weight",
        "student_hidden_size": "d_model",
        "student_num_layers": "n_layers",
        "student_use_moe": "use_moe",
    },
)
main = command_of(STAGE, __doc__)

if __name__ == "__main__":
    run_command(main)
