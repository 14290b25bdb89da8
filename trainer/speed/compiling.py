"""torch.compile, put around each block's own `forward`, the loss and Muon's update.

Each becomes one graph, in which the small operations between the matmuls are fused. The number of tokens
is left open, so no batch compiles it again. No weight's name changes. Dropout, or an edit of
`plain_attention`, splits a block's graph.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from pocketmind.allocator import release_memory
from pocketmind.console import say
from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.errors import first_line, is_out_of_memory
from pocketmind.hardware import matmul_dtype, mixed_precision
from pocketmind.model.checks import as_if_trained
from pocketmind.model.kernels.fast_packed import FastPacked
from pocketmind.model.transformer import Transformer
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.objectives import next_token_loss
from pocketmind.trainer.optimizers import Muon, Optimizer, orthogonalize
from pocketmind.trainer.speed.plan import Plan
from pocketmind.trainer.speed.shared_prefixes import share_prefixes

# This fusion has given wrong gradients with no error (pytorch issues 190796 and 193061). It also makes
# Inductor compile again, in mid-run, at the first micro-batch under 10,240 tokens.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}
_TRACING = {
    "skip_nnmodule_hook_guards": False,  # or it would not notice a hook that only some blocks have
    "capture_scalar_outputs": True,  # how many tokens each expert gets
    "recompile_limit": 64,  # blocks that differ each need a version
}
_TOLERANCE = 0.3  # of a gradient, relative to its size. In bfloat16 or int8, rounding gives about 0.03.


def compile_model(model: Transformer, dtype: torch.dtype, plan: Plan, shares: bool = False) -> str | None:
    """Compile now, since a missing compiler shows only once something runs. If it cannot be, say why.

    With `shares`, batches may go through `share_prefixes`, whose layout needs a second version.
    """
    if model.device.type == "cuda" and not find_spec("triton"):  # the compiler would notice only at its end
        return (
            "torch.compile cannot run here, so training goes on without it (Triton is not installed). "
            "On Windows, install triton-windows: docs/gpu.md gives the version."
        )
    try:
        _set_compiled(model, plan, True)
        for shared in sorted({False, shares}):
            check_gradients(model, dtype, plan.token_budget, shared)
        return None
    except Exception as error:  # the ways to lack a compiler are many, and differ by platform
        if is_out_of_memory(error):  # which the first step will recover from
            return None
        reason = first_line(error)
    finally:
        model.zero_grad()
    _set_compiled(model, plan, False)
    release_memory(model.device)
    trial_pass(model, dtype, 16)  # a bug in the model fails here too, with its own traceback
    model.zero_grad()
    fault = "failed on this model" if _compiler_works(model.device) else "cannot run here"
    return f"torch.compile {fault}, so training goes on without it ({reason})."


def uncompiled(is_compiled: bool) -> AbstractContextManager[Any]:
    """For work too rare to be worth compiling a second version for."""
    return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()


def trial_pass(model: Transformer, dtype: torch.dtype, token_budget: int, shares: bool = False) -> int:
    """Always the same batch, because the compiler tunes its kernels, and so their rounding, to it.

    It is two samples that begin alike, again and again. Returns how many there were in all.
    """
    length = max(8, min(token_budget, 512) // 2)
    rows = 2 * max(1, token_budget // (2 * length))
    both = np.arange(2 * length + 2).reshape(2, -1) % model.config.vocab_size
    both[:, : length * 3 // 4] = both[0, : length * 3 // 4]
    both[:, length * 3 // 4] = 0, 1
    samples = [Sample(row, [(both[row % 2], np.ones(length + 1, bool))]) for row in range(rows)]
    batch = collate_fn(samples, rows * length)[0].to(model.device)
    with mixed_precision(model.device, dtype):
        batch = share_prefixes(batch, model.config) if shares else batch
        loss, _ = next_token_loss(model.train(), batch, TrainConfig())
    loss.backward()
    return rows


def check_gradients(model: Transformer, dtype: torch.dtype, token_budget: int, shares: bool) -> None:
    """Compiled against plain PyTorch, at the run's real size, since the compiler picks kernels by size."""
    if model.config.dropout:  # the two would draw different masks
        trial_pass(model, dtype, token_budget, shares)
        return
    with as_if_trained(model):
        model.zero_grad()
        with uncompiled(True):  # it needs more memory, but two rows give the same gradient a row
            rows = trial_pass(model, dtype, min(token_budget, 512))
        expected = {name: p.grad.cpu() / rows for name, p in model.named_parameters() if p.grad is not None}
        model.zero_grad()
        rows = trial_pass(model, dtype, token_budget, shares)
    # All layers run the same code, so each kind of weight is judged over all of them. A norm's gradient is
    # too small to show in the whole model's, and rounding can move one expert's by much.
    errors: defaultdict[str, float] = defaultdict(float)
    sizes: defaultdict[str, float] = defaultdict(float)
    for name, right in expected.items():
        kind, found = re.sub(r"\d+", "N", name), model.get_parameter(name).grad
        errors[kind] += float((right if found is None else found.cpu() / rows - right).norm()) ** 2
        sizes[kind] += float(right.norm()) ** 2
    for kind, error in errors.items():
        overflowed = dtype == torch.float16 and not math.isfinite(error)  # there is no loss scaling here
        if not (error <= _TOLERANCE**2 * sizes[kind] or overflowed):
            raise RuntimeError(f"its gradient for {kind} is wrong")


def _compiler_works(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception:
        return False
    return True


def compile_muon(optimizer: Optimizer) -> None:
    """Now, for each shape that it has, so that the first step's time is a step's."""
    if isinstance(muon := optimizer.parts.get("Muon"), Muon):
        muon.orthogonalize = _compiled(orthogonalize, dynamic=False)
        try:
            with torch.no_grad():
                for weights in (group["params"] for group in muon.param_groups):
                    zeros = torch.zeros(len(weights), *weights[0].shape, device=weights[0].device)
                    muon.orthogonalize(zeros, muon.dtype)
        except Exception as error:
            say(f"torch.compile failed on Muon, which goes on without it ({first_line(error)}).")
            muon.orthogonalize = orthogonalize


def _set_compiled(model: Transformer, plan: Plan, on: bool) -> None:
    model.gradient_checkpointing_disable()  # it goes around what is compiled, so a new plan can switch it
    vars(model).pop("compiler", None)
    for block in model.model.layers:
        if isinstance(block.forward, partial) and block.forward.func is _run_block:
            block.forward = block.forward.args[1]
        if on:
            block.forward = partial(_run_block, model, block.forward, _for_any_length(_call))
    if on:
        vars(model)["compiler"] = cache(_for_any_length)  # for model/kernels/chunks.py
    plan.apply(model)


def _run_block(model: Transformer, plain: Any, compiled: Any, x: Tensor, *args: Any, **named: Any) -> Any:
    layout = next((arg for arg in (*args, *named.values()) if isinstance(arg, FastPacked)), None)
    if layout is None:  # chat's, or a plain one
        return plain(x, *args, **named)
    layout.choose_kernel(model.config, matmul_dtype(x), model.config.dropout * model.training)
    if torch.is_grad_enabled() and not x.requires_grad:  # or under LoRA the first block would be compiled too
        x = x.detach().requires_grad_()
    return compiled(plain, x, *args, **named)


def _call(forward: Any, *args: Any, **named: Any) -> Any:
    """The block comes as an argument, so that a deep copy of the model runs its own."""
    return forward(*args, **named)


def _for_any_length(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for any number of tokens, which is every tensor's first dimension. The rest is fixed."""
    compiled = _compiled(function)

    def call(*args: Any, **named: Any) -> Any:
        given = tree_leaves([vars(a) if isinstance(a, FastPacked) else a for a in (*args, *named.values())])
        tensors = [tensor for tensor in given if isinstance(tensor, Tensor) and tensor.dim()]
        if len(tensors[0]) < 2:  # the compiler would make a version of its own for no rows, or for one
            return function(*args, **named)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*args, **named)

    return call


def _compiled(function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=dynamic, options=_OPTIONS)
    traced: Callable[..., Any] = torch._dynamo.config.patch(_TRACING)(compiled)
    return traced
