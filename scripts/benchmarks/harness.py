"""What the suites share: a scratch folder with a tokenizer, and real training runs."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import torch

from pocketmind.dataset.bpe import train_tokenizer
from pocketmind.dataset.encoding import DOCUMENTS, Encoder
from pocketmind.dataset.prepare.cache import build_corpus
from pocketmind.dataset.prepare.fitting import FittedCorpus, fit_samples
from pocketmind.hardware import has_native_bfloat16, pick_device, training_dtype
from pocketmind.model.chat import MINIMIND2
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.trainer.library import command_of
from pocketmind.trainer.stage import stages


@dataclass
class Bench:
    folder: Path  # scratch, holding tokenizer.json
    tokenizer: Tokenizer
    device: torch.device
    dtype: torch.dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def samples(
        self, paths: Sequence[str], encoder: Encoder = DOCUMENTS, length: int = 512, overlong: str = "split"
    ) -> FittedCorpus:
        corpus = build_corpus(paths, encoder, self.tokenizer, MINIMIND2, self.folder / "cache")
        return fit_samples(corpus, length, overlong if encoder.can_split else "truncate")

    def flags(self, name: str, *more: object) -> list[str]:
        given = ["--out_dir", self.folder, "--save_weight", name, "--restart", "--save_interval", 10**9]
        given += ["--save_minutes", 10**9]
        return [str(flag) for flag in (*given, "--device", self.device, "--dtype", self.dtype_name, *more)]

    def train(self, stage: str, name: str, *flags: object) -> list[dict[str, Any]]:
        """Run a training command in this process, quietly. Returns its metrics.jsonl, from step 1 on."""
        with redirect_stderr(StringIO()):
            result = command_of(stages()[stage], None)(self.flags(name, *flags))
        for checkpoint in result.folder.glob("checkpoint_*.pt"):
            checkpoint.unlink()
        return [line for line in result.metrics if line["step"]]


@contextmanager
def open_bench(args: argparse.Namespace, vocab_size: int = 6400) -> Iterator[Bench]:
    device = pick_device(args.device)
    dtype = training_dtype(args.dtype, device.type, has_native_bfloat16(device))[0]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        if args.tokenizer_path:
            tokenizer = Tokenizer.load(args.tokenizer_path)
            (folder / "tokenizer.json").write_text(tokenizer.json, encoding="utf-8")
        else:
            tokenizer = train_tokenizer(args.data_path, folder, vocab_size)
        yield Bench(folder, tokenizer, device, dtype)
