"""An export must give our model's logits, so each is loaded in transformers and compared."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pocketmind.console import say
from pocketmind.errors import InputError, first_line, import_extra, is_out_of_memory
from pocketmind.model.attention import Packed
from pocketmind.model.config import LMConfig
from pocketmind.model.formats.huggingface_export import write_stock_model
from pocketmind.model.kernels.fast_packed import FastPacked
from pocketmind.model.store.behaviour import fixed_model
from pocketmind.model.store.building import build_model
from pocketmind.model.store.weights import Weights

# The largest difference in a logit, as a fraction of the largest logit. Real weights get more room, because
# training can leave a model that magnifies rounding.
_PROBE_TOLERANCE, _TOLERANCE = 2e-4, 5e-3
_MOST_TOKENS = 4096  # for the whole model, which could take an hour on more. A shallow probe reads the rest


def why_not_stock(weights: Weights, folder: Path) -> str | None:
    """Writes them into `folder` for a class of transformers. None if that computes what our code does."""
    import_extra("transformers", "Checking an export")
    import_extra("safetensors", "An export")
    config = weights.config
    try:
        reason = _probe(config, folder, _MOST_TOKENS)
        if not reason and config.context_len > _MOST_TOKENS:
            say(f"Checking the whole context of {config.context_len:,} tokens. This may take some minutes.")
            reason = _probe(replace(config, n_layers=min(config.n_layers, 4)), folder, config.context_len)
        if reason:
            return reason
    except KeyError as error:
        return f"only one of the two has {error.args[0]}"
    except (InputError, RuntimeError, IndexError) as error:  # there is no such class, or it cannot be narrow
        if is_out_of_memory(error):
            raise
        return first_line(error).rstrip(".")
    write_stock_model(weights.tensors, config, folder)
    return _difference(folder, _with_all_experts(config), weights.tensors, _MOST_TOKENS, _TOLERANCE)


def check_own_code(weights: Weights, folder: Path) -> None:
    try:
        reason = _difference(folder, weights.config, weights.tensors, _MOST_TOKENS, _TOLERANCE, own_code=True)
    except (ImportError, AttributeError, TypeError, NameError, LookupError) as error:
        reason = f"{type(error).__name__}: {first_line(error)}"
    if reason:
        raise InputError(
            f"In transformers, this model's own files do not give what it gives here ({reason}), so nothing "
            "was written. The model must depend on those files alone, and use only what `Layout` offers."
        )


def _probe(config: LMConfig, scratch: Path, most_tokens: int) -> str | None:
    """A narrow model on made-up weights. Real ones can hide an edit: early on, a block adds very little."""
    sizes: dict[str, Any] = {
        "vocab_size": 256,
        "d_model": 64,
        "ffn_dim": 64,
        "n_heads": 4,
        "kv_heads": 2,
        "head_dim": 16,
    }
    model = fixed_model(replace(config, **sizes))
    config, tensors = replace(model.config, builder=config.builder), model.state_dict()
    tensors["model.norm.weight"] *= 32  # for logits as large as a trained model's
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as name:
        write_stock_model(tensors, config, folder := Path(name))
        routing = _difference(folder, config, tensors, 32, _PROBE_TOLERANCE) if config.use_moe else None
        return routing or _difference(
            folder, _with_all_experts(config), tensors, most_tokens, _PROBE_TOLERANCE
        )


def _with_all_experts(config: LMConfig) -> LMConfig:
    """Among many tokens, rounding alone would send one to another expert."""
    return replace(config, active_experts=config.n_experts)


@torch.no_grad()
def _difference(
    folder: Path,
    config: LMConfig,
    tensors: Mapping[str, Tensor],
    most_tokens: int,
    tolerance: float,
    own_code: bool = False,
) -> str | None:
    length = min(config.context_len, most_tokens)
    ids = torch.randint(config.vocab_size, [length], generator=torch.Generator().manual_seed(0))
    # Only some places, since all the logits could fill the memory.
    places = torch.linspace(0, length - 1, min(length, 512)).round().long()
    model = build_model(config, tensors, ids.device).eval()
    layout = (Packed if own_code else FastPacked)([length], ids.device)  # its own code has no kernels
    ours = model.logits(model.hidden_states(ids, layout)[places])
    if not ours.isfinite().all():
        raise InputError(
            "These weights give logits that are not finite, so nothing was written. The run that made "
            "them diverged: train again with a lower --learning_rate."
        )
    other, loading = _load(folder, config, own_code)
    if misfits := sorted([*loading["missing_keys"], *loading["unexpected_keys"]]):
        return f"only one of the two has {misfits[0]}"
    if loading["mismatched_keys"]:
        return "their tensors have other shapes"
    if own_code:  # that part of transformers changes most often
        other.generate(ids[None, :2], max_new_tokens=2, do_sample=False)
    theirs = other(ids[None], logits_to_keep=places).logits[0]
    error = (theirs - ours).abs().max() / ours.abs().max().clamp(min=1e-9)
    return None if error <= tolerance else f"their logits differ by {error:.2%} of the largest"


def _load(folder: Path, config: LMConfig, own_code: bool) -> Any:
    transformers = import_extra("transformers", "Checking an export")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    all_experts = config.use_moe and config.active_experts == config.n_experts and not own_code
    changes = {"num_experts_per_tok": config.n_experts} if all_experts else {}
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(
        folder, trust_remote_code=own_code, output_loading_info=True, ignore_mismatched_sizes=True, **changes
    )
