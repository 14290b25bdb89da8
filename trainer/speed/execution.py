"""Choosing how a run executes on this machine, and saying so before any time is spent."""

import math
import os
import shutil
from dataclasses import replace
from typing import Any

import torch

from pocketmind.dataset.batches import FileSource
from pocketmind.errors import InputError
from pocketmind.hardware import has_native_bfloat16, training_dtype
from pocketmind.torch_builds import find_card, remedy
from pocketmind.trainer.config import SETTINGS, TrainConfig, parse_memory
from pocketmind.trainer.speed.flops import flops_per_token
from pocketmind.trainer.speed.memory_estimate import Workload, estimate_training, fit_plan
from pocketmind.trainer.speed.memory_meter import gpu_room
from pocketmind.trainer.speed.plan import Plan, compile_pays, fastest_plan
from pocketmind.trainer.speed.processes import Processes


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
    names = [name for name, about in SETTINGS.items() if about["group"] == "Execution"]
    flags = {name: getattr(config, name) for name in [*names, "batch_size"] if name != "num_workers"}
    on_gpu = processes.device.type == "cuda"
    card = torch.cuda.get_device_name(processes.device) if on_gpu else None
    return {**flags, "device": processes.device.type, "cards": processes.gather(card)}


def memory_limit(config: TrainConfig, device: torch.device) -> float:
    if config.max_memory:
        return parse_memory(config.max_memory)
    return gpu_room(device, config.memory_threshold) if device.type == "cuda" else math.inf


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
    if device.type != "cuda":
        _refuse_what_cannot_fit(work, replace(fastest, token_budget=1))
        return fastest
    try:
        return fit_plan(work, fastest, longest, gpu_room(device, config.memory_threshold))
    except InputError:  # the threshold is a comfort; a run that fits only above it may still go
        return fit_plan(work, fastest, longest, gpu_room(device, 1.0))
