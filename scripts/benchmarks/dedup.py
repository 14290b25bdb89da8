"""--dedup near: the planted copies that it finds, the distinct texts that it takes, and its cost at size."""

import argparse
import json
import multiprocessing
import random
import re
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from pocketmind.dataset.bpe import train_tokenizer
from pocketmind.dataset.cache import build_corpus
from pocketmind.dataset.corpus import Corpus
from pocketmind.dataset.dedup import first_copies, minhash
from pocketmind.dataset.encoding import DOCUMENTS
from pocketmind.dataset.read.reader import DEFAULT_OPTIONS, Reader, find_files
from pocketmind.dataset.read.records import as_documents
from pocketmind.model.chat import MINIMIND2
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.trainer.cli.command import Parser

_CHANGES: dict[str, Callable[[str, int], str]] = {  # the added lines are model-written
    "a changed character": lambda text, at: f"{text[:at]}{'x' if text.isascii() else '某'}{text[at + 1 :]}",
    "a header": lambda text, _: (
        ("Home > Articles > Read more\n" if text.isascii() else "首页 > 文章 > 正文\n") + text
    ),
    "a footer": lambda text, _: (
        text
        + ("\nAll rights reserved. Share this page." if text.isascii() else "\n版权所有，转载请注明出处。")
    ),
}


def add_flags(parser: Parser) -> None:
    parser.add_argument("--planted", type=int, default=1000, help="copies of each kind")
    parser.add_argument("--sizes_mb", type=float, nargs="*", default=[100], help="of the corpora to time")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    records = Reader(find_files(args.data_path), DEFAULT_OPTIONS).records(lambda f: as_documents(f, "text"))
    texts, draw = list(dict.fromkeys(text for record in records for text in record)), random.Random(0)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart,
    ):
        folder = Path(scratch)
        tokenizer = (
            Tokenizer.load(args.tokenizer_path)
            if args.tokenizer_path
            else train_tokenizer(args.data_path, folder)
        )
        groups = {"nothing: the data's own texts": texts}
        for name, change in _CHANGES.items():
            groups[name] = [
                change(text, draw.randrange(len(text))) for text in draw.choices(texts, k=args.planted)
            ]
        lines = [json.dumps({"text": text}) + "\n" for group in groups.values() for text in group]
        (folder / "planted.jsonl").write_text("".join(lines))
        removed = _remove(_tokenized(folder / "planted.jsonl", tokenizer))
        parts = np.split(removed, np.cumsum([len(group) for group in groups.values()])[:-1])
        rows: list[dict[str, Any]] = [
            {"planted": name, "removed": float(part.mean())} for name, part in zip(groups, parts, strict=True)
        ]

        sentences = [sentence for text in texts for sentence in re.split(r"(?<=[。.\n])", text)]
        for size in sorted(args.sizes_mb):
            with (path := folder / f"{size}.jsonl").open("wb") as file:
                while file.tell() < size * 1e6:
                    file.write(
                        json.dumps(
                            {"text": "".join(draw.choices(sentences, k=12))}, ensure_ascii=False
                        ).encode()
                        + b"\n"
                    )
            rows.append({"mb": size, **apart.submit(_cost, path, tokenizer).result()})
            path.unlink()
    return {"rows": rows}


def _tokenized(path: Path, tokenizer: Tokenizer) -> Corpus:
    return build_corpus([str(path)], DOCUMENTS, tokenizer, MINIMIND2, path.parent / "cache")


def _remove(corpus: Corpus) -> Any:
    return first_copies([corpus], [minhash(corpus, DOCUMENTS, DEFAULT_OPTIONS, MINIMIND2)]) != np.arange(
        len(corpus)
    )


def _cost(path: Path, tokenizer: Tokenizer) -> dict[str, float]:
    start = time.process_time()
    corpus = _tokenized(path, tokenizer)
    middle = time.process_time()
    _remove(corpus)
    return {
        "tokenizing_cpu_s": middle - start,
        "dedup_cpu_s": time.process_time() - middle,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,  # Linux counts in KB
    }
