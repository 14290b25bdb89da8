"""Teach a new model to continue text. Trains a tokenizer first if there is none."""

import sys
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.dataset.encoding import DOCUMENTS
from pocketmind.trainer.cli.command import run_command
from pocketmind.trainer.cli.flags import read_flags
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.stage import Stage

STAGE = Stage(
    name="pretrain",
    defaults=TrainConfig(save_weight="pretrain", data_path=("pretrain_t2t_mini.jsonl",)),
    encoder=DOCUMENTS,  # <|im_start|> text <|im_end|>, with loss on all but the first token
    makes_chat_model=False,
    gentle_lr=5e-5,
)


def main(argv: list[str] | None = None) -> int:
    config = read_flags(STAGE, __doc__, argv)  # --help ends here, without waiting for torch

    from pocketmind.trainer.loop import train
    from pocketmind.trainer.objectives import next_token_loss

    return train(STAGE, config, next_token_loss)


if __name__ == "__main__":
    run_command(main)
