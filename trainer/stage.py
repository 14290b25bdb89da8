"""What tells one stage of training from another, beside the objective that its script hands to the loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dataset.encoding import Encoder
from trainer.config import TrainConfig


@dataclass(frozen=True)
class Stage:
    name: str
    defaults: TrainConfig
    encoder: Encoder  # how a record becomes token ids and a loss mask
    per_token: bool = True  # the loss is a mean over the tokens that carry it; otherwise, over samples
    makes_chat_model: bool = True
    fast_lr_scale: float = 1.0  # under --recipe fast, its learning rate as a fraction of pretraining's
    gentle_lr: float = 1e-5  # its learning rate for weights that were trained elsewhere
    flag_group: str | None = None  # its own group of flags in trainer/config.py
    aliases: Mapping[str, str] = field(default_factory=dict)  # more spellings of a setting
