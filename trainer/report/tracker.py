"""--use_wandb: the metrics go to Weights & Biases or SwanLab, from a process of their own.

Those libraries can wait for ever: for a login, for the network, or at exit. A run must not wait with them.
"""

import os
from concurrent.futures import Future, wait
from importlib import import_module
from typing import Any

from pocketmind.console import say
from pocketmind.errors import RunError
from pocketmind.workers import Worker

PATIENCE_S = 60.0  # for the upload, once the run has ended


class Tracker:
    def __init__(self, about: dict[str, Any], patience_s: float = PATIENCE_S) -> None:
        self.name, self.patience_s, self.has_failed = about["tracker"], patience_s, False
        self._worker = Worker()
        self._submit(_begin, about)

    def log(self, line: dict[str, Any]) -> None:
        self._submit(_log, dict(line))

    def close(self) -> None:
        try:
            if wait([self._submit(_finish)], self.patience_s).not_done:
                self._fail(f"did not finish within {self.patience_s:g} seconds")
        finally:
            self._worker.close(kill=True)

    def _submit(self, function: Any, *arguments: Any) -> Future[None]:
        job = self._worker.submit(_call, function, self.name, *arguments)
        job.add_done_callback(self._note)
        return job

    def _note(self, job: Future[None]) -> None:
        if not job.cancelled() and (error := job.exception()):
            self._fail(f"failed ({error}). If it needs a login, run `{self.name} login`")

    def _fail(self, problem: str) -> None:
        if not self.has_failed:
            say(f"Warning: {self.name} {problem}. Training is not affected; metrics.jsonl has it all.")
        self.has_failed = True


def _call(function: Any, *arguments: Any) -> None:
    """In the worker, as is all that follows."""
    try:
        function(*arguments)
    except Exception as error:  # to read the library's own kind, the run would have to import it
        raise RunError(str(error)) from None


def _begin(name: str, about: dict[str, Any]) -> None:
    library, run = import_module(name), {key: about[key] for key in ("project", "name", "id", "config")}
    if name == "wandb":
        library.init(**run, resume="allow", dir=about["folder"])
        # wandb drops a step lower than one it has seen, as after a resume. An axis of our own does not.
        library.define_metric("*", step_metric="train_step")
    else:
        online = os.environ.get("SWANLAB_MODE", "online") in ("online", "cloud")
        resume = {"resume": "allow"} if online else {"id": None}
        library.init(**run | resume, log_dir=str(about["folder"]) + "/swanlog")


def _log(name: str, line: dict[str, Any]) -> None:
    step = line.pop("step")
    if name == "wandb":
        import_module(name).log({"train_step": step, **line})
    else:  # which takes no lists
        import_module(name).log(
            {key: value for key, value in line.items() if not isinstance(value, list)}, step
        )


def _finish(name: str) -> None:
    import_module(name).finish()
