"""Inductor and Triton on the pretend card. They compile for real, down to its binaries.

A launch is only counted. So compiled code has no values here, and matmuls need not work theirs out either.
"""

from types import SimpleNamespace

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

from tests.pretend_gpu.card import CAPABILITY, always
from tests.pretend_gpu.kernels import State

BINARIES = {}


def compile_first_choice(tuner, *args, **kwargs):
    if not tuner.compile_results:
        tuner.configs = tuner.configs[:1]
        tuner._precompile_worker()
        BINARIES[tuner.fn.__name__] = tuner.compile_results[0].kernel


def count_launch(tuner, *args, **kwargs):
    assert all(arg.is_cuda for arg in args if isinstance(arg, torch.Tensor))
    State.counts.launches["triton"] += 1


def install():
    target = GPUTarget("cuda", 10 * CAPABILITY[0] + CAPABILITY[1], 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=always(target), get_current_device=always(0), get_current_stream=always(0)
        )
    )
    triton_helpers.set_driver_to_gpu = always(None)
    CachingAutotuner.precompile, CachingAutotuner.run = compile_first_choice, count_launch

    asked = ("is_available", "device_count", "current_device", "get_device_properties", "is_bf16_supported")
    for name in (*asked, "set_device", "synchronize"):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    for name in ("exchange_device", "maybe_exchange_device", "get_raw_stream"):
        setattr(CudaInterface, name, staticmethod(always(0)))
    torch._C._cuda_getCurrentRawStream = always(0)
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )

    FakeTensorMode.avoid_device_init = True  # or tracing would make real tensors on the card
    config.compile_threads = 1  # a worker process would not have the pretend driver
    config.fx_graph_cache = config.use_static_cuda_launcher = (
        torch._functorch.config.enable_autograd_cache
    ) = False
    config.shape_padding = config.joint_graph_constant_folding = False  # both run real kernels
    State.has_values = False
