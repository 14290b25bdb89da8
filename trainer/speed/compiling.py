"""Two ways to run the same arithmetic faster: compiling it, and keeping freed memory at hand."""

import ctypes
import os
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from model.layers import FeedForward
from model.transformer import Transformer


def tune_cpu_memory() -> None:
    # oneDNN keeps a kernel for each size of product that it has met: gigabytes, unless it is limited.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "256")
    keep_freed_memory()


def keep_freed_memory() -> None:
    # glibc returns each large freed tensor to the system, and pays a page fault per 4 kB to get it back.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        trim_threshold, mmap_max = -1, -4  # mallopt's names for them
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for any number of tokens, which is every argument's first dimension. The rest is fixed."""
    fast = torch.compile(function)

    def call(*args: Any) -> Any:
        for arg in args:
            for tensor in arg if isinstance(arg, tuple) else (arg,):
                if isinstance(tensor, Tensor):
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return fast(*args)

    return call


def set_compiled(model: Transformer, on: bool) -> None:
    """Fuse the many small operations between the matrix products. The weights' names do not change."""
    methods: list[tuple[nn.Module, str]] = []
    for block in model.model.blocks:
        methods.append((block, "before_attention"))
        if isinstance(block.mlp, FeedForward):
            methods.append((block, "after_attention"))
        else:  # routing decides the experts' sizes, so it stays outside
            methods += [
                (expert, "forward") for expert in block.mlp.modules() if isinstance(expert, FeedForward)
            ]
    for module, name in methods:
        vars(module).pop(name, None)
        if on:
            setattr(module, name, compiled(getattr(module, name)))
