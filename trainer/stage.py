"""A stage of training is its defaults, its encoding of a record, and its objective. Nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trainer.config import TrainConfig


@dataclass(frozen=True)
class Stage:
    """The encoder and the objective go by name, so that --help need import neither."""

    name: str
    defaults: TrainConfig
    encode: str  # an Encoder in dataset/encoding.py
    objective: str  # a class in trainer/objectives.py
    makes_chat_model: bool = True
    fast_rate: float = 1.0  # under --recipe fast, its rate as a share of pretraining's
    flag_group: str | None = None  # its own flags in trainer/config.py
    aliases: Mapping[str, str] = field(default_factory=dict)  # more spellings of a setting


def run_stage(stage: Stage, description: str | None, argv: Sequence[str] | None = None) -> int:
    """The whole of a training command. Returns its exit code."""
    from trainer.cli.flags import read_config, training_parser

    args = training_parser(stage, description).parse_args(argv)
    config = read_config(stage, args)

    from trainer.run.start import start_run  # only now is torch imported

    return start_run(stage, config, args.restart)
