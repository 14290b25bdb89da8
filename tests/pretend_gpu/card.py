"""A pytest plugin that gives a CPU build of torch a pretend GPU, for good: PRETEND_GPU=3090 pytest -p ...

Tensors, values, autograd and autocast are real. docs/gpu.md says what that shows, and what it cannot.
"""

import ctypes
import os
from contextlib import nullcontext
from types import SimpleNamespace

from tests.pretend_gpu.build import built_library

ctypes.CDLL(str(built_library()))  # before torch looks for its devices

import torch
import torch._dynamo  # which lists torch's own functions as it loads
import torch.nn.functional as F

from tests.pretend_gpu import kernels
from tests.pretend_gpu.kernels import State, pretend

# name, compute capability, multiprocessors, and whether the build has FlashAttention
CARDS = {
    "3090": ("NVIDIA GeForce RTX 3090", (8, 6), 82, True),
    "T4": ("Tesla T4", (7, 5), 40, True),
    "bare-3090": ("NVIDIA GeForce RTX 3090", (8, 6), 82, False),
}
NAME, CAPABILITY, PROCESSORS, HAS_FLASH = CARDS[os.environ["PRETEND_GPU"]]
TOTAL_BYTES = State.most_bytes
PROPERTIES = SimpleNamespace(
    name=NAME,
    gcnArchName=NAME,
    major=CAPABILITY[0],
    minor=CAPABILITY[1],
    multi_processor_count=PROCESSORS,
    total_memory=TOTAL_BYTES,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=1536 if CAPABILITY >= (8, 0) else 1024,
    max_threads_per_block=1024,
    warp_size=32,
    L2_cache_size=6 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=99 << 10,
)


def always(value):
    return lambda *args, **kwargs: value


def strict_attention(q, k, v, attn_mask=None, *args, sdpa=F.scaled_dot_product_attention, **options):
    """This build has only the math kernel to offer. So refuse what would make a real card fall to it."""
    if q.is_cuda:
        assert q.shape[1] == k.shape[1] and q.dim() == 4, "shared heads have no fused kernel here"
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        assert not torch.backends.cuda.cudnn_sdp_enabled(), "an H100 would choose cuDNN"
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return sdpa(q, k, v, attn_mask, *args, **options)
    return sdpa(q, k, v, attn_mask, *args, **options)


CUDA = {
    **{name: always(None) for name in ("_lazy_init", "set_device", "empty_cache", "set_rng_state")},
    **{name: always(0) for name in ("current_device", "_exchange_device", "_maybe_exchange_device")},
    "graph_pool_handle": kernels.Pool,
    "is_available": always(True),
    "device_count": always(1),
    "get_device_name": always(NAME),
    "get_device_capability": always(CAPABILITY),
    "get_device_properties": always(PROPERTIES),
    "get_arch_list": always(["sm_75", "sm_80", "sm_86", "sm_90"]),
    "get_rng_state": always(torch.zeros(16, dtype=torch.uint8)),  # the kernels draw from the CPU's
    "is_bf16_supported": lambda including_emulation=True: including_emulation or CAPABILITY >= (8, 0),
    "synchronize": lambda device=None: kernels.wait("synchronize"),
    "memory_allocated": lambda device=None: pretend.bytes_in_use(),
    "memory_reserved": lambda device=None: pretend.bytes_in_use(),
    "max_memory_allocated": lambda device=None: State.peak_bytes,
    "reset_peak_memory_stats": lambda device=None: setattr(State, "peak_bytes", pretend.bytes_in_use()),
    "mem_get_info": lambda device=None: (
        TOTAL_BYTES - State.others_bytes - pretend.bytes_in_use(),
        TOTAL_BYTES,
    ),
    "set_per_process_memory_fraction": lambda part, _=None: setattr(State, "most_bytes", part * TOTAL_BYTES),
    "get_per_process_memory_fraction": lambda device=None: State.most_bytes / TOTAL_BYTES,
    "is_current_stream_capturing": lambda: bool(State.capture),
    "Stream": type("Stream", (), {"__init__": always(None)}),
    "stream": nullcontext,
    "CUDAGraph": kernels.Graph,
    "graph": kernels.Graph.capturing,
}

for name, stand_in in CUDA.items():
    setattr(torch.cuda, name, stand_in)
torch.cuda.graphs.is_current_stream_capturing = torch.cuda.is_current_stream_capturing
torch.backends.cuda.is_flash_attention_available = always(HAS_FLASH)
torch._C._cuda_clearCublasWorkspaces = lambda: setattr(State, "workspace", None)
torch.Tensor.pin_memory = torch.Tensor.clone
F.scaled_dot_product_attention = strict_attention
LIBRARIES = kernels.register()
