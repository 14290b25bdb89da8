"""A run's plan, settled in two parts: by estimate before the model exists, then by trying it."""

import math
import time
from dataclasses import dataclass, replace

import torch

from pocketmind.allocator import gpu_room
from pocketmind.dataset.batches import FileSource
from pocketmind.errors import InputError, first_line, is_out_of_memory
from pocketmind.host_memory import host_limits
from pocketmind.model.config import LMConfig
from pocketmind.model.kernels.int8 import int8_linear
from pocketmind.model.transformer import Transformer
from pocketmind.trainer.config import MB, TrainConfig, parse_memory
from pocketmind.trainer.distributed.processes import Processes
from pocketmind.trainer.speed.compiling import check_gradients, compile_model, trial_pass
from pocketmind.trainer.speed.flops import flops_per_token
from pocketmind.trainer.speed.memory_estimate import MARGIN, Workload, estimate_training, fit_plan
from pocketmind.trainer.speed.plan import Plan, compile_pays, fastest_plan

_NARROWEST_THAT_PAYS = 512  # rounding costs in proportion to the width, and a matmul to its square
_LEAST_GAIN = 1.1  # of a forward and backward pass; less could be noise
_STILL_TO_LOAD = 300 * MB  # the parts of torch that a run imports later, and what the allocator wastes
_THREAD_STACKS = 16 * MB  # for each core: torch has two pools of threads


@dataclass
class Planner:
    work: Workload
    files: FileSource
    total_steps: int
    processes: Processes
    shares_prefixes: bool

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
            pays = int8_pays(model, self.plan, dtype, self.processes, self.shares_prefixes)
            self.plan = self.first_plan = replace(self.plan, int8=pays)
        self.plan.apply(model)

    def _estimate(self, use_compile: bool | None, int8: bool | None) -> Plan:
        work = replace(self.work, config=replace(self.work.config, use_compile=use_compile, int8=int8))
        return choose_plan(work, self.files, self.total_steps, self.processes)

    def _compile(self, model: Transformer, dtype: torch.dtype) -> bool:
        self.processes.say("Compiling, which takes up to a minute the first time (--use_compile 0 skips it).")
        reasons = self.processes.gather(compile_model(model, dtype, self.plan, self.shares_prefixes))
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


def _host_room(work: Workload, fastest: Plan, longest: int) -> float:
    """The RAM left for tensors. Past it the system would swap or kill the run, or a library would crash."""
    limit = min(host_limits(), key=lambda limit: limit.size - limit.used)
    besides = limit.used + _STILL_TO_LOAD + _THREAD_STACKS * torch.get_num_threads()
    leanest = replace(fastest, token_budget=longest, checkpointing=work.config.use_checkpoint or "block")
    if (needed := besides + MARGIN * sum(estimate_training(work, leanest).values())) > limit.size:
        raise InputError(
            f"Training this model needs about {math.ceil(needed / MB / 100) * 100:,} MB of memory, and this "
            f"machine has {limit.size / MB:,.0f} MB {limit.name}. Give it more, or use a smaller --preset, "
            "--d_model, --n_layers or --max_seq_len."
        )
    return limit.size - besides


def _plan_for(work: Workload, longest: int, flops: float, device: torch.device) -> Plan:
    config = work.config
    fastest = fastest_plan(config, device.type, longest, flops)
    long_run = compile_pays(device.type, flops / 3, config.max_minutes and config.max_minutes / 3)
    if config.int8 is None and fastest.compiled and long_run:
        fastest = replace(fastest, int8=True)  # so that there is room for it; timing it has the last word
    budget = parse_memory(config.max_memory) if config.max_memory else math.inf
    if device.type == "cpu":
        return fit_plan(work, fastest, longest, min(budget, _host_room(work, fastest, longest)))
    if config.max_memory:
        return fit_plan(work, fastest, longest, budget)
    try:
        return fit_plan(work, fastest, longest, gpu_room(device, config.memory_threshold))
    except InputError:  # the threshold is a comfort; a run that fits only above it may still go
        return fit_plan(work, fastest, longest, gpu_room(device))


def choose_int8(config: TrainConfig, shape: LMConfig, per_token: bool, processes: Processes) -> bool | None:
    """None leaves it to `int8_pays`, if the run is long enough to repay asking."""
    device = processes.device
    if config.int8 is None:
        suits = config.recipe == "fast" and per_token and shape.d_model >= _NARROWEST_THAT_PAYS
        suits = suits and not shape.use_moe  # an expert's matmuls are small
        return None if all(processes.gather(suits and not _obstacle(device))) else False
    if not config.int8:
        return False
    reasons = [reason for reason in processes.gather(_obstacle(device)) if reason]
    if not per_token:
        reasons.append("its rounding would blur the small differences that this stage learns from")
    if reasons:
        processes.say(f"Training goes on without --int8: {reasons[0]}.")
    elif config.use_compile is False:
        processes.say("Warning: without compiling, --int8's rounding costs more time than its matmuls save.")
    return not reasons


def int8_pays(
    model: Transformer, plan: Plan, dtype: torch.dtype, processes: Processes, shares: bool = False
) -> bool:
    """Time a micro-batch both ways. The matmuls gain and the rounding costs, and devices differ in both."""
    processes.say("Timing int8 matmuls on this device, which compiles once more (--int8 0 or 1 skips it).")
    best = {False: math.inf, True: math.inf}
    try:
        for int8 in [False, True] * 4:  # in turns, so that both meet the same noise
            replace(plan, int8=int8).apply(model)
            start = time.perf_counter()
            trial_pass(model, dtype, plan.token_budget)
            if processes.device.type == "cuda":
                torch.cuda.synchronize()
            best[int8] = min(best[int8], time.perf_counter() - start)
        for shared in sorted({False, shares}):
            check_gradients(model, dtype, plan.token_budget, shared)  # of the int8 version
        speed = best[False] / best[True]
    except Exception:  # out of memory, or the compiler: nobody asked for it, so it is simply not used
        speed = 0.0
    model.zero_grad()
    speed = min(processes.gather(speed))
    pays = speed >= _LEAST_GAIN
    processes.say(f"With int8 it ran at {speed:.2f} times the speed, so int8 is {'on' if pays else 'off'}.")
    return pays


def _obstacle(device: torch.device) -> str | None:
    if device.type == "cpu" and not torch.cpu._is_vnni_supported():
        return "this CPU has no fast int8 (AVX-512 VNNI), so it would gain nothing"
    if device.type == "mps" or (device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 5)):
        return "this GPU has no fast int8, so it would gain nothing"
    draw = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 64, generator=draw) for rows in (37, 48))
    try:
        error = (int8_linear(x.to(device), weight.to(device)).cpu() - x @ weight.T).norm()
    except RuntimeError as failure:
        if is_out_of_memory(failure):
            raise
        return f"it failed a self-test ({first_line(failure)})"
    return None if error < 0.03 * (x @ weight.T).norm() else "it failed a self-test (wrong results)"
