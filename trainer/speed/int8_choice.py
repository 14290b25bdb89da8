"""Whether a run's matmuls are in int8: where it is asked for and can gain, or where it measures faster."""

import math
import time
from dataclasses import replace

import torch

from pocketmind.errors import first_line
from pocketmind.model.config import LMConfig
from pocketmind.model.kernels.int8 import int8_linear
from pocketmind.model.transformer import Transformer
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.speed.allocator import is_out_of_memory
from pocketmind.trainer.speed.compiling import check_gradients, trial_pass
from pocketmind.trainer.speed.plan import Plan
from pocketmind.trainer.speed.processes import Processes

_NARROWEST_THAT_PAYS = 512  # rounding costs in proportion to the width, and a matmul to its square
_LEAST_GAIN = 1.1  # of a forward and backward pass; less could be noise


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


def int8_pays(model: Transformer, plan: Plan, dtype: torch.dtype, processes: Processes) -> bool:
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
        check_gradients(model, dtype, plan.token_budget)  # of the int8 version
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
