"""Handing a sweep's runs to the devices, one to each, and showing how far it has come."""

import time
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import pocketmind
from pocketmind.console import say
from pocketmind.errors import InputError, RunError, first_line
from pocketmind.progress_bar import ProgressBar, is_watched
from pocketmind.scripts.sweeping.inputs import Inputs
from pocketmind.scripts.sweeping.trials import Trial
from pocketmind.trainer.report.status import read_facts
from pocketmind.trainer.stage import Stage
from pocketmind.trainer.start.source_code import code_hash
from pocketmind.workers import Worker


def train_all(
    stage: Stage, trials: Sequence[Trial], inputs: Inputs, restart: bool, allow_edits: bool
) -> None:
    """A run that fails gets its `error`."""
    again = [] if allow_edits else _made_by_other_code(stage, trials, restart)
    if restart:  # there may be more memory by now
        again += [t for t in trials if (t.status.outcome or {}).get("shortened")]
    ended = ("finished",) if restart else ("finished", "diverged")
    to_train = [t for t in trials if t in again or t.status.state not in ended]
    # A worker trains one run after another. It imports torch once, and if it dies, the sweep goes on.
    workers, busy, progress = [Worker()], dict[int, Trial](), Progress()
    jobs: dict[int, Future[None]] = {}

    def start(trial: Trial, place: int, may_restart: bool) -> Future[None]:
        keywords = trial.keywords(restart) | {"restart": trial in again}
        keywords["device"] = trial.values.get("device", devices[place])
        return workers[place].submit(train, stage.name, keywords, trial.log, may_restart)

    try:
        devices = workers[0].call(find_devices, trials[0].config.device)
        for trial in [t for t in trials if t not in to_train and t.status.state == "finished"]:
            error = start(trial, 0, False).exception()  # which only checks that its inputs are the same
            if isinstance(error, InputError) and not restart:
                raise InputError(f"{error}\nA sweep's --restart trains again only the runs that differ.")
            to_train += [trial] if error else []
        waiting, devices = deque(sorted(to_train, key=trials.index)), devices[: max(1, len(to_train))]
        workers += [Worker() for _ in devices[1:]]
        progress.begin(to_train, f"{len(to_train)} of {len(trials)} runs to train, on {', '.join(devices)}.")
        while waiting or busy:
            for place in range(len(devices)):
                if place not in busy and waiting:
                    busy[place] = waiting.popleft()
                    jobs[place] = start(busy[place], place, restart)
            ready = wait([jobs[place] for place in busy], 2, FIRST_COMPLETED).done
            for place in [place for place in busy if jobs[place] in ready]:
                trial, error = busy.pop(place), jobs[place].exception()
                if error and trial.status.state != "diverged":
                    trial.error = error
                    if not isinstance(error, InputError):  # a fault in CUDA lasts as long as its process
                        workers[place].close()
                        workers[place] = Worker()
                progress.ended(trial)
                inputs.check()
            progress.show(list(busy.values()))
    except KeyboardInterrupt:
        progress.bar.close()
        say("Stopping. The same command resumes the sweep.")
        raise
    finally:
        progress.bar.close()
        with ThreadPoolExecutor(len(workers)) as together:
            try:
                list(together.map(Worker.close, workers))  # each run saves, and stops
            finally:  # a second Ctrl-C will not wait
                for worker in workers:
                    worker.process.kill()


def _made_by_other_code(stage: Stage, trials: Sequence[Trial], restart: bool) -> list[Trial]:
    """Their gap to a new run would include whatever the edit did."""
    edited = [t for t in trials if {*read_facts(t.folder).code} - {code_hash(stage, t.config)}]
    if (begun := [t for t in edited if t.status.step]) and not restart:
        raise InputError(
            f"The code has been edited since {len(begun)} of this sweep's runs began. To train them again, "
            "add --restart; or give a new --save_weight. If the edit cannot change their results, as with a "
            "comment or a branch for a new value, add --allow_edits to keep them."
        )
    return edited


class Progress:
    """A line for each run that ends, and a bar. The time left takes all runs to be equally long."""

    def __init__(self) -> None:
        self.count, self.said, self.bar = 0, set[str](), ProgressBar(disable=True)

    def begin(self, trials: Sequence[Trial], message: str) -> None:
        self.trials = trials
        say(message + (f" Their output is in {self.trials[0].log.parent}." if self.trials else ""))
        self.began, self.before = time.monotonic(), sum(map(_fraction_done, self.trials))
        hidden = not (self.trials and is_watched())
        self.bar = ProgressBar(total=len(self.trials), disable=hidden, bar_format="|{bar}| {desc}")

    def show(self, running: Sequence[Trial]) -> None:
        done = self.bar.n = self.count + sum(map(_fraction_done, running))
        self.bar.set_description_str(f"{self.count}/{len(self.trials)} runs, {self._left(done)}")

    def ended(self, trial: Trial) -> None:
        self.count += 1
        state = "failed" if trial.error else trial.status.state
        lines = [f"[{self.count}/{len(self.trials)}] {trial.label}: {state}. {self._left(self.count)}"]
        log = trial.log.read_text("utf-8").splitlines() if trial.log.exists() else []
        for line in [*(line for line in log if line.lower().startswith("warning")), str(trial.error or "")]:
            if line and line not in self.said:
                self.said.add(line)
                lines.append(f"  {line}")
        with self.bar.external_write_mode():
            say("\n".join(lines))

    def _left(self, done: float) -> str:
        if done <= self.before:
            return "ETA ?"
        seconds = (time.monotonic() - self.began) / (done - self.before) * (len(self.trials) - done)
        return f"ETA {ProgressBar.format_interval(seconds)}"


def _fraction_done(trial: Trial) -> float:
    status, minutes = trial.status, trial.config.max_minutes or 1e9
    if status.state not in ("running", "stopped", "stale"):
        return 0.0
    return min(1, max(status.step / status.total_steps, status.elapsed_s / 60 / minutes))


def find_devices(asked: str) -> list[str]:
    """`auto` and `cuda` mean every GPU."""
    import torch

    from pocketmind.hardware import pick_device

    if asked in ("auto", "cuda") and torch.cuda.device_count() > 1:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [str(pick_device(name)) for name in asked.split(",")]


def train(stage: str, keywords: dict[str, Any], log: Path, may_restart: bool) -> None:
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        file = log.open("a", buffering=1, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {log}: {error.strerror}. Give another --out_dir.") from error
    with file, redirect_stdout(file), redirect_stderr(file):
        try:
            try:
                pocketmind.train(stage, **keywords)
            except InputError:
                if not may_restart:
                    raise
                keywords["restart"] = True
                pocketmind.train(stage, **keywords)
        except (InputError, RunError) as error:  # as plain kinds, which the sweep's process can read
            raise (InputError if isinstance(error, InputError) else RunError)(str(error)) from None
        except Exception as error:  # such as a bug in the edit that is being tried
            traceback.print_exc()
            raise RunError(f"{type(error).__name__}: {first_line(error)}. See {log}") from error
