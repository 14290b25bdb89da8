"""Other projects store a layer's experts as a few large tensors, where we keep one module each."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from pocketmind.model.config import LMConfig
from pocketmind.model.formats.tensors import take

PROJECTIONS = ("gate", "up", "down")


def routed_experts(tensors: Mapping[str, Tensor], config: LMConfig, layer: int) -> list[Tensor]:
    """Gate and up [experts, ffn_dim, d_model], and down [experts, d_model, ffn_dim]."""
    return [torch.stack(_each(tensors, layer, "experts", config.n_experts, name)) for name in PROJECTIONS]


def shared_expert(tensors: Mapping[str, Tensor], config: LMConfig, layer: int) -> list[Tensor]:
    """Gate, up and down of one wide feed-forward, which equals the sum of the shared experts."""
    return [
        torch.cat(_each(tensors, layer, "shared_experts", config.shared_experts, name), int(name == "down"))
        for name in PROJECTIONS
    ]


def _each(tensors: Mapping[str, Tensor], layer: int, group: str, count: int, name: str) -> list[Tensor]:
    return [tensors[f"model.layers.{layer}.mlp.{group}.{i}.{name}_proj.weight"] for i in range(count)]


def to_granite(tensors: Mapping[str, Tensor], config: LMConfig) -> dict[str, Tensor]:
    """Granite puts the gate's rows above up's, as one input matrix."""
    result = {key: tensor for key, tensor in tensors.items() if ".mlp." not in key}
    for layer in range(config.n_layers):
        prefix = f"model.layers.{layer}."
        result[f"{prefix}block_sparse_moe.router.layer.weight"] = tensors[f"{prefix}mlp.gate.weight"]
        groups = {"block_sparse_moe": routed_experts(tensors, config, layer)}
        if config.shared_experts:
            groups["shared_mlp"] = shared_expert(tensors, config, layer)
        for group, (gate, up, down) in groups.items():
            result[f"{prefix}{group}.input_linear.weight"] = torch.cat([gate, up], dim=-2)
            result[f"{prefix}{group}.output_linear.weight"] = down
    return result


def from_granite(tensors: Mapping[str, Tensor], config: LMConfig, source: Path) -> dict[str, Tensor]:
    result = dict(tensors)

    def remove(key: str, dimensions: int) -> Tensor:
        take(result, key, dimensions, source)
        return result.pop(key)

    for layer in range(config.n_layers):
        prefix = f"model.layers.{layer}."
        result[f"{prefix}mlp.gate.weight"] = remove(f"{prefix}block_sparse_moe.router.layer.weight", 2)
        gate, up = remove(f"{prefix}block_sparse_moe.input_linear.weight", 3).tensor_split(2, dim=1)
        down = remove(f"{prefix}block_sparse_moe.output_linear.weight", 3)
        groups = {"experts": [gate.unbind(), up.unbind(), down.unbind()]}
        if config.shared_experts:
            gate, up = remove(f"{prefix}shared_mlp.input_linear.weight", 2).tensor_split(2)
            down = remove(f"{prefix}shared_mlp.output_linear.weight", 2)
            width = config.ffn_dim
            groups["shared_experts"] = [gate.split(width), up.split(width), down.split(width, dim=1)]
        for group, matrices in groups.items():
            for name, each in zip(PROJECTIONS, matrices, strict=True):
                for i, matrix in enumerate(each):  # a copy, so that each is a tensor of its own
                    key = f"{prefix}mlp.{group}.{i}.{name}_proj.weight"
                    result[key] = matrix.clone(memory_format=torch.contiguous_format)
    return result
