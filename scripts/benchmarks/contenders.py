"""The trainers that are compared. Each takes one optimizer step on a list of samples."""

import secrets
import timeit
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from pocketmind.allocator import keep_freed_memory
from pocketmind.dataset.batches import FileSource, Sample
from pocketmind.dataset.prepare.fitting import FittedCorpus
from pocketmind.errors import import_extra
from pocketmind.hardware import mixed_precision, send
from pocketmind.model.config import LMConfig
from pocketmind.scripts.benchmarks.harness import Bench
from pocketmind.scripts.benchmarks.turns import Work
from pocketmind.trainer.cli.flags import read_flags
from pocketmind.trainer.loop import train_step
from pocketmind.trainer.run.recovery import with_recovery
from pocketmind.trainer.start.opening import open_run
from pocketmind.trainer.train_pretrain import STAGE

IGNORED = -100
Rows = tuple[NDArray[np.int64], NDArray[np.int64]]  # inputs and targets, each [rows, length]
Trainer = Callable[[Sequence[Sample]], int]  # takes a step, and returns the real tokens that it read


class Ours:
    """A real pretraining run with these flags, whose steps are taken on the samples that it is handed."""

    def __init__(self, bench: Bench, *flags: object) -> None:
        name = f"ours{secrets.token_hex(4)}"
        text = bench.folder / f"{name}.txt"  # a run must have data, though none of it is used
        text.write_text("unused", encoding="utf-8")
        flags += ("--batch_size", STAGE.defaults.batch_size)  # which would shrink to suit so little data
        config = read_flags(STAGE, None, bench.flags(name, "--data_path", text, "--val_fraction", 0, *flags))
        with redirect_stderr(StringIO()), open_run(STAGE, config) as (_, run):
            assert run is not None
            self.run = run

    def __call__(self, samples: Sequence[Sample]) -> int:
        with_recovery(train_step, self.run, list(samples))
        return sum(sample.length for sample in samples)


def llama(shape: LMConfig, device: torch.device) -> Any:
    transformers = import_extra("transformers", "This benchmark")
    config = transformers.LlamaConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.d_model,
        intermediate_size=shape.ffn_dim,
        num_hidden_layers=shape.n_layers,
        num_attention_heads=shape.n_heads,
        num_key_value_heads=shape.kv_heads,
        rms_norm_eps=shape.norm_eps,
        rope_theta=shape.rope_theta,
        tie_word_embeddings=True,
        attn_implementation="sdpa",
    )
    return transformers.LlamaForCausalLM(config).to(device)


class Peer:
    """transformers' Llama. "padded" is MiniMind's way, which also truncates.

    "grouped" and "packed" are its faster set-ups.
    None passes an attention mask, which would only slow it. So "packed" lets samples see each other.
    """

    def __init__(
        self,
        bench: Bench,
        shape: LMConfig,
        layout: str,
        rows: int,
        compiled: bool = False,
        lr: float = 5e-4,
    ) -> None:
        self.bench, self.layout, self.rows, self.length = bench, layout, rows, shape.max_seq_len
        if bench.device.type == "cpu":
            keep_freed_memory()  # ours has it, and it would take a peer's user one line
        self.model = llama(shape, bench.device)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), lr, fused=True if layout != "padded" else None
        )
        self.scaler = torch.GradScaler(bench.device.type, enabled=bench.dtype == torch.float16)
        self.loss = torch.compile(self.summed_loss) if compiled else self.summed_loss
        self.left_over = np.zeros((2, 0), np.int64)
        if bench.device.type == "cpu":  # where the fused kernel can be the slower one
            self.model.set_attn_implementation(min(("sdpa", "eager"), key=self._seconds_with))
            self.optimizer.zero_grad()

    def _seconds_with(self, attention: str) -> float:
        self.model.set_attn_implementation(attention)
        batch = [torch.zeros(self.rows, self.length, dtype=torch.int64) for _ in range(2)]
        return min(timeit.repeat(lambda: self.loss(*batch).backward(), number=1, repeat=3))  # one compiles

    def summed_loss(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with mixed_precision(self.bench.device, self.bench.dtype):
            logits = self.model(inputs, use_cache=False).logits
            return F.cross_entropy(
                logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum"
            )

    def __call__(self, samples: Sequence[Sample]) -> int:
        batches = list(self.batches(samples))
        count = sum(int((targets != IGNORED).sum()) for _, targets in batches)
        for batch in batches:
            loss = self.loss(*(send(part, self.bench.device) for part in batch)) / max(count, 1)
            self.scaler.scale(loss).backward()
            self.last_loss = loss.detach()
        if batches:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        if self.layout == "packed":
            return sum(inputs.size for inputs, _ in batches)
        return sum(min(sample.length, self.length) for sample in samples)

    def batches(self, samples: Iterable[Sample]) -> Iterator[Rows]:
        sequences = [sequence for sample in samples for sequence in sample.sequences]
        pairs = [np.stack([ids[:-1], np.where(flags, ids, IGNORED)[1:]]) for ids, flags in sequences]
        if self.layout == "packed":  # one stream cut into full batches; what is left waits for the next step
            stream, size = np.concatenate([self.left_over, *pairs], axis=1), self.rows * self.length
            for start in range(0, stream.shape[1] - size + 1, size):
                inputs, targets = stream[:, start : start + size].reshape(2, self.rows, -1).copy()
                yield inputs, targets
            self.left_over = stream[:, stream.shape[1] // size * size :]
            return
        pairs = [pair[:, : self.length] for pair in pairs]
        if self.layout == "grouped":
            pairs.sort(key=lambda pair: pair.shape[1])
        for first in range(0, len(pairs), self.rows):
            group = pairs[first : first + self.rows]
            length = self.length if self.layout == "padded" else -(-group[-1].shape[1] // 8) * 8
            inputs, targets = np.zeros((len(group), length), np.int64), np.full((len(group), length), IGNORED)
            for row, pair in enumerate(group):
                inputs[row, : pair.shape[1]], targets[row, : pair.shape[1]] = pair
            yield inputs, targets


def on_steps(trainer: Trainer, samples: FittedCorpus, device: torch.device) -> Work:
    """Round i gives every trainer the same samples: six steps of 256 on a GPU, one of 16 elsewhere."""
    size, count = (256, 6) if device.type == "cuda" else (16, 1)
    source = FileSource(samples, samples, size, seed=0, drop_last=len(samples) > size)

    def run(index: int) -> float:
        numbers = range(index * count + 1, (index + 1) * count + 1)
        return sum(trainer(source.samples(step)) for step in numbers)

    return run
