"""Whether a run's matmuls are in int8: where it is asked for and can gain, or where it is known to pay."""

import torch

from model.config import LMConfig
from model.kernels.int8 import int8_linear
from trainer.config import TrainConfig
from trainer.speed.allocator import is_out_of_memory
from trainer.speed.processes import Processes

_NARROWEST_THAT_PAYS = 512  # rounding costs in proportion to the width, and a matmul to its square


def choose_int8(config: TrainConfig, shape: LMConfig, per_token: bool, processes: Processes) -> bool | None:
    """None leaves it to the plan: on if the run is long enough to be compiled."""
    device = processes.device
    if config.int8 is None:
        suits = config.recipe == "fast" and per_token and shape.d_model >= _NARROWEST_THAT_PAYS
        suits = suits and not shape.use_moe  # an expert's matmuls are small
        return None if all(processes.gather(suits and _pays(device) and not _obstacle(device))) else False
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


def _pays(device: torch.device) -> bool:
    """A GeForce multiplies int8 four times as fast as bfloat16, and a data-centre card only twice."""
    if device.type == "cuda":
        return "GeForce" in torch.cuda.get_device_name(device) and torch.cuda.get_device_capability(
            device
        ) >= (8, 0)
    return not torch.cpu._is_amx_tile_supported()  # with AMX, bfloat16 leaves too little to save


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
        return f"it failed a self-test ({str(failure).strip().splitlines()[0][:160]})"
    return None if error < 0.03 * (x @ weight.T).norm() else "it failed a self-test (wrong results)"
