"""Choosing how a run executes on this machine, and saying so before any time is spent."""

import math
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pocketmind.allocator import gpu_room
from pocketmind.dataset.batches import Batch
from pocketmind.hardware import has_native_bfloat16, training_dtype
from pocketmind.model.transformer import Transformer
from pocketmind.torch_builds import find_card, remedy
from pocketmind.trainer.config import SETTINGS, TrainConfig, parse_memory
from pocketmind.trainer.distributed.parallel import Parallel
from pocketmind.trainer.distributed.processes import Processes
from pocketmind.trainer.speed.memory_meter import MemoryMeter
from pocketmind.trainer.speed.plan import Plan


@dataclass
class Execution:
    """How steps are executed. All of it decides speed and memory, and the result only up to rounding."""

    parallel: Parallel
    dtype: torch.dtype  # of the matmuls; the weights stay in float32
    scaler: torch.GradScaler  # does nothing unless that is float16
    plan: Plan
    first_plan: Plan  # what the plan returns to, when there is room again
    meter: MemoryMeter

    @contextmanager
    def passes(self, batches: Sequence[Batch]) -> Iterator[Iterable[Batch]]:
        """Goes around a step's passes. It keeps the processes together, and measures each batch's memory."""
        with self.parallel.passes(batches), closing(self.meter.watch_each(batches)) as watched:
            yield watched

    def follow(self, plan: Plan) -> None:
        self.plan = plan
        for network in self.parallel.networks.modules():
            if isinstance(network, Transformer):
                plan.apply(network)
        self.meter.forget_sizes()


def choose_dtype(config: TrainConfig, processes: Processes) -> torch.dtype:
    """Also prints a run's first lines: hours have been lost to a CPU that nobody noticed."""
    device = processes.device
    native = all(processes.gather(has_native_bfloat16(device)))  # mixed cards must agree on one format
    dtype, warning = training_dtype(config.dtype, device.type, native)
    name = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    )
    processes.say(f"Device {device} ({name}), {str(dtype).removeprefix('torch.')}, torch {torch.__version__}")
    notes = hardware_notes(config.device, device.type, torch.cuda.device_count(), processes.count)
    for note in [*([f"Warning: {warning}"] if warning else []), *notes]:
        processes.say(note)
    return dtype


def hardware_notes(asked: str, device_type: str, gpus: int, processes: int) -> list[str]:
    if asked == "auto" and device_type == "cpu" and shutil.which("nvidia-smi"):
        return [
            "WARNING: this machine has an NVIDIA driver, but this torch cannot use its GPU, so training runs "
            f"on the CPU, about a hundred times slower. {remedy(find_card(), torch.__version__)}"
        ]
    if device_type != "cuda":
        return [f"{processes} processes"] if processes > 1 else []
    idle = f" For all of them, start with torchrun --nproc_per_node={gpus}." if processes < gpus else ""
    return [f"GPUs: {gpus} seen on this machine, {processes} used by the run.{idle}"]


def execution_flags(config: TrainConfig, processes: Processes) -> dict[str, Any]:
    """While these stay the same, a resumed run keeps its plan, and so its exact rounding."""
    names = [name for name, about in SETTINGS.items() if about["role"] == "execution"]
    flags = {name: getattr(config, name) for name in [*names, "batch_size"]}
    on_gpu = processes.device.type == "cuda"
    card = torch.cuda.get_device_name(processes.device) if on_gpu else None
    return {**flags, "device": processes.device.type, "cards": processes.gather(card)}


def memory_limit(config: TrainConfig, device: torch.device) -> float:
    if config.max_memory:
        return parse_memory(config.max_memory)
    return math.inf if device.type == "cpu" else gpu_room(device, config.memory_threshold)
