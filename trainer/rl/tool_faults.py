"""A tool's exception goes back to the model. But a tool that only ever raises is broken."""

from collections import Counter
from collections.abc import Iterable

from pocketmind.console import say
from pocketmind.model.generation.tools import ToolUse
from pocketmind.trainer.rl.rewards import RewardFailed

_FAULTS_THAT_MEAN_BROKEN = 16


class ToolFaults:
    def __init__(self) -> None:
        self.faults: Counter[str] = Counter()
        self.latest: dict[str, str] = {}
        self.have_worked = {"calculate_math"}  # ours, which raises only on what the model wrote

    def note(self, uses: Iterable[ToolUse], is_last: bool) -> None:
        for use in (use for use in uses if use.well_formed):
            if use.fault is None:
                self.have_worked.add(use.tool)
                continue
            self.faults[use.tool] += 1
            self.latest[use.tool] = str(use)[:500]
            if self.faults[use.tool] == 1 and use.tool != "calculate_math":
                say(f"The tool {use.tool} failed, and the model is told so: {self.latest[use.tool]}")
        none_has_worked = is_last and len(self.have_worked) == 1
        for tool in self.faults.keys() - self.have_worked:
            if self.faults[tool] >= _FAULTS_THAT_MEAN_BROKEN or none_has_worked:
                raise RewardFailed(
                    f"The tool {tool} failed in all {self.faults[tool]} of its calls: {self.latest[tool]}\n"
                    "Fix it, and the same command resumes (without --restart). An error that is meant for "
                    'the model can be returned instead, as {"error": "..."}.'
                )
