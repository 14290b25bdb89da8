"""A run's state, and saving it: the weight file, the checkpoint and the report."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dataset.steps import Steps
from model.lora import Adapter
from model.weights import Weights
from trainer.config import TrainConfig
from trainer.engine import Engine
from trainer.run.checkpoints import RunFolder
from trainer.run.html_report import write_report
from trainer.run.inputs import Data
from trainer.speed.processes import Processes


@dataclass
class Progress:
    """All that the loop remembers. Data order and dropout follow from the seed and the step."""

    step: int = 0
    tokens: int = 0
    elapsed: float = 0.0
    finished: bool = False
    val_loss: float | None = None
    skipped: int = 0  # non-finite steps, in all
    recent_skips: list[int] = field(default_factory=list)
    rollbacks: int = 0  # each halves the learning rate
    rollbacks_unsaved: int = 0  # those since the run last saved a step further than ever
    furthest_saved: int = 0


@dataclass
class Run:
    config: TrainConfig
    processes: Processes
    folder: RunFolder
    engine: Engine
    data: Data
    steps: Steps
    product: Weights  # the file to write, all but its tensors
    record: dict[str, Any]  # what every checkpoint repeats: the run's identity, id and execution flags
    progress: Progress
    _writer: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(max_workers=1))
    _writing: Future[None] | None = None

    @property
    def total_steps(self) -> int:
        return self.config.max_steps or self.config.epochs * self.steps.per_epoch

    def save(self) -> bool:
        """Write a checkpoint. Returns False, and writes nothing, if the weights are not finite."""
        state = self.engine.state()
        if not all(math.isfinite(tensor.sum()) for tensor in state["weights"].values()):
            return False
        progress = self.progress
        if progress.step > progress.furthest_saved:
            progress.furthest_saved, progress.rollbacks_unsaved = progress.step, 0
        origin = {
            **self.product.origin,
            "step": progress.step,
            "tokens": progress.tokens,
            "val_loss": progress.val_loss,
        }
        state.update(
            self.record,
            model=replace(self.product, origin=origin).describe(),
            progress=asdict(progress),
            plan=asdict(self.engine.plan),
            objective=self.engine.objective.saved,
            optimizer=state["optimizer"] if progress.step else {},
        )
        self.wait_for_writer()
        if self.processes.is_first:
            self._writing = self._writer.submit(self._write, state)
        # A GPU's tensors were copied, so it trains on meanwhile. A CPU's were not, to spare its memory.
        if self.engine.device.type == "cpu":
            self.wait_for_writer()
        return True

    def wait_for_writer(self) -> None:
        """A failed write is raised here, on every process."""
        writing, self._writing = self._writing, None
        self.processes.from_first(lambda: writing.result() if writing else None)

    def _write(self, state: dict[str, Any]) -> None:
        step = state["progress"]["step"]
        if step:  # the weights go first, so that a finished checkpoint means finished weights
            write_weights(state, self.folder)
        self.folder.save(state, step)
        if step:
            try:
                write_report([self.folder.path], self.folder.path / "report.html")
            except Exception as error:  # whatever is wrong there, the run matters more
                reason = error.__cause__ or error
                self.processes.say(f"Warning: report.html was not updated ({reason}). Training goes on.")


def write_weights(state: dict[str, Any], folder: RunFolder) -> None:
    """The file that users take away, from a checkpoint's state: the adapter if there is one, else all."""
    identity, origin = state["identity"], state["model"]["origin"]
    if identity["lora_rank"]:
        tensors = {name: tensor for name, tensor in state["weights"].items() if ".lora." in name}
        rank = identity["lora_rank"]
        adapter = Adapter(
            tensors, rank, identity["lora_alpha"] or rank, identity["base"], origin["from_weight"], origin
        )
        adapter.save(folder.weights_path)
    else:
        Weights.from_description(state["weights"], state["model"]).save(folder.weights_path)
