"""Teach a chat model to prefer one answer to another, by direct preference optimisation (DPO)."""

import sys
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.dataset.encoding import PAIRS
from pocketmind.trainer.cli.command import run_command
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.library import command_of
from pocketmind.trainer.stage import Stage, lazy

STAGE = Stage(
    name="dpo",
    defaults=TrainConfig(
        save_weight="dpo",
        from_weight="full_sft",
        data_path=("dpo.jsonl",),
        overlong="truncate",
        max_seq_len=1024,
        batch_size=8,
        accumulation_steps=1,
        learning_rate=3e-5,
    ),
    encoder=PAIRS,  # two sequences to a sample: the chosen conversation, then the rejected one
    objective=lazy("objectives:dpo_loss"),
    source=lazy("reference:PairsWithReference"),
    per_token=False,
    shares_prefixes=True,
    loss_noise=5,  # a pair's loss grows with the length of its answers
    fast_lr_scale=0.01,
    gentle_lr=5e-7,
    settings=("beta",),
    main_flags=("beta",),
    extends_from_base=True,  # to score the pairs that it had not reached
)
main = command_of(STAGE, __doc__)

if __name__ == "__main__":
    run_command(main)
