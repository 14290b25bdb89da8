"""One step: micro-batches forward and backward, one reduction, clipping, and the update."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dataset.collate import IDLE, MicroBatch, collate_fn
from dataset.steps import Sample
from model.moe import balance_loss
from model.transformer import Transformer
from trainer.config import TrainConfig
from trainer.evaluation import scored_hidden
from trainer.objectives import Figures, NextToken
from trainer.optimizers import Optimizer
from trainer.speed.compiling import compiled, set_compiled, tune_cpu_memory
from trainer.speed.memory_meter import MemoryMeter, is_out_of_memory
from trainer.speed.parallel import like, shard, whole
from trainer.speed.plan import Plan
from trainer.speed.processes import Processes


def mixed_precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    # Each weight is used once a pass, so a cache of their half-precision copies would only hold memory.
    return (
        nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype, cache_enabled=False)
    )


def _added(totals: Figures, figures: Figures) -> Figures:
    return {name: totals.get(name, 0) + value for name, value in figures.items()}


class ModelWithLoss(nn.Module):
    """The loss reads the output layer's weight, so FSDP must see both in one forward pass."""

    def __init__(self, model: Transformer, objective: NextToken, device: torch.device) -> None:
        super().__init__()
        self.model, self.objective, self.device = model, objective, device

    def forward(self, batch: MicroBatch | None, loss_rows: int = 0) -> tuple[Tensor, Tensor | None, Figures]:
        if batch is None:  # adds nothing to any gradient, but touches them all: see Engine.reduce
            return torch.stack([p.sum() for p in self.parameters() if p.requires_grad]).sum() * 0, None, {}
        hidden, routing = scored_hidden(self.model, batch, self.device)
        loss, figures = self.objective(hidden, self.model.lm_head.weight, batch, loss_rows)
        return loss, routing, figures


class Engine:
    def __init__(
        self,
        model: Transformer,
        objective: NextToken,
        config: TrainConfig,
        processes: Processes,
        dtype: torch.dtype,
        plan: Plan,
    ) -> None:
        """The weights stay in float32; `dtype` is the format of the matrix products."""
        self.model, self.objective, self.config, self.processes = model, objective, config, processes
        self.device, self.dtype = processes.device, dtype
        if self.device.type == "cpu":
            tune_cpu_memory()
        self.root = ModelWithLoss(model, objective, self.device)
        self.sharded = config.use_fsdp and processes.count > 1
        self.meter = MemoryMeter(self.device, self._lasting_tensors)
        self.follow(plan)
        if plan.compiled:
            self._compile()
        self.ddp = None
        if self.sharded:
            shard(self.root, model, self.device.type, processes.count)
        elif processes.count > 1:
            self.ddp = nn.parallel.DistributedDataParallel(self.root, gradient_as_bucket_view=True)
        self.optimizer = Optimizer(model, config, dtype)
        # float16 gradients would underflow, so the loss is scaled up and the gradients back down.
        self.scaler = torch.GradScaler(self.device.type, enabled=dtype == torch.float16)

    def follow(self, plan: Plan) -> None:
        self.plan = plan
        self.loss_rows = plan.loss_rows(self.device.type, self.model.config.vocab_size)
        grain = plan.checkpointing
        if grain == "off":
            self.model.gradient_checkpointing_disable()
        else:
            self.model.gradient_checkpointing_enable(int(grain) if grain.isdigit() else grain)

    def autocast(self) -> AbstractContextManager[Any]:
        return mixed_precision(self.device, self.dtype)

    def eager(self) -> AbstractContextManager[Any]:
        """For work too rare to be worth compiling a second version for."""
        return torch.compiler.set_stance("force_eager") if self.plan.compiled else nullcontext()

    def in_lockstep(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        """Sharded weights are gathered by all the processes together, so all need as many passes."""
        most = max(self.processes.gather(len(batches))) if self.sharded else len(batches)
        return batches + [IDLE] * (most - len(batches))

    def accumulate(self, batches: Sequence[MicroBatch], count: int, tokens: int) -> Figures:
        """Leave the gradient of these micro-batches in the weights. Nothing here waits for the device.

        `count` and `tokens` are those of the whole step, over all processes. Dividing by them, rather
        than averaging each micro-batch, is what makes the cut into micro-batches irrelevant.
        """
        self.model.train()
        self._zero_gradients()
        totals: Figures = {}
        for batch in batches:
            with self.meter.watch("micro-batch", len(batch.tokens) + len(batch.targets) // 8):
                figures = self._forward_and_backward(batch, count, tokens)
            totals = _added(totals, figures)
            del figures  # the meter warns when it sees a tensor freed that it did not see made
        return totals

    def _forward_and_backward(self, batch: MicroBatch, count: int, tokens: int) -> Figures:
        with self.autocast():
            loss, routing, figures = self.root(batch, self.loss_rows)
        loss = loss / max(count, 1)
        figures = {name: value / max(count, 1) for name, value in figures.items()}
        if routing is not None:
            share = sum(batch.lengths) / tokens if batch.sample_ids else 0.0
            balance = balance_loss(routing) * share
            loss = loss + self.config.balance_weight * balance
            figures.update(balance_loss=balance.detach(), expert_load=routing[:, 0].detach().mean(0) * share)
        self.scaler.scale(loss * self.processes.count).backward()  # DDP and FSDP take the mean
        return figures

    def reduce(self) -> float:
        """Sum the gradients over the processes, clip them, and return their norm before clipping."""
        if self.ddp:
            # DDP sees only this empty pass, so it reduces once a step, and only after every process
            # has come through its micro-batches, however many it had and whichever experts they used.
            self.scaler.scale(self.ddp(None)[0]).backward()
        self.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
        norm = nn.utils.clip_grad_norm_(self.optimizer.parameters, self.config.grad_clip or math.inf)
        self.scaler.update()
        return float(whole(norm))  # the step's one wait for the device

    def _zero_gradients(self) -> None:
        if self.sharded:
            self.model.zero_grad()
            return
        for parameter in self.optimizer.parameters:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
        torch._foreach_zero_([p.grad for p in self.optimizer.parameters if p.grad is not None])

    @torch.no_grad()
    def measure(self, batches: list[MicroBatch]) -> Figures:
        """The objective's figures, summed over held-out micro-batches."""
        self.model.eval()
        totals: Figures = {}
        with self.autocast(), self.eager():
            for batch in self.in_lockstep(batches):
                totals = _added(totals, self.root(batch, self.loss_rows)[2])
        return totals

    def state(self) -> dict[str, Any]:
        """Weights and optimizer state, whole and in host memory. On a CPU they are the live tensors."""
        named = dict(self.model.named_parameters())
        weights = {name: whole(p.detach()).cpu() for name, p in named.items()}
        weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
        optimizer = {name: whole(tensor).cpu() for name, tensor in self.optimizer.state.items()}
        return {"weights": weights, "optimizer": optimizer, "scaler": self.scaler.state_dict()}

    @torch.no_grad()
    def load(self, state: dict[str, Any]) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.copy_(like(state["weights"][name].to(self.device), parameter))
        for name, tensor in self.optimizer.state.items():
            if state["optimizer"]:
                tensor.copy_(like(state["optimizer"][name].to(self.device), tensor))
            else:  # step 0's checkpoint does not store its zeros
                tensor.zero_()
        if state["scaler"] and self.scaler.is_enabled():
            self.scaler.load_state_dict(state["scaler"])

    def _lasting_tensors(self) -> list[Tensor | None]:
        weights = [*self.model.parameters(), *(self.objective.teacher or nn.Identity()).parameters()]
        return [*weights, *(weight.grad for weight in weights), *self.optimizer.state.values()]

    def _compile(self) -> None:
        """Compile now, on a made-up batch: a missing compiler shows only once something runs."""
        self.processes.say("Compiling, which takes up to a minute the first time (--use_compile 0 skips it).")
        eager_kernel: Callable[..., Any] = self.objective.kernel
        try:
            set_compiled(self.model, True)
            self.objective.kernel = compiled(eager_kernel)
            # Always the same batch, because the compiler tunes its kernels, and so their rounding, to it.
            length = max(8, min(self.plan.token_budget, 512) // 2)
            sequence = (np.arange(length + 1) % self.model.config.vocab_size, np.ones(length + 1, bool))
            pairs = [Sample(0, [sequence, sequence])] * max(1, self.plan.token_budget // (2 * length))
            self.model.train()
            with self.autocast():
                self.root(collate_fn(pairs, 2**31)[0], self.loss_rows)[0].backward()
        except Exception as error:  # the ways to lack a compiler are many, and differ by platform
            if not is_out_of_memory(error):  # which the first step will recover from
                reason = str(error).strip().partition("\n")[0][:160]
                self.processes.say(
                    f"torch.compile cannot run here, so training goes on without it ({reason})."
                )
                set_compiled(self.model, False)
                self.objective.kernel = eager_kernel
                self.follow(replace(self.plan, compiled=False))
        self.model.zero_grad()
