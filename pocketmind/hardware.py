"""Which device, number format and attention kernel to use. Each decision is a pure function."""

import shutil
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pocketmind.errors import InputError
from pocketmind.torch_builds import find_card, has_kernels, remedy


def pick_device(name: str = "auto") -> torch.device:
    """CUDA, then MPS, then the CPU; or the device named, if this machine has it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (index and not index.isdigit()):
        raise InputError(f"Unknown --device {name!r}. Use auto, cpu, mps, cuda or cuda:N.")
    present = {
        "cpu": 1,
        "cuda": torch.cuda.device_count() * torch.cuda.is_available(),
        "mps": int(torch.backends.mps.is_available()),
    }
    if int(index or 0) >= present[kind]:
        has_driver = kind == "cuda" and not present[kind] and shutil.which("nvidia-smi")
        advice = remedy(find_card(), torch.__version__) if has_driver else "Use --device auto."
        raise InputError(
            f"--device {name} is not available: torch {torch.__version__} sees {present[kind]} {kind} "
            f"device(s). {advice}"
        )
    device = torch.device("cpu" if kind == "cpu" else f"{kind}:{index or 0}")
    if kind == "cuda" and not _build_runs_on(device):  # or the first kernel would say "no kernel image"
        card_name, (major, minor) = (
            torch.cuda.get_device_name(device),
            torch.cuda.get_device_capability(device),
        )
        card = find_card()  # for the driver's version; of several cards, it may have named another
        card = card and card._replace(name=card_name, capability=major + minor / 10)
        raise InputError(
            f"torch {torch.__version__} has no kernels for the {card_name}. {remedy(card, torch.__version__)}"
        )
    return device


def _build_runs_on(device: torch.device) -> bool:
    built_for = [name for name in torch.cuda.get_arch_list() if name.startswith(("sm_", "compute_"))]
    return not built_for or has_kernels(torch.cuda.get_device_capability(device), built_for)  # none: AMD's


@cache
def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is about ten times slower than float32, so it does not count."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def training_dtype(asked: str, device_type: str, native_bfloat16: bool) -> tuple[torch.dtype, str | None]:
    """The format of the matmuls, and a warning if it is not the one asked for."""
    fallback = "float16" if device_type == "cuda" else "float32"
    best = "bfloat16" if native_bfloat16 else fallback
    slow = (asked == "bfloat16" and not native_bfloat16) or (asked == "float16" and device_type != "cuda")
    if slow:
        return getattr(torch, fallback), f"This {device_type} device has no fast {asked}: using {fallback}."
    return getattr(torch, best if asked == "auto" else asked), None


def inference_dtype(asked: str, device_type: str, native_bfloat16: bool) -> torch.dtype:
    """The format of the weights when a model is only run. On a CPU, half precision is by request."""
    if asked == "auto":
        asked = "float32" if device_type == "cpu" else "bfloat16" if native_bfloat16 else "float16"
    if asked not in ("float32", "bfloat16", "float16"):
        raise InputError(f"Unknown dtype {asked!r}. Use auto, float32, bfloat16 or float16.")
    dtype: torch.dtype = getattr(torch, asked)
    return dtype


def mixed_precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Inside it, matmuls run in `dtype`, while the weights stay in float32."""
    if dtype == torch.float32:
        return nullcontext()
    # Each weight is used once a pass, so a cache of their half-precision copies would only hold memory.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The format that a matmul of x runs in."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def fits_varlen(device: torch.device, dtype: torch.dtype, head_dim: int, dropout: float) -> bool:
    """Whether FlashAttention can take packed sequences as they are."""
    shape_fits = dtype != torch.float32 and dropout == 0 and head_dim % 8 == 0 and head_dim <= 128
    return shape_fits and has_flash_attention(device)


@cache
def has_flash_attention(device: torch.device) -> bool:
    """It needs Ampere or later, and torch's Windows builds leave it out."""
    on_ampere = device.type == "cuda" and has_native_bfloat16(device)
    return on_ampere and torch.backends.cuda.is_flash_attention_available()


def send(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy to the device. From pinned memory, the host need not wait for the GPU to catch up."""
    tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
