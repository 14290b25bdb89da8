"""The pretend card's kernels. Each is the CPU's, held to CUDA's rules, and counted."""

import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch import Tensor

aten = torch.ops.aten
pretend = SimpleNamespace(
    **{
        name: getattr(torch.ops.pretend, name).default._op
        for name in ("to_host", "to_card", "follow", "bytes_in_use")
    }
)
# Their results are numbers for the host, or have sizes that depend on the values.
WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
INDEXING = {"index", "index_put_", "_index_put_impl_"}  # whose indices may be on the host
MATMULS = {"mm", "_int_mm", "_flash_attention_forward", "_flash_attention_backward"}
NO_KERNEL = {"empty", "empty_strided", "resize_", "set_"}  # and views, which device.cpp takes


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)
    waits: list = field(default_factory=list)
    replays: int = 0


class State:
    counts = Counts()
    peak_bytes, most_bytes = 0, 24 << 30
    others_bytes = 0  # what other programs hold
    has_values = True
    workspace = None  # a weak reference to the pool that cuBLAS took its scratch memory from
    capture = None  # the graph being captured


@contextmanager
def counting():
    State.counts = counts = Counts()
    yield counts
    State.counts = Counts()


def tensors_in(value):
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def mapped(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)(mapped(function, item) for item in value)
    return function(value)


@contextmanager
def below_autograd():
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


def wait(why):
    if State.capture:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({why})")
    State.counts.waits.append(why)


def check_rules(name, args, tensors):
    if name == "copy_":
        to, source, *non_blocking = args
        if source.is_cuda != to.is_cuda and not (to.is_cuda and any(non_blocking)):
            wait("upload" if to.is_cuda else "download")
        return
    indices = tensors_in(args[1]) if name in INDEXING else []
    if name in WAITS or any(index.dtype == torch.bool or index.is_cpu for index in indices):
        wait(name)
    if any(t.is_cpu and t.dim() and all(t is not index for index in indices) for t in tensors):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({name})"
        )


@cache
def tensor_places(op):
    """Where a number stands for a tensor: on the way to Python, such tensors became numbers."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return set()
    return {place for place, about in enumerate(op._schema.arguments) if str(about.type) == "Tensor"}


@below_autograd()
def launch(op, *args, kernel=None, **kwargs):
    name, given = op.overloadpacket.__name__, tensors_in([*args, *kwargs.values()])
    check_rules(name, args, given)
    places = tensor_places(op)
    args = [torch.tensor(a) if i in places and isinstance(a, int | float) else a for i, a in enumerate(args)]
    on_card = {id(t): (t, pretend.to_host(t)) for t in given if t.is_cuda}

    def to_host(value):
        return torch.device("cpu") if isinstance(value, torch.device) else on_card.get(id(value), [value])[-1]

    if name in MATMULS and not State.has_values:
        kernel = partial(shapes_only, op)
    elif op is aten.mm.out:  # many CPUs take ten times as long in half precision
        kernel = lambda a, b, out: out.copy_(a.float() @ b.float())  # noqa: E731
    call = partial(kernel or op, *mapped(to_host, args), **{k: mapped(to_host, v) for k, v in kwargs.items()})
    computes = name not in NO_KERNEL
    result = State.capture.add(op, call) if State.capture and computes else call()
    if computes and not State.capture:
        State.counts.launches[name] += 1

    sources = [card for card, _ in on_card.values()]
    for card, host in on_card.values():
        if card.shape != host.shape or name == "set_":
            pretend.follow(card, host, sources)
    passed_in = {id(host): card for card, host in on_card.values()} | {id(t): t for t in given}

    def to_card(value):
        if not isinstance(value, Tensor):
            return value
        return passed_in[id(value)] if id(value) in passed_in else pretend.to_card(value, sources)

    result = mapped(to_card, result)
    if pretend.bytes_in_use() > State.most_bytes:
        raise torch.OutOfMemoryError("CUDA out of memory")
    State.peak_bytes = max(State.peak_bytes, pretend.bytes_in_use())
    return result


class Pool:
    """The memory of some graphs, which lasts as long as they do."""


class Graph:
    """A capture notes each kernel with its memory, and changes none. A replay runs just those."""

    def __init__(self):
        self.kernels, self.undo, self.workspace = [], [], None

    def add(self, op, call):
        values = (
            dict(zip((about.name for about in op._schema.arguments), call.args, strict=False)) | call.keywords
        )
        written = [values.get(about.name) for about in op._schema.arguments if about.is_write]
        self.undo += [(tensor, tensor.clone()) for tensor in tensors_in(written) if tensor.numel()]
        self.kernels.append((call, result := call()))
        return result

    @contextmanager
    def capturing(self, pool=None, *_, **__):
        self.pool = pool or Pool()
        self.workspace = State.workspace = State.workspace or weakref.ref(self.pool)
        State.capture = self
        try:
            yield
        finally:
            State.capture = None
            while self.undo:
                tensor, before = self.undo.pop()
                tensor.copy_(before)

    @below_autograd()
    def replay(self):
        if self.kernels and self.workspace() is None:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        State.counts.replays += 1
        for call, result in self.kernels:
            for kept, new in zip(tensors_in(result), tensors_in(call()), strict=True):
                kept.copy_(new)


def shapes_only(op, *args, out=None, **kwargs):
    def on_meta(value):
        return value.to("meta") if isinstance(value, Tensor) else value

    if op.overloadpacket is aten._int_mm:
        require_cublas_layout(*args)
    if out is not None:
        return out
    result = op(*map(on_meta, args), **kwargs)
    return mapped(lambda tensor: torch.empty_like(tensor, device="cpu"), result)


def log_softmax(x, dim, half_to_float):
    return (x.float() if half_to_float else x).log_softmax(dim)


def int_mm(a, b):
    require_cublas_layout(a, b)
    return (a.double() @ b.double()).int()


def require_cublas_layout(a, b):
    if len(a) <= 16 or a.shape[1] % 8 or b.shape[1] % 8 or not (a.is_contiguous() and b.T.is_contiguous()):
        raise RuntimeError(f"CUBLAS_STATUS_NOT_SUPPORTED: {a.shape}, {a.stride()} by {b.shape}, {b.stride()}")


def _attention_weights(q, k, v, starts, longest, is_causal):
    """What FlashAttention requires, and its probabilities [heads, tokens, tokens] by the formula."""
    assert (
        q.dtype == k.dtype == v.dtype != torch.float32 and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    )
    assert starts.dtype == torch.int32 and starts[0] == 0 and starts[-1] == len(q)
    assert starts.diff().max() <= longest
    index = torch.arange(len(q))
    sequence = torch.bucketize(index, starts, right=True)
    allowed = (sequence[:, None] == sequence) & ((index[:, None] >= index) | (not is_causal))
    q, k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~allowed, -torch.inf).softmax(-1), q, k, v


def flash_forward(q, k, v, starts, _, longest, __, dropout, is_causal, *unused, **options):
    weights, *_, values = _attention_weights(q, k, v, starts, longest, is_causal)
    output = (weights @ values).transpose(0, 1).to(q.dtype).contiguous()
    return output, torch.zeros(q.shape[1], len(q)), *(torch.empty(0) for _ in range(3))


def flash_backward(upstream, q, k, v, output, lse, starts, _, longest, __, dropout, is_causal, *a, **options):
    weights, queries, keys, values = _attention_weights(q, k, v, starts, longest, is_causal)
    upstream = upstream.float().transpose(0, 1)
    of_weights = upstream @ values.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) / q.shape[-1] ** 0.5
    gradients = of_scores @ keys, of_scores.mT @ queries, weights.mT @ upstream
    return tuple(
        gradient.unflatten(0, (x.shape[1], -1)).sum(1).transpose(0, 1).to(x.dtype).contiguous()
        for gradient, x in zip(gradients, (q, k, v), strict=True)
    )


def register():
    """Returns the libraries, which must be kept alive."""
    every, ours = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(launch, "CUDA")
    own = {aten._int_mm.default: int_mm, aten._flash_attention_forward.default: flash_forward}
    own |= {aten._flash_attention_backward.default: flash_backward, aten._log_softmax.default: log_softmax}
    # These would fall to a kernel that is shared between devices, where a CUDA build has its own.
    whole = [aten.copy_, *(getattr(aten, name) for name in FOREACH)]
    own |= {getattr(packet, name): None for packet in whole for name in overloads_with_kernels(packet)}
    for op, kernel in own.items():
        ours.impl(op, partial(launch, op, kernel=kernel), "CUDA")
    return every, ours


FOREACH = [f"_foreach_{name}" for name in ("zero_", "norm", "mul_", "add_", "lerp", "lerp_")]


def overloads_with_kernels(packet):
    return [
        name for name in packet.overloads() if torch._C._dispatch_has_kernel(getattr(packet, name).name())
    ]
