"""Making several processes' gradients one. With a single process, little happens here.

By default each process holds the whole model, and the gradients are summed once a step.
With FSDP2 each keeps only a slice (a shard) of every weight, gradient and optimizer state.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pocketmind.dataset.batches import Batch
from pocketmind.errors import RunError, is_out_of_memory
from pocketmind.model.attention import Packed
from pocketmind.model.transformer import Transformer
from pocketmind.trainer.distributed.processes import Processes


class OutOfMemory(Exception):
    """In some process. `largest` is the size of the largest micro-batch there that can be divided, or 0."""

    def __init__(self, largest: int) -> None:
        self.largest = largest


class Parallel:
    def __init__(
        self, model: Transformer, processes: Processes, use_fsdp: bool, critic: nn.Module | None = None
    ) -> None:
        self.model, self.processes = model, processes
        self.networks = networks = nn.ModuleList([model, critic] if critic else [model])
        self.sharded = use_fsdp and processes.count > 1
        self._gradients: Tensor | None = None
        if self.sharded:
            _shard(model, processes)
        elif processes.count > 1:
            for tensor in networks.state_dict().values():  # one seed may round differently on two machines
                dist.broadcast(tensor, src=0)
            # Every .grad is a view of one tensor, so that a single all-reduce sums them all.
            trained = [parameter for parameter in networks.parameters() if parameter.requires_grad]
            sizes = [parameter.numel() for parameter in trained]
            self._gradients = torch.zeros(sum(sizes), device=processes.device)
            for parameter, part in zip(trained, self._gradients.split(sizes), strict=True):
                parameter.grad = part.view_as(parameter)

    @contextmanager
    def passes(self, batches: Sequence[Batch], of_model: bool = True) -> Iterator[None]:
        """Goes around a process's passes over its batches. If memory runs out in one process, all raise."""
        largest = None
        try:
            self._keep_in_step(len(batches) * of_model)  # no other network is sharded
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.stop_if_sharded()
            largest = max((len(batch.tokens) for batch in batches if len(batch.samples) > 1), default=0)
        if failures := [size for size in self.processes.gather(largest) if size is not None]:
            raise OutOfMemory(max(failures))
        if torch.is_grad_enabled():
            self._sum_gradients()
        elif self.sharded:  # otherwise it is backward() that frees the gathered embedding
            self.model.reshard()  # type: ignore[operator]

    def stop_if_sharded(self) -> None:
        """After memory has run out. The others are inside a collective, until our exit frees them."""
        if self.sharded:
            raise RunError(
                "Out of memory under FSDP. The last checkpoint is intact: run the same command again with "
                "a lower --max_memory, or with --use_checkpoint."
            )

    def _keep_in_step(self, passes: int) -> None:
        """All the processes gather sharded weights together, so one with fewer passes makes empty ones."""
        for _ in range(max(self.processes.gather(passes)) - passes if self.sharded else 0):
            tokens = torch.zeros(8, dtype=torch.int64, device=self.processes.device)
            logits = self.model.logits(self.model.hidden_states(tokens, Packed([8], tokens.device)))
            if torch.is_grad_enabled():
                (logits.sum() * 0).backward()

    def _sum_gradients(self) -> None:
        if self._gradients is not None:
            dist.all_reduce(self._gradients)
        elif self.sharded:  # which has taken their mean, during backward()
            gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
            torch._foreach_mul_(gradients, self.processes.count)


def _shard(model: Transformer, processes: Processes) -> None:
    """A block's weights are gathered only while it runs. The rest stay from forward to backward,
    because the objective reads the output layer's in between."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(processes.device.type, (processes.count,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    register_fsdp_forward_method(model, "hidden_states")


def gathered(tensor: Any) -> Tensor:
    """The whole of a tensor that may be sharded. If it is, every process must call this together."""
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole


def sharded_like(tensor: Tensor, other: Any) -> Tensor:
    """This process's slice of a whole tensor, if `other` is sharded."""
    if not hasattr(other, "full_tensor"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)
