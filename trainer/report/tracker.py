"""--use_wandb: the metrics go to Weights & Biases or SwanLab, from a process of their own.

Those libraries can wait for ever: for a login, for the network, or at exit. A process can be left to wait,
and then be killed. It reads one JSON object a line: first what the run is, and then its metrics.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from typing import Any

PATIENCE_S = 60.0  # for the upload, once the run has ended
_GOES_ON = "Training is not affected; metrics.jsonl has it all."


class Tracker:
    def __init__(self, about: dict[str, Any], patience_s: float = PATIENCE_S) -> None:
        self.name, self.patience_s = about["tracker"], patience_s
        # In a session of its own it has no terminal to ask for a login on, and Ctrl-C lets it finish.
        self._process = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=2, start_new_session=True
        )
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._feed, daemon=True).start()  # a full pipe must not hold up a step
        self.log(about)

    def log(self, line: dict[str, Any]) -> None:
        self._lines.put(json.dumps(line).encode() + b"\n")

    def close(self) -> str | None:
        """A warning, if it had to be killed."""
        self._lines.put(b"")
        try:
            self._process.wait(self.patience_s)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL) if os.name == "posix" else self._process.kill()
            self._process.wait()
            return f"Warning: {self.name} did not finish within {self.patience_s:g} seconds. {_GOES_ON}"
        return None

    def _feed(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:  # it has failed, and has said why
            for line in iter(self._lines.get, b""):
                pipe.write(line)
                pipe.flush()


def _track(about: dict[str, Any], lines: Any) -> None:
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
    for line in map(json.loads, lines):
        step = line.pop("step")
        if about["tracker"] == "wandb":
            library.log({"train_step": step, **line})
        else:  # which takes no lists
            library.log({name: value for name, value in line.items() if not isinstance(value, list)}, step)
    watchdog = threading.Timer(
        2 * PATIENCE_S, os._exit, [1]
    )  # the run may have been killed, and cannot kill us
    watchdog.daemon = True
    watchdog.start()
    library.finish()


if __name__ == "__main__":
    metrics, sys.stdin = sys.stdin.buffer, open(os.devnull)  # noqa: PTH123, SIM115 - no prompt may read our lines
    settings = json.loads(metrics.readline())
    try:
        _track(settings, metrics)
    except Exception as error:  # whatever is wrong there, the run matters more
        name = settings["tracker"]
        print(
            f"Warning: {name} failed ({error}). If it needs a login, run `{name} login`. {_GOES_ON}",
            file=sys.stderr,
        )
