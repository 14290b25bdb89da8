"""A run's plan, settled in two parts: by estimate before the model exists, then by trying it."""

from dataclasses import dataclass, replace

import torch

from pocketmind.dataset.batches import FileSource
from pocketmind.model.transformer import Transformer
from pocketmind.trainer.speed.compiling import compile_model
from pocketmind.trainer.speed.execution import choose_plan
from pocketmind.trainer.speed.int8_choice import choose_int8, int8_pays
from pocketmind.trainer.speed.memory_estimate import Workload
from pocketmind.trainer.speed.plan import Plan
from pocketmind.trainer.speed.processes import Processes


@dataclass
class Planner:
    work: Workload
    files: FileSource
    total_steps: int
    processes: Processes

    def choose(self, per_token: bool, kept: tuple[Plan, Plan] | None, began_without_int8: bool) -> None:
        """`kept` is a resumed run's plan and first plan, while they still hold."""
        int8 = choose_int8(self.work.config, self.work.model, per_token, self.processes)
        if int8 is None and began_without_int8:  # it is not switched unasked
            int8 = False
        plan, self.first_plan = kept or (self._estimate(self.work.config.use_compile, int8),) * 2
        self._time_int8 = plan.int8 and int8 is None and not kept
        # A kept plan may be from another CPU.
        self.plan = replace(plan, int8=plan.int8 and int8 is not False and not self._time_int8)

    def try_on(self, model: Transformer, dtype: torch.dtype) -> None:
        """Compile, and time int8. What fails, or does not pay, leaves the plan."""
        if self.plan.compiled and not self._compile(model, dtype):
            if self.plan.int8:
                self.processes.say(
                    "Training goes on without --int8: uncompiled, its rounding costs more than it saves."
                )
            self.plan = self.first_plan = self._estimate(
                use_compile=False, int8=False
            )  # it needs more memory
        elif self._time_int8:
            pays = int8_pays(model, self.plan, dtype, self.processes)
            self.plan = self.first_plan = replace(self.plan, int8=pays)
        self.plan.apply(model)

    def _estimate(self, use_compile: bool | None, int8: bool | None) -> Plan:
        work = replace(self.work, config=replace(self.work.config, use_compile=use_compile, int8=int8))
        return choose_plan(work, self.files, self.total_steps, self.processes)

    def _compile(self, model: Transformer, dtype: torch.dtype) -> bool:
        self.processes.say("Compiling, which takes up to a minute the first time (--use_compile 0 skips it).")
        self.plan.apply(model)
        reasons = self.processes.gather(compile_model(model, dtype, self.plan.token_budget))
        if failures := [reason for reason in reasons if reason]:
            self.processes.say(failures[0])
        return not failures
