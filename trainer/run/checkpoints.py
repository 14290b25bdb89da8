"""Saving a run (the weight file and the checkpoint), and putting it back."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pocketmind.model.lora import Adapter
from pocketmind.model.weights import Weights
from pocketmind.trainer.run.folder import RunFolder
from pocketmind.trainer.run.state import Diverged, Run
from pocketmind.trainer.run.stored import store_plan, store_progress
from pocketmind.trainer.speed.parallel import gathered, sharded_like

_WRITER = ThreadPoolExecutor(max_workers=1)


def save_checkpoint(run: Run) -> None:
    """Raises Diverged, and writes nothing, if the weights are not finite."""
    progress = run.progress
    if progress.finished or run.stop_signal:
        if not progress.finished:
            message = f"Stopping at step {progress.step}. The same command resumes."
            run.reporter.event(progress.step, "stop", message)
    elif progress.step in progress.recent_skips:  # weights that have just failed are nothing to return to
        return
    weights = _weights_on_host(run)
    if not all(math.isfinite(tensor.sum()) for tensor in weights.values()):
        raise Diverged
    if progress.step > progress.furthest_saved:
        progress.furthest_saved, progress.rollbacks_unsaved = progress.step, 0
    optimizer = run.optimizer.tensors if progress.step else {}
    state = {
        **run.record,
        "weights": weights,
        "optimizer": {name: gathered(tensor).cpu() for name, tensor in optimizer.items()},
        **(
            {"critic": {name: p.detach().cpu() for name, p in run.critic.trained().items()}}
            if run.critic
            else {}
        ),
        "scaler": run.scaler.state_dict(),
        "model": _description(run),
        "progress": store_progress(progress),
        "plan": store_plan(run.plan),
        "first_plan": store_plan(run.first_plan),
        "kept": dict(run.kept),
    }
    _in_background(run, partial(_write, state, run.folder))


def save_weights_as(run: Run, path: Path) -> None:
    state = {**run.record, "weights": _weights_on_host(run), "model": _description(run)}
    _in_background(run, partial(write_weights, state, path))


def _description(run: Run) -> dict[str, Any]:
    progress = run.progress
    reached = {"step": progress.step, "tokens": progress.tokens, "val_loss": progress.val_loss}
    if run.stage.is_rl and progress.val_loss is not None:
        reached |= {"val_loss": None, "val_reward": -progress.val_loss}
    return replace(run.description, origin={**run.description.origin, **reached}).describe()


def _in_background(run: Run, write: Callable[[], None]) -> None:
    wait_for_writer(run)
    if run.processes.is_main:
        run.writing = _WRITER.submit(write)
    # A GPU's tensors were copied, so it trains on meanwhile. A CPU's were not, to spare its memory.
    if run.device.type == "cpu":
        wait_for_writer(run)


def wait_for_writer(run: Run) -> None:
    """A failed write is raised here, on every process."""
    writing, run.writing = run.writing, None
    run.processes.from_main(lambda: writing.result() if writing else None)


@torch.no_grad()
def restore_tensors(run: Run, state: dict[str, Any]) -> None:
    for name, tensor in run.model.state_dict().items():
        tensor.copy_(sharded_like(state["weights"][name].to(run.device), tensor))
    for name, parameter in run.critic.trained().items() if run.critic else ():
        parameter.copy_(state["critic"][name])
    for name, tensor in run.optimizer.tensors.items():
        if state["optimizer"]:
            tensor.copy_(sharded_like(state["optimizer"][name].to(run.device), tensor))
        else:
            tensor.zero_()
    if state["scaler"] and run.scaler.is_enabled():
        run.scaler.load_state_dict(state["scaler"])


def write_weights(state: dict[str, Any], path: Path) -> None:
    """The file that users take away, from a checkpoint's state: the adapter if there is one, else all."""
    (Adapter.in_checkpoint(state) or Weights.from_description(state["weights"], state["model"])).save(path)


def _weights_on_host(run: Run) -> dict[str, torch.Tensor]:
    """On a CPU they are the live tensors. Tied weights are copied, and so stored, once."""
    named = run.model.state_dict(keep_vars=True)
    copies = {tensor: gathered(tensor.detach()).cpu() for tensor in dict.fromkeys(named.values())}
    return {name: copies[tensor] for name, tensor in named.items()}


def _write(state: dict[str, Any], folder: RunFolder) -> None:
    # The weights first, so that a finished checkpoint means finished weights.
    if step := state["progress"]["step"]:
        write_weights(state, folder.weights_path)
    folder.save(state, step)
