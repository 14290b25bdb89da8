"""Saving a run (the weight file, the checkpoint and the report), and putting it back."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from model.lora import POSITION_SETTINGS, Adapter
from model.weights import Weights
from trainer.run.folder import RunFolder
from trainer.run.html_report import write_report
from trainer.run.state import Diverged, Run
from trainer.run.stored import store_plan, store_progress
from trainer.speed.parallel import gathered, sharded_like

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
    reached = {"step": progress.step, "tokens": progress.tokens, "val_loss": progress.val_loss}
    optimizer = run.optimizer.tensors if progress.step else {}
    state = {
        **run.record,
        "weights": weights,
        "optimizer": {name: gathered(tensor).cpu() for name, tensor in optimizer.items()},
        "scaler": run.scaler.state_dict(),
        "model": replace(run.description, origin={**run.description.origin, **reached}).describe(),
        "progress": store_progress(progress),
        "plan": store_plan(run.plan),
        "first_plan": store_plan(run.first_plan),
        "kept": dict(run.kept),
    }
    wait_for_writer(run)
    if run.processes.is_main:
        run.writing = _WRITER.submit(_write, state, run)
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
    for name, tensor in run.optimizer.tensors.items():
        if state["optimizer"]:
            tensor.copy_(sharded_like(state["optimizer"][name].to(run.device), tensor))
        else:
            tensor.zero_()
    if state["scaler"] and run.scaler.is_enabled():
        run.scaler.load_state_dict(state["scaler"])


def write_weights(state: dict[str, Any], folder: RunFolder) -> None:
    """The file that users take away, from a checkpoint's state: the adapter if there is one, else all."""
    identity, origin = state["identity"], state["model"]["origin"]
    if rank := identity["lora_rank"]:
        Adapter(
            {name: tensor for name, tensor in state["weights"].items() if ".lora." in name},
            rank,
            identity["lora_alpha"] or rank,
            identity["base"],
            origin.get("base_weight", origin["from_weight"]),
            origin,
            {name: state["model"]["config"][name] for name in POSITION_SETTINGS},
        ).save(folder.weights_path)
    else:
        Weights.from_description(state["weights"], state["model"]).save(folder.weights_path)


def _weights_on_host(run: Run) -> dict[str, torch.Tensor]:
    """On a CPU they are the live tensors. Tied weights are copied, and so stored, once."""
    named = run.model.state_dict(keep_vars=True)
    copies = {tensor: gathered(tensor.detach()).cpu() for tensor in dict.fromkeys(named.values())}
    return {name: copies[tensor] for name, tensor in named.items()}


def _write(state: dict[str, Any], run: Run) -> None:
    step, folder = state["progress"]["step"], run.folder
    if step:  # the weights go first, so that a finished checkpoint means finished weights
        write_weights(state, folder)
    folder.save(state, step)
    if step:
        try:
            write_report([folder.path], folder.path / "report.html")
        except Exception as error:  # whatever is wrong there, the run matters more
            reason = error.__cause__ or error
            run.processes.say(f"Warning: report.html was not updated ({reason}). Training goes on.")
