"""FSDP2: each process keeps a slice of every weight, gradient and optimizer state."""

from typing import Any

from torch import Tensor, nn

from model.transformer import Transformer


def shard(root: nn.Module, model: Transformer, device_type: str, processes: int) -> None:
    """A block's weights are gathered only while it runs. The tied embedding stays with the root."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device_type, (processes,))
    for block in model.model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(root, mesh=mesh, reshard_after_forward=True)


def whole(tensor: Any) -> Tensor:
    """Gather a tensor if it is sharded; every process must then call this together."""
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered


def like(tensor: Tensor, other: Any) -> Tensor:
    """This process's slice of a whole tensor, if `other` is sharded."""
    if not hasattr(other, "full_tensor"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)
