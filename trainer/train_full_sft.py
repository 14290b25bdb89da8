"""Teach a pretrained model to chat. Only the assistant's turns carry loss."""

import sys
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.dataset.encoding import CONVERSATIONS
from pocketmind.trainer.cli.command import run_command
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.library import command_of
from pocketmind.trainer.stage import Stage, lazy

STAGE = Stage(
    name="sft",
    defaults=TrainConfig(
        save_weight="full_sft",
        from_weight="pretrain",
        data_path=("sft_t2t_mini.jsonl",),
        overlong="truncate",  # what becomes of a conversation that is longer than max_seq_len
        batch_size=16,  # a step is batch_size x accumulation_steps samples, however it is cut to fit
        accumulation_steps=1,
        learning_rate=5e-4,
    ),
    encoder=CONVERSATIONS,  # as model/chat.py lays them out
    objective=lazy("objectives:next_token_loss"),  # next_token_loss, in trainer/objectives.py
    shares_prefixes=True,  # for speed: a system prompt that samples share runs once
    fast_lr_scale=0.3,  # --recipe fast: 0.3 of pretraining's learning rate
    gentle_lr=1e-5,  # the learning rate instead, if the weights were trained elsewhere
)
main = command_of(STAGE, __doc__)  # reads the flags, and calls pocketmind.train with them

if __name__ == "__main__":
    run_command(main)
