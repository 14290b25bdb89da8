"""What tells one stage of training from another, beside the objective that its script hands to the loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pocketmind.dataset.encoding import Encoder
from pocketmind.trainer.config import TrainConfig

if TYPE_CHECKING:
    from pocketmind.dataset.batches import Sample


@dataclass(frozen=True)
class Stage:
    name: str
    defaults: TrainConfig
    encoder: Encoder  # how a record becomes token ids and a loss mask
    per_token: bool = True  # the loss is a mean over the tokens that carry it; otherwise, over samples
    makes_chat_model: bool = True
    loss_noise: float = 1.0  # how far a healthy step's loss can stray, in multiples of a language model's
    fast_lr_scale: float = 1.0  # under --recipe fast, its learning rate as a fraction of pretraining's
    gentle_lr: float = 1e-5  # its learning rate for weights that were trained elsewhere
    flag_groups: tuple[str, ...] = ()  # its own groups of flags in trainer/config.py
    aliases: Mapping[str, str] = field(default_factory=dict)  # more spellings of a setting
    thinking_ratio: float = 0.0  # in RL, that setting's default for a model that has learned to think

    @property
    def is_rl(self) -> bool:
        return "RL" in self.flag_groups

    def count(self, samples: "Sequence[Sample]") -> int:
        """What the summed loss is divided by."""
        return max(1, sum(sample.n_targets for sample in samples) if self.per_token else len(samples))
