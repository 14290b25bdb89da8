"""Loss by position, up to four times the trained length, with and without YaRN."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from pocketmind.dataset.encoding import DOCUMENTS
from pocketmind.dataset.prepare.cache import build_corpus
from pocketmind.errors import InputError
from pocketmind.model.loading import load_model
from pocketmind.trainer.cli.command import Parser, home
from pocketmind.trainer.cli.weight_flags import find_weights


def add_flags(parser: Parser) -> None:
    parser.add_argument("--weight", default="pretrain", help="a name in out/, or a path")
    parser.add_argument("--windows", type=int, default=32, help="how many stretches of text to average")


@torch.no_grad()
def measure(args: argparse.Namespace) -> dict[str, Any]:
    path = find_weights(args.weight, home() / "out", shape={})
    options = {"device": args.device, "dtype": args.dtype, "tokenizer_path": args.tokenizer_path}
    models = {"plain": load_model(path, **options), "yarn": load_model(path, rope_scaling=True, **options)}
    plain = models["plain"]
    trained = plain.model.config.max_seq_len
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        corpus = build_corpus(args.data_path, DOCUMENTS, plain.tokenizer, plain.chat_format, Path(cache))
        size = 4 * trained + 1  # few documents are this long, so they are laid end to end
        count = min(args.windows, len(corpus.tokens) // size)
        windows = torch.from_numpy(corpus.tokens[: count * size].astype(np.int64)).view(count, size)
    if not count:
        raise InputError(f"--data_path must hold at least {size} tokens.")

    edges = [0, trained // 2, trained, 3 * trained // 2, 2 * trained, 3 * trained, 4 * trained]
    rows: list[dict[str, Any]] = [
        {"positions": f"{a}-{b - 1}"} for a, b in zip(edges, edges[1:], strict=False)
    ]
    for name, loaded in models.items():
        each = [
            F.cross_entropy(loaded.model(window[None, :-1])[0].float(), window[1:], reduction="none")
            for window in windows.to(loaded.model.device)
        ]
        for row, part in zip(rows, torch.stack(each).mean(0).tensor_split(edges[1:-1]), strict=True):
            row[name] = float(part.mean())
    return {"rows": rows, "trained_length": trained, "windows": count}
