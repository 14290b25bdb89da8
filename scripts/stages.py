"""The training stages by name, for the commands that take --stage. A new stage's script goes here."""

from pocketmind.trainer import (
    train_agent,
    train_distillation,
    train_dpo,
    train_full_sft,
    train_grpo,
    train_lora,
    train_ppo,
    train_pretrain,
)
from pocketmind.trainer.stage import Stage

_FROM_FILES = (train_pretrain, train_full_sft, train_lora, train_dpo, train_distillation)
SCRIPTS = {script.STAGE.name: script for script in (*_FROM_FILES, train_grpo, train_ppo, train_agent)}
STAGES: dict[str, Stage] = {name: script.STAGE for name, script in SCRIPTS.items()}
