"""How far a run has come."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    """All that the loop remembers. Data order and dropout follow from the seed and the step."""

    step: int = 0  # the last one taken
    tokens: int = 0
    elapsed: float = 0.0
    finished: bool = False
    val_loss: float | None = None  # in RL, minus the held-out reward: here lower is always better
    first_val_loss: float | None = None  # before step 1
    best_val_loss: float | None = None
    validations_without_gain: int = 0
    extended: tuple[int, float] | None = (
        None  # the step of the last --extend, and its fraction of the peak rate
    )
    usual_loss: float | None = None  # a running mean, which spikes are measured from
    skipped: int = 0  # steps that were not finite or were spikes, in all
    recent_skips: list[int] = field(default_factory=list)
    rollbacks: int = 0  # each halves the learning rate
    rollbacks_unsaved: int = 0  # those since the run last saved a step further than ever
    furthest_saved: int = 0
