"""torch.compile, which fuses the many small operations between the matmuls. No weight's name changes."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from pocketmind.allocator import is_out_of_memory, release_memory
from pocketmind.errors import first_line
from pocketmind.hardware import mixed_precision
from pocketmind.model.attention import Packed
from pocketmind.model.checks import every_layer_awake
from pocketmind.model.moe import MixtureOfExperts
from pocketmind.model.transformer import Block, Transformer

# This fusion has given wrong gradients with no error (pytorch issues 190796 and 193061). It also makes
# Inductor compile again, in mid-run, at the first micro-batch under 10,240 tokens.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}
_TOLERANCE = 0.3  # of a gradient, relative to its size. In bfloat16 or int8, rounding gives about 0.03.


def compile_model(model: Transformer, dtype: torch.dtype, token_budget: int) -> str | None:
    """Compile now, since a missing compiler shows only once something runs. If it cannot be, say why."""
    if model.lm_head.weight.is_cuda and not find_spec("triton"):  # the compiler would notice only at its end
        return "torch.compile cannot run here, so training goes on without it (Triton is not installed)."
    try:
        _set_compiled(model, True)
        check_gradients(model, dtype, token_budget)
        return None
    except Exception as error:  # the ways to lack a compiler are many, and differ by platform
        if is_out_of_memory(error):  # which the first step will recover from
            return None
        reason = first_line(error)
    finally:
        model.zero_grad()
    _set_compiled(model, False)
    release_memory(model.lm_head.weight.device)
    trial_pass(model, dtype, 16)  # a bug in the model fails here too, with its own traceback
    model.zero_grad()
    fault = "failed on this model" if _compiler_works(model.lm_head.weight.device) else "cannot run here"
    return f"torch.compile {fault}, so training goes on without it ({reason})."


def uncompiled(is_compiled: bool) -> AbstractContextManager[Any]:
    """For work too rare to be worth compiling a second version for."""
    return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()


def trial_pass(model: Transformer, dtype: torch.dtype, token_budget: int) -> int:
    """Always the same batch, because the compiler tunes its kernels, and so their rounding, to it.

    Its rows are all alike. Returns how many there were.
    """
    device, length = model.lm_head.weight.device, max(8, min(token_budget, 512) // 2)
    rows = 2 * max(1, token_budget // (2 * length))
    tokens = torch.arange(length, device=device).repeat(rows) % model.config.vocab_size
    with mixed_precision(device, dtype):
        hidden = model.train().hidden_states(tokens, Packed([length] * rows, device))
        loss = model.lm_head.cross_entropy(hidden, tokens.roll(-1))
    loss.backward()
    return rows


def check_gradients(model: Transformer, dtype: torch.dtype, token_budget: int) -> None:
    """Compiled against plain PyTorch, at the run's real size, since the compiler picks kernels by size."""
    if model.config.dropout:  # the two would draw different masks
        trial_pass(model, dtype, token_budget)
        return
    with every_layer_awake(model):
        model.zero_grad()
        with uncompiled(True):  # it needs more memory, but two rows give the same gradient a row
            rows = trial_pass(model, dtype, min(token_budget, 512))
        expected = {name: p.grad.cpu() / rows for name, p in model.named_parameters() if p.grad is not None}
        model.zero_grad()
        rows = trial_pass(model, dtype, token_budget)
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


def _set_compiled(model: Transformer, on: bool) -> None:
    methods: list[tuple[nn.Module, str]] = [(model.lm_head, "losses_and_gradient")]
    for block in (module for module in model.modules() if isinstance(module, Block)):
        # All but `attend`, which depends on where sequences end. One version then serves every batch.
        methods += [(block.self_attn, "project"), (block.self_attn.o_proj, "forward")]
        vars(block.input_layernorm).pop("forward", None)
        if on:
            vars(block.input_layernorm)["forward"] = _for_any_length(
                _then_cast(block.input_layernorm.forward)
            )
        if isinstance(block.mlp, MixtureOfExperts):  # routing decides the experts' sizes, so it stays outside
            methods += [(expert, "forward") for expert in (*block.mlp.experts, *block.mlp.shared_experts)]
        else:
            methods.append((block, "after_attention"))
    for module, name in methods:
        vars(module).pop(name, None)
        if on:
            setattr(module, name, _for_any_length(getattr(module, name)))


def _then_cast(norm: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Only matmuls read its output. To cast it for them at once saves writing it in float32."""

    def cast(x: Tensor) -> Tensor:
        device = x.device.type
        return norm(x).to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype)

    return cast


def _for_any_length(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for any number of tokens, which is every tensor's first dimension. The rest is fixed."""
    compiled = torch.compile(function, options=_OPTIONS)

    def call(*args: Any) -> Any:
        if len(args[0]) < 2:  # the compiler would make a version of its own for no rows, or for one
            return function(*args)
        for arg in args:
            parts = (arg.positions,) if isinstance(arg, Packed) else arg if isinstance(arg, tuple) else (arg,)
            for tensor in parts:
                if isinstance(tensor, Tensor):
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*args)

    return call
