"""What batching gains in the server, and whether it stays well under rough use.

The real server runs in a child process, on loopback, with random weights of the 26M shape.
"""

import argparse
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pocketmind.console import say
from pocketmind.dataset.bpe import train_tokenizer
from pocketmind.errors import RunError
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.scripts.benchmarks.data import private_memory_mb
from pocketmind.trainer.cli.command import ROOT

_STREAMS = 8
_ROUTE = "/v1/chat/completions"
_QUESTION = "请介绍一下你自己。"
_MALFORMED = (
    (b'{"messages": [', 400),
    (b"\xff\xfe\xfd", 400),
    (b"[" * 5000, 400),
    (b'{"messages": []}', 400),
    (b'{"messages": [{"role": "narrator", "content": "x"}]}', 400),
    (b'{"messages": [{"role": "user", "content": "x"}], "temperature": NaN}', 400),
    (b'{"messages": [{"role": "user", "content": "%b"}]}' % (b"1 " * 2000), 400),
    (b" " * (2 << 20), 413),
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reply_tokens", type=int, default=128, help="serving: tokens in a timed reply")
    parser.add_argument("--requests", type=int, default=1000, help="serving: mixed requests to survive")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        weights = _random_weights(args, Path(scratch))
        with running_server(
            "--weight", str(weights), "--device", args.device, "--dtype", args.dtype
        ) as server:
            pid, port = server
            say("Timing one stream and eight ...")
            _tokens_per_s(port, _STREAMS, 8)  # warms up
            # In turns, so that a change in the machine's load meets both.
            rounds = [[_tokens_per_s(port, n, args.reply_tokens) for n in (1, _STREAMS)] for _ in range(5)]
            say(f"Sending {args.requests:,} mixed requests ...")
            endurance = endure(pid, port, args.requests)
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    rows = [
        {"streams": streams, "tokens_per_s": round(rate, 1), "times_one_stream": round(rate / rates[0], 2)}
        for streams, rate in zip((1, _STREAMS), rates, strict=True)
    ]
    return {"rows": rows, **endurance}


def _random_weights(args: argparse.Namespace, folder: Path) -> Path:
    import torch

    from pocketmind.model.chat import MINIMIND2
    from pocketmind.model.config import LMConfig
    from pocketmind.model.store.weights import Weights
    from pocketmind.model.transformer import Transformer

    if args.tokenizer_path:
        tokenizer = Tokenizer.load(args.tokenizer_path)
    else:
        tokenizer = train_tokenizer([str(path) for path in args.data_path], folder)
    torch.manual_seed(0)
    config = LMConfig(vocab_size=max(LMConfig().vocab_size, tokenizer.vocab_size))
    Weights(Transformer(config).state_dict(), config, tokenizer, MINIMIND2, is_chat=True).save(
        folder / "w.pth"
    )
    return folder / "w.pth"


@contextmanager
def running_server(*flags: str) -> Iterator[tuple[int, int]]:
    """Start the server on a free port, and yield its process id and that port."""
    command = [sys.executable, str(ROOT / "scripts" / "serve_openai_api.py"), "--port", "0", *flags]
    env = {name: value for name, value in os.environ.items() if name != "POCKETMIND_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=env) as child:
        assert child.stderr is not None
        log = b""
        try:
            while not (found := re.search(rb"http://127.0.0.1:(\d+)/", log)):
                if not (line := child.stderr.readline()):
                    raise RunError(f"The server did not start:\n{log.decode(errors='replace')}")
                log += line
            # Whatever else it says is a complaint. Unread, that would fill the pipe and stall it.
            complaints = ThreadPoolExecutor(1).submit(child.stderr.read)
            yield child.pid, int(found[1])
        finally:
            child.terminate()
        if complaints.result():
            raise RunError(f"The server complained:\n{complaints.result().decode(errors='replace')[:2000]}")


def _body(tokens: int, seed: int, stream: bool, question: str = _QUESTION) -> bytes:
    fields = {"max_tokens": tokens, "seed": seed, "stream": stream, "stream_options": {"include_usage": True}}
    # Left to themselves, random weights repeat one token.
    sampling = {"temperature": 2.0, "stop_loops": False}
    return json.dumps({"messages": [{"role": "user", "content": question}], **fields, **sampling}).encode()


def _connect(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300))


def _post(port: int, body: bytes) -> tuple[int, bytes]:
    with _connect(port) as connection:
        connection.request("POST", _ROUTE, body)
        response = connection.getresponse()
        return response.status, response.read()


def _tokens_per_s(port: int, streams: int, tokens: int) -> float:
    """From the first request to the last byte, so reading the prompts is on the clock too."""

    def stream(seed: int) -> int:
        usage_event = _post(port, _body(tokens, seed, stream=True))[1].split(b"data: ")[-2]
        return int(json.loads(usage_event)["usage"]["completion_tokens"])

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        return sum(pool.map(stream, range(streams))) / (time.perf_counter() - start)


def _use_roughly(port: int, number: int) -> tuple[str, bool]:
    """Send one request of a kind chosen by its number. Returns the kind, and whether it went well."""
    chance = random.Random(number)
    kind = chance.choices(("whole", "streamed", "malformed", "disconnected"), (2, 2, 3, 3))[0]
    question = _QUESTION[: chance.randint(1, len(_QUESTION))]
    if kind == "malformed":
        body, expected = chance.choice(_MALFORMED)
        status, answer = _post(port, body)
        return kind, status == expected and "message" in json.loads(answer)["error"]
    if kind != "disconnected":
        status, answer = _post(port, _body(chance.randint(1, 8), number, kind == "streamed", question))
        ending = b"data: [DONE]\n\n" if kind == "streamed" else b"}}"
        return kind, status == 200 and answer.endswith(ending) and b'"completion_tokens"' in answer

    moment = chance.choice(("in the body", "before the reply", "in the reply"))
    body = _body(10_000, number, stream=moment == "in the reply", question=question)
    with _connect(port) as connection:
        sent = body[:20] if moment == "in the body" else body
        connection.request("POST", _ROUTE, sent, {"Content-Length": str(len(body))})
        if moment != "in the reply":
            return kind, True
        with connection.getresponse() as response:
            return kind, response.read(6) == b"data: "


def endure(pid: int, port: int, requests: int) -> dict[str, Any]:
    """Twelve clients at once, so some wait in the queue. Memory is read after each fifth of the requests."""
    results: list[tuple[str, bool]] = []
    memory_mb = []
    with ThreadPoolExecutor(12) as pool:
        for fifth in range(1, 6):
            results += pool.map(
                lambda number: _use_roughly(port, number), range(len(results), requests * fifth // 5)
            )
            memory_mb.append(round(private_memory_mb(pid), 1) or None)
    return {
        "requests": len(results),
        **Counter(kind for kind, _ in results),
        "wrong_answers": sum(not right for _, right in results),
        "still_answering": _post(port, _body(4, 0, stream=False))[0] == 200,
        **{f"memory_mb_at_{20 * fifth}_percent": size for fifth, size in enumerate(memory_mb, 1)},
    }
