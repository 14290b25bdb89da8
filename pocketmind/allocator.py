"""How much memory there is, keeping freed memory at hand, giving it back, and noticing when it runs out."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from pocketmind.errors import is_out_of_memory

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's names for its settings
FULLEST = 0.95  # of a GPU; the rest is for what the driver, cuBLAS and NCCL take later


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """Ends a `with` block quietly if memory runs out in it. An exception would hold on to its tensors."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise


def gpu_memory(device: torch.device) -> tuple[int, int]:
    """Its bytes, and how many of them others hold. A Mac shares its RAM, and says what its GPU should use."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory(), 0
    free, total = torch.cuda.mem_get_info(device)
    return total, total - free - torch.cuda.memory_reserved(device)


def gpu_room(device: torch.device, threshold: float = FULLEST) -> int:
    """The bytes that we may take while the GPU as a whole stays under `threshold`."""
    total, others = gpu_memory(device)
    return max(0, int(min(threshold, FULLEST) * total - others))


@contextmanager
def within_the_card(device: torch.device) -> Iterator[None]:
    """CUDA's allocator keeps freed blocks until the card is full. Windows and WSL then give it system RAM,
    which is several times slower, and no error. At a cap, it frees those blocks instead."""
    with ExitStack() as undo:
        before = torch.cuda.get_per_process_memory_fraction(device)
        undo.callback(torch.cuda.set_per_process_memory_fraction, before, device)
        cap = gpu_room(device) / gpu_memory(device)[0]
        torch.cuda.set_per_process_memory_fraction(min(before, cap), device)
        if may_expand_segments(platform.platform(), os.environ) and not torch.version.hip:
            configure = torch._C._accelerator_setAllocatorSettings
            undo.callback(configure, "expandable_segments:False")
            configure("expandable_segments:True")  # a segment that grows serves micro-batches of every size
            try:
                torch.empty(2**25, dtype=torch.uint8, device=device)
            except RuntimeError:  # a virtual GPU may lack the driver's calls for it
                configure("expandable_segments:False")
        yield


def may_expand_segments(system: str, variables: Iterable[str]) -> bool:
    """Windows has none, and some WSL drivers fail on them (pytorch issue 192330). A user's settings stay."""
    chosen = any(name.startswith("PYTORCH_") and name.endswith("ALLOC_CONF") for name in variables)
    return system.startswith("Linux") and "microsoft" not in system.lower() and not chosen


def tune_cpu_memory() -> None:
    # oneDNN keeps a kernel for each size of matmul that it has met: gigabytes, unless it is limited.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")
    keep_freed_memory()


def keep_freed_memory() -> None:
    """glibc returns each large freed tensor to the system, and pays a page fault per 4 kB to get it back.

    Keeping it makes a tiny model a tenth faster, if it is not compiled.
    """
    if (libc := _glibc()) and "GLIBC_TUNABLES" not in os.environ:  # whoever sets that has chosen already
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Otherwise the system counts it as ours for good, and so would the next memory check."""
    if libc := _glibc():
        libc.malloc_trim(0)


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
    else:
        return_freed_memory()


def release_everything() -> None:
    """After a run, since its process may live on."""
    if "torch._inductor.compile_fx" in sys.modules:  # a function may have only so many compiled versions
        torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    if (libc := _glibc()) and "GLIBC_TUNABLES" not in os.environ:  # the values that glibc grows to by itself
        for setting, value in {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}.items():
            libc.mallopt(setting, value)
    return_freed_memory()


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
