"""The training stages by name, for the commands that take --stage. A new stage's script goes here."""

from trainer import train_distillation, train_dpo, train_full_sft, train_lora, train_pretrain
from trainer.stage import Stage

SCRIPTS = {
    script.STAGE.name: script
    for script in (train_pretrain, train_full_sft, train_lora, train_dpo, train_distillation)
}
STAGES: dict[str, Stage] = {name: script.STAGE for name, script in SCRIPTS.items()}
