"""How much arithmetic a model does, and how much a device can: the two sides of `mfu`."""

import re
from functools import lru_cache

import torch

from pocketmind.model.config import LMConfig
from pocketmind.model.store.building import skeleton

# The makers' dense TFLOP/s in half precision with float32 sums, which is what training uses.
_PEAKS = {
    "RTX 3060": 25, "RTX 3070": 41, "RTX 3080": 60, "RTX 3090": 71, "RTX 3090 Ti": 80,
    "RTX 4070": 58, "RTX 4080": 97, "RTX 4090": 165, "RTX 5090": 210,
    "T4": 65, "V100-SXM2-..GB": 125, "A10": 125, "L4": 121, "L40S": 362, "A[18]00[- ].*": 312,
    "H[18]00 PCIe": 756, "H100 80GB HBM3": 989, "H200": 989,
}  # fmt: skip


def peak_tflops(card: str) -> float | None:
    """By the whole name, since a laptop's or a cut-down card of the same family is slower."""
    name = re.sub(r"^(NVIDIA |GeForce |Tesla )+", "", card)
    return next((peak for known, peak in _PEAKS.items() if re.fullmatch(known, name)), None)


def device_peak_tflops(device: torch.device, dtype: torch.dtype) -> float | None:
    known = device.type == "cuda" and dtype != torch.float32
    return peak_tflops(torch.cuda.get_device_name(device)) if known else None


@lru_cache(maxsize=4)
def added_tables(model: LMConfig) -> list[int]:
    """The size of each embedding table but the stock model's own."""
    decoder = skeleton(model).model
    tables = (m for m in decoder.modules() if isinstance(m, torch.nn.Embedding))
    return [table.weight.numel() for table in tables if table is not decoder.embed_tokens]


@lru_cache(maxsize=4)
def flops_per_token(model: LMConfig) -> int:
    """Two for each weight in the forward pass, and four in the backward. A lookup is no arithmetic."""
    return 6 * (skeleton(model).count_parameters(active_only=True) - sum(added_tables(model)))


def sequence_flops(model: LMConfig, length: int, targets: int, frozen: bool = False) -> float:
    """The least that training on one sequence needs: no filler, no recomputing, logits only for targets.

    Attention counts the causal half of its scores. `frozen` weights, as under LoRA, need no gradient.
    """
    embedding = model.vocab_size * model.d_model
    in_blocks = flops_per_token(model) - 6 * embedding * (1 if model.tie_embeddings else 2)
    matmuls = (length * in_blocks + targets * 6 * embedding) * (2 / 3 if frozen else 1)
    return matmuls + 6 * model.n_layers * model.n_heads * model.head_dim * length**2


def typical_flops(device_type: str) -> float:
    """A round number for a laptop CPU, an Apple GPU or an RTX 3090. Only rough sizing rests on it."""
    return {"cpu": 1.5e11, "mps": 2e12}.get(device_type, 3e13)
