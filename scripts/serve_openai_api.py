"""Serve a model with OpenAI's API under /v1, and a chat page at /.

python scripts/serve_openai_api.py                                   for this machine alone
python scripts/serve_openai_api.py --host 0.0.0.0 --api_key SECRET   for the network
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.console import say
from pocketmind.errors import InputError, import_extra
from pocketmind.trainer.cli.command import Parser, run_command
from pocketmind.trainer.cli.weight_flags import (
    add_minimind_flags,
    add_weight_flags,
    apply_minimind_flags,
    find_model,
    open_model,
)
from pocketmind.trainer.config import LONGEST

if TYPE_CHECKING:
    from pocketmind.model.generation.generator import Generator
    from pocketmind.model.loading import LoadedModel

_DEFAULT_CONTEXT = 4096  # at most: every slot's keys and values are allocated at the start
_ROOM_FOR_SHORT_TEXTS = 512


def parse_flags(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on; 0.0.0.0 is all of them")
    add("--port", type=int, default=8998, help="0 takes any free port")
    add("--api_key", help="the key that clients must send; or set POCKETMIND_API_KEY")
    context = f"the model's own, up to {_DEFAULT_CONTEXT}"
    add("--max_seq_len", type=int, help=f"tokens in a prompt and its reply together (default: {context})")
    add(
        "--truncation",
        choices=("auto", "disabled"),
        default="disabled",
        help="auto drops old turns, then tools, until a chat fits",
    )
    add("--cors_origin", nargs="+", action="extend", metavar="URL", help="web pages that may call it, or *")
    names = "other host names that it answers to without a key, such as a reverse proxy's, or *"
    add("--allowed_host", nargs="+", action="extend", metavar="NAME", help=names)
    add("--max_batch_size", type=int, default=8, help="replies generated at once")
    add("--max_queue", type=int, default=64, help="replies that may wait; past it, a request gets 429")
    parser.add_switch("--use_compile", help="on a CPU: compile at the start, for a faster lone reply")
    add_weight_flags(parser)
    add_minimind_flags(parser)
    args = parser.parse_args(argv)
    apply_minimind_flags(args)

    if args.api_key is None:
        args.api_key = os.environ.get("POCKETMIND_API_KEY")
    # An empty key is usually a variable that was never set, and must not quietly mean no key.
    if args.api_key is not None and not re.fullmatch(r"[!-~]+", args.api_key):
        raise InputError("The API key must be one or more ASCII letters, digits or signs, with no spaces.")
    args.cors_origin = [origin.rstrip("/").lower() for origin in args.cors_origin or ()]
    for origin in (o for o in args.cors_origin if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s]+", o)):
        raise InputError(
            f"--cors_origin takes a scheme and a host, such as http://localhost:3000; not {origin}."
        )
    args.allowed_host = [name.lower().removesuffix(".") for name in args.allowed_host or ()]
    for name in (n for n in args.allowed_host if not re.fullmatch(r"\*|[\w.-]+", n, re.ASCII)):
        raise InputError(f"--allowed_host must be a name alone, such as chat.example.com; not {name}.")
    if not 0 <= args.port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {args.port}.")
    for flag, least in (("max_seq_len", 2), ("max_batch_size", 1), ("max_queue", 0)):
        if (value := getattr(args, flag)) is not None and value < least:
            raise InputError(f"--{flag} must be at least {least}, not {value}.")
    if (args.max_seq_len or 0) > LONGEST:
        raise InputError(f"--max_seq_len must be at most {LONGEST}, not {args.max_seq_len}.")
    return args


def _load(args: argparse.Namespace) -> tuple["LoadedModel", "Generator"]:
    from pocketmind.model.generation.generator import Generator

    loaded = open_model(args)
    if args.model_mode == 0:
        loaded = replace(loaded, is_chat=False)
    if args.use_compile:
        from pocketmind.model.generation.compiled import compile_for_decoding

        loaded = replace(loaded, compiled=compile_for_decoding(loaded.model, args.max_batch_size))
    # A model that saw only short texts still gets the room that its run allowed, or it could answer nothing.
    allowed = min(loaded.origin.get("settings", {}).get("max_seq_len", 0), _ROOM_FOR_SHORT_TEXTS)
    context = args.max_seq_len or min(max(loaded.model.config.context_len, allowed), _DEFAULT_CONTEXT)
    try:
        return loaded, Generator(loaded, args.max_batch_size, context)
    except RuntimeError as error:  # torch's way of saying that memory ran out
        raise InputError(
            f"There is no memory for {args.max_batch_size} replies of {context:,} tokens. "
            "Lower --max_batch_size or --max_seq_len."
        ) from error


def main() -> None:
    args = parse_flags()
    for package in ("fastapi", "uvicorn"):
        import_extra(package, "Serving")
    name = find_model(args, args.weight).resolve().name.removesuffix(".pth")

    from pocketmind.scripts.server.listener import Server, exposure_warning, host_names, listen, url_of

    listener = listen(args.host, args.port)  # first, so that a port in use is reported at once
    address = listener.getsockname()[0]
    if warning := exposure_warning(address, args.api_key):
        say(warning)

    from pocketmind.scripts.server.app import MAX_BODY_BYTES, create_app
    from pocketmind.scripts.server.engine import Engine
    from pocketmind.scripts.server.prompts import Prompts

    # Every thread that uses torch keeps a team of CPU workers, and a second team, even an idle one,
    # slows the engine's. So the model is loaded by a thread that then ends.
    with ThreadPoolExecutor(1) as loader:
        loaded, generator = loader.submit(_load, args).result()
    trained, context = loaded.model.config.context_len, generator.length
    engine = Engine(generator, args.max_queue)
    prompts = Prompts(loaded, context, args.truncation)
    hosts = host_names(address, [args.host.lower(), *args.allowed_host])
    app = create_app(engine, prompts, name, args.api_key, cors_origins=args.cors_origin, allowed_hosts=hosts)

    say(f"{name}: {loaded.runs_as}")
    if context > trained:
        say(f"The model was trained on {trained:,} tokens at a time. Expect worse replies past that.")
    if not loaded.is_chat:
        say("These weights are only pretrained: in chat, they continue the last message.")
    say(
        f"Limits: {context:,} tokens of context, {args.max_batch_size} replies at once, "
        f"{args.max_queue} waiting, {MAX_BODY_BYTES >> 20} MB a request"
    )
    say(f"Chat at {url_of(listener)}/ and use the API at {url_of(listener)}/v1 (Ctrl-C stops)")
    Server(app, engine.close).run([listener])


if __name__ == "__main__":
    run_command(main)
