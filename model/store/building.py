"""A model around tensors that exist already. It assumes nothing of the layers, which a user may change."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pocketmind.errors import InputError
from pocketmind.model.config import LMConfig
from pocketmind.model.transformer import Transformer


class _SkipInit(TorchFunctionMode):
    """Makes `nn.init` leave parameters alone. Memory that is never written to costs nothing."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", "") == "torch.nn.init":
            tensor = args[0] if args else kwargs.get("tensor")
            if isinstance(tensor, nn.Parameter):
                return tensor
        return func(*args, **kwargs)


def empty_model(config: LMConfig) -> Transformer:
    """Parameters without values, and real buffers. The meta device would lose those that no file holds."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), _SkipInit():
        return Transformer(config)


@lru_cache(maxsize=4)
def skeleton(config: LMConfig) -> Transformer:
    """Shapes alone, however large, for asking what a model consists of. It is shared: do not change it."""
    with torch.device("meta"), _SkipInit():
        return Transformer(config)


def build_model(
    config: LMConfig, tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype = torch.float32
) -> Transformer:
    """A model that holds `tensors` themselves, with no random weights made first and no second copy."""
    model = empty_model(config)
    # A tied tensor has several keys, and is filled once, from the first. Filling in place keeps the tie.
    keys: dict[Tensor, list[str]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        keys.setdefault(tensor, []).append(key)
    aliases = {key for names in keys.values() for key in names[1:]}
    wanted = {names[0]: tensor.shape for tensor, names in keys.items()}
    if misfit := first_misfit({key: t for key, t in tensors.items() if key not in aliases}, wanted):
        raise InputError(
            f"The weights do not fit the model: {misfit}. So model/transformer.py differs from the code "
            "that trained them. Go back to that code, or train again with this one."
        )
    for tensor in chain(model.parameters(), model.buffers()):
        value = tensors[keys[tensor][0]] if tensor in keys else tensor
        tensor.data = value.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype)
    return model


def first_misfit(tensors: Mapping[str, Tensor], wanted: Mapping[str, Sequence[int]]) -> str | None:
    """One missing, extra or misshapen tensor in words, where `load_state_dict` would list them all."""
    misfits = [f"{key} is missing" for key in wanted if key not in tensors]
    for key, tensor in tensors.items():
        if key not in wanted:
            misfits.append(f"{key} is extra")
        elif list(tensor.shape) != list(wanted[key]):
            misfits.append(f"{key} has the shape {list(tensor.shape)}, not {list(wanted[key])}")
    if len(misfits) > 1:
        return f"{misfits[0]} (one of {len(misfits)} differences)"
    return misfits[0] if misfits else None
