"""A run's plan, settled in two parts: by estimate before the model exists, then by trying it."""

import os
from dataclasses import dataclass, replace

import torch

from pocketmind.dataset.batches import FileSource
from pocketmind.errors import InputError
from pocketmind.model.transformer import Transformer
from pocketmind.trainer.config import parse_memory
from pocketmind.trainer.speed.allocator import gpu_room
from pocketmind.trainer.speed.compiling import compile_model
from pocketmind.trainer.speed.flops import flops_per_token
from pocketmind.trainer.speed.int8_choice import choose_int8, int8_pays
from pocketmind.trainer.speed.memory_estimate import Workload, estimate_training, fit_plan
from pocketmind.trainer.speed.plan import Plan, compile_pays, fastest_plan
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
            # Uncompiled, it needs more memory.
            self.plan = self.first_plan = self._estimate(use_compile=False, int8=False)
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


def choose_plan(work: Workload, files: FileSource, total_steps: int, processes: Processes) -> Plan:
    """The fastest plan that fits every process. Its config's `int8` is what `choose_int8` gave."""
    lengths = files.train.lengths
    samples = total_steps * min(files.step_size, len(lengths)) * work.config.num_generations
    tokens, longest = samples * float(lengths.mean()), work.config.longest_sequence(int(lengths.max()))
    mine = _plan_for(work, longest, tokens * flops_per_token(work.model), processes.device)
    return min(processes.gather(mine), key=lambda plan: plan.token_budget)


def _refuse_what_cannot_fit(work: Workload, smallest: Plan) -> None:
    """A CPU's allocator does not say no: the system would swap, or kill the run."""
    needed = sum(estimate_training(work, smallest).values())
    if hasattr(os, "sysconf") and needed > (
        memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ):
        raise InputError(
            f"Training this model needs at least {needed / 2**30:,.0f} GB, and this machine has "
            f"{memory / 2**30:,.0f}. Use a smaller --d_model or --n_layers."
        )


def _plan_for(work: Workload, longest: int, flops: float, device: torch.device) -> Plan:
    config = work.config
    fastest = fastest_plan(config, device.type, longest, flops)
    long_run = compile_pays(device.type, flops / 3, config.max_minutes and config.max_minutes / 3)
    if config.int8 is None and fastest.compiled and long_run:
        fastest = replace(fastest, int8=True)  # so that there is room for it; timing it has the last word
    if config.max_memory:
        return fit_plan(work, fastest, longest, parse_memory(config.max_memory))
    if device.type == "cpu":
        _refuse_what_cannot_fit(work, replace(fastest, token_budget=1))
        return fastest
    try:
        return fit_plan(work, fastest, longest, gpu_room(device, config.memory_threshold))
    except InputError:  # the threshold is a comfort; a run that fits only above it may still go
        return fit_plan(work, fastest, longest, gpu_room(device))
