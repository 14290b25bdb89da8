"""One step of decoding: a token for each reply in, the next one's logits out.

A small model's step is some 200 tiny operations, and starting each takes longer than running it.
So on CUDA the step is recorded once as a graph, and each later token costs one replay.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from pocketmind.console import say
from pocketmind.errors import first_line
from pocketmind.hardware import send
from pocketmind.model.generation.kv_cache import Decode, KVCache
from pocketmind.model.kernels.fast_attention import can_use_kernels
from pocketmind.model.transformer import Transformer

Step = Callable[[KVCache, Tensor, int], Tensor]  # `decode`, with its model given
_SHORTEST_RECORDED = 256  # places of the cache that a recorded step looks at


def decode(model: Transformer, cache: KVCache, inputs: Tensor, length: int) -> Tensor:
    """inputs [2, replies] holds their tokens and those tokens' positions -> logits [replies, vocab]"""
    return model.logits(model.hidden_states(inputs[0], Decode(cache, inputs[1], length))).float()


def agree(found: Tensor, expected: Tensor) -> bool:
    """Up to half precision's rounding. Logits that are not finite have an error of their own."""
    return bool((found - expected).norm() <= 0.05 * expected.norm() or not expected.isfinite().all())


class Decoding:
    def __init__(self, model: Transformer, cache: KVCache, compiled: Step | None, cuda_graphs: bool) -> None:
        self.model, self.cache, self.compiled = model, cache, compiled
        self.records = cuda_graphs and cache.device.type == "cuda"
        # By (rows, length), each a power of two, so that there are few. A graph's memory is fixed.
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle() if self.records else None  # one graph runs at a time
        self._stream = torch.cuda.Stream(cache.device) if self.records else None

    def logits(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        rows, length = len(tokens), max(positions) + 1
        if not self.records:
            suits = rows == 1 and can_use_kernels(self.model.config, length)  # what was compiled
            step = self.compiled if self.compiled and suits else partial(decode, self.model)
            return step(self.cache, send(torch.tensor([tokens, positions]), self.cache.device), length)
        rows = min(power_of_two(rows), self.cache.slots)
        length = min(power_of_two(max(length, _SHORTEST_RECORDED)), self.cache.length)
        spare = [0] * (rows - len(tokens))  # these write into free slots, which are filled anew before use
        inputs = torch.tensor([[*tokens, *spare], [*positions, *spare]])
        if (rows, length) not in self._graphs:
            return self._record(send(inputs, self.cache.device), length)[: len(tokens)]
        graph, its_inputs, its_logits = self._graphs[rows, length]
        its_inputs.copy_(inputs.pin_memory(), non_blocking=True)
        graph.replay()
        return its_logits[: len(tokens)]

    def _record(self, inputs: Tensor, length: int) -> Tensor:
        """Take this step plainly, which also warms the libraries up, and then again by a new graph."""
        before = [rows.clone() for rows in self.cache.last_rows]
        expected = decode(self.model, self.cache, inputs, length)
        try:
            # Recorded on other tokens, and with its result wiped, it can agree only by really running.
            graph, its_inputs = torch.cuda.CUDAGraph(), torch.stack([torch.zeros_like(inputs[0]), inputs[1]])
            # The first two restore the device and the stream even if the capture fails, as torch's does not.
            with (
                torch.cuda.device(self.cache.device),
                torch.cuda.stream(self._stream),
                _with_its_own_workspace(),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                logits = decode(self.model, self.cache, its_inputs, length)
            its_inputs.copy_(inputs)
            logits.fill_(torch.nan)
            self._set_last_rows(before)  # the keys and values are simply written again
            graph.replay()
            if not agree(logits, expected):
                raise RuntimeError("it gave other logits")
            self._graphs[inputs.shape[1], length] = graph, its_inputs, logits
        except RuntimeError as error:
            reason = first_line(error)
            say(f"Warning: a CUDA graph cannot decode this model ({reason}), so a slower way is used.")
            self.records = False
            self._set_last_rows(before)
            return decode(self.model, self.cache, inputs, length)
        return expected

    def _set_last_rows(self, saved: list[Tensor]) -> None:
        for rows, values in zip(self.cache.last_rows, saved, strict=True):
            rows.copy_(values)


@contextmanager
def _with_its_own_workspace() -> Iterator[None]:
    """Graphs would share cuBLAS's scratch memory, which torch frees with the first of them to be destroyed
    (pytorch issue 193402). With none at hand, cuBLAS takes it from the pool of the graph being recorded."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
