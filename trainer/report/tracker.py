"""--use_wandb: the metrics go to Weights & Biases or SwanLab, from a process of their own.

Those libraries can wait for ever: for a login, for the network, or at exit. A run must not wait with them.
The process reads one JSON object a line: first what the run is, and then its metrics.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from typing import Any

PATIENCE_S = 60.0  # for the upload, once the run has ended


class Tracker:
    def __init__(self, about: dict[str, Any], patience_s: float = PATIENCE_S) -> None:
        # In a session of its own it has no terminal to ask for a login on, and Ctrl-C lets it finish.
        command = [sys.executable, __file__, about["tracker"], str(patience_s)]
        self._process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=2, start_new_session=True)
        self.log(about)

    def log(self, line: dict[str, Any]) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # it has failed, and has said why
            self._process.stdin.write(json.dumps(line).encode() + b"\n")

    def close(self) -> None:
        self._process.communicate()


def _track(lines: Iterator[dict[str, Any]]) -> None:
    about = next(lines)
    library = import_module(about["tracker"])
    run = {key: about[key] for key in ("project", "name", "id", "config")}
    if about["tracker"] == "wandb":
        library.init(**run, resume="allow", dir=about["folder"])
        # wandb drops a step lower than one it has seen, as after a resume. An axis of our own does not.
        library.define_metric("*", step_metric="train_step")
    else:
        online = os.environ.get("SWANLAB_MODE", "online") in ("online", "cloud")
        resume = {"resume": "allow"} if online else {"id": None}
        library.init(**run | resume, log_dir=str(about["folder"]) + "/swanlog")
    for line in lines:
        step = line.pop("step")
        if about["tracker"] == "wandb":
            library.log({"train_step": step, **line})
        else:  # which takes no lists
            library.log({name: value for name, value in line.items() if not isinstance(value, list)}, step)
    library.finish()


def _warn(problem: str) -> None:
    print(f"Warning: {problem}. Training is not affected; metrics.jsonl has it all.", file=sys.stderr)


def _main(name: str, patience_s: float) -> None:
    pipe = open(os.dup(0), "rb")  # noqa: PTH123, SIM115
    sys.stdin = open(os.devnull)  # noqa: PTH123, SIM115 - no prompt may read our lines
    lines: SimpleQueue[bytes] = SimpleQueue()

    def read_then_give_up() -> None:
        for line in pipe:  # at once, so that the run never waits on a full pipe
            lines.put(line)
        lines.put(b"")
        time.sleep(patience_s)
        _warn(f"{name} did not finish within {patience_s:g} seconds")
        os.killpg(0, signal.SIGKILL) if os.name == "posix" else os._exit(
            1
        )  # with the library's own processes

    threading.Thread(target=read_then_give_up, daemon=True).start()
    try:
        _track(map(json.loads, iter(lines.get, b"")))
    except Exception as error:  # whatever is wrong there, the run matters more
        _warn(f"{name} failed ({error}). If it needs a login, run `{name} login`")


if __name__ == "__main__":
    _main(sys.argv[1], float(sys.argv[2]))
