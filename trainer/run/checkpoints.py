"""Saving a run (the weight file, the checkpoint and the best weights so far), and putting it back."""

import math
from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pocketmind.model.store.adapter import Adapter
from pocketmind.model.store.origin import held_out_figures, with_best
from pocketmind.model.store.weights import Weights
from pocketmind.trainer.distributed.parallel import gathered, sharded_like
from pocketmind.trainer.run.clock import STOPWATCH
from pocketmind.trainer.run.folder import RunFolder as RunFolder
from pocketmind.trainer.run.state import Diverged, Run
from pocketmind.trainer.stage import Score

_IN_WEIGHTS = ("identity", "given", "preset", "objective_hash", "fingerprint")  # in case the checkpoints go


@STOPWATCH.timing("saving")
def save_checkpoint(run: Run) -> None:
    """Raises Diverged, and writes nothing, if the weights are not finite."""
    progress = run.progress
    if progress.ending or run.stop.agreed:
        if run.stop.agreed and not progress.finished:
            message = f"Stopping at step {progress.step}. The same command resumes."
            run.reporter.event(progress.step, "stop", message)
    elif progress.step in progress.recent_skips:  # weights that have just failed are nothing to return to
        return
    weights = _weights_on_host(run)
    if not all(math.isfinite(tensor.sum()) for tensor in weights.values()):
        raise Diverged
    if progress.step > progress.furthest_saved:
        progress.furthest_saved, progress.rollbacks_unsaved = progress.step, 0
    run.saver.saved_at = progress.elapsed
    optimizer = optimizer_tensors(run) if progress.step else {}  # at step 0 they are zeros
    state = {
        **run.record,
        "weights": weights,
        "optimizer": {name: gathered(tensor).cpu() for name, tensor in optimizer.items()},
        "critic": {name: weight.detach().cpu() for name, weight in _of_critic(run).items()},
        "scaler": run.execution.scaler.state_dict(),
        "model": _description(run),
        "progress": asdict(progress),
        "plan": asdict(run.execution.plan),
        "first_plan": asdict(run.execution.first_plan),
        "kept": dict(run.kept),
        "ends_with_best": run.ends_with_best,
    }
    run.saver.start(partial(_write, state, run.folder))


def _description(run: Run) -> dict[str, Any]:
    """With how far these weights have come."""
    progress, config, origin = run.progress, run.description.config, run.description.origin
    reached = {
        **run.outcome,
        "total_steps": run.total_steps,
        "tokens": progress.tokens,
        "passes": progress.step / run.files.steps_per_epoch,
        "record": {key: run.record[key] for key in _IN_WEIGHTS},
    }
    if progress.shortened:  # a model may claim only the context that it has been trained on
        known = max(progress.longest, origin.get("base_context", config.max_seq_len * run.config.has_base))
        config = replace(config, max_seq_len=min(config.max_seq_len, known))
    return replace(run.description, config=config, origin=origin | reached).describe()


def optimizer_tensors(run: Run) -> dict[str, Tensor]:
    """Whatever the optimizer keeps for each weight, such as "model.norm.weight.exp_avg"."""
    names, state = _names(run), run.optimizer.state
    return {f"{names[weight]}.{key}": tensor for weight in state for key, tensor in state[weight].items()}


@torch.no_grad()
def restore_tensors(run: Run, state: dict[str, Any]) -> None:
    own = run.model.state_dict()
    for name, tensor in state["weights"].items():
        own[name].copy_(sharded_like(tensor.to(run.device), own[name]))
    for name, weight in _of_critic(run).items():
        weight.copy_(state["critic"][name])
    if state["scaler"] and run.execution.scaler.is_enabled():
        run.execution.scaler.load_state_dict(state["scaler"])

    run.optimizer.state.clear()  # first, to make room
    names, weights = _names(run), run.optimizer.parameters
    places = {names[weight]: place for place, weight in enumerate(weights)}
    restored: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for full_name, tensor in state["optimizer"].items():
        name, _, key = full_name.rpartition(".")
        if tensor.dim():  # not a count of steps, which torch places itself
            tensor = sharded_like(tensor.to(run.device, copy=True), weights[places[name]])
        restored[places[name]][key] = tensor
    run.optimizer.load_state_dict({**run.optimizer.state_dict(), "state": restored})


def _names(run: Run) -> dict[Tensor, str]:
    of_critic = [(f"critic.{name}", weight) for name, weight in _of_critic(run).items()]
    return {weight: name for name, weight in [*run.model.named_parameters(), *of_critic]}


def _of_critic(run: Run) -> dict[str, nn.Parameter]:
    named = run.critic.named_parameters() if run.critic else ()
    return {name: weight for name, weight in named if weight.requires_grad}


def _write_weights(state: dict[str, Any], folder: RunFolder, path: Path) -> None:
    """The file that users take away, from a checkpoint's state: the adapter if there is one, else all."""
    weights = Adapter.in_checkpoint(state) or Weights.from_description(state["weights"], state["model"])
    with folder.replacing(path, state):
        weights.save(path)


def write_runs_weights(state: dict[str, Any], folder: RunFolder) -> None:
    _write_weights(result_of(state, folder), folder, folder.weights_path)


def result_of(state: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """A checkpoint's state, with the weights that stand for its run."""
    return (state["ends_with_best"] and _with_best(state, folder)) or state


def _with_best(state: dict[str, Any], folder: RunFolder) -> dict[str, Any] | None:
    if not (own := folder.read_own(folder.best_path, state["identity"])):
        return None
    (tensors, best), last = own, state["model"]["origin"]
    origin = with_best(last, best["step"], best[f"val_{held_out_figures(last)[0]}"])
    origin |= {key: best[key] for key in ("tokens", "passes")}
    return state | {"weights": dict(tensors), "model": state["model"] | {"origin": origin}}


def finish_best(state: dict[str, Any], folder: RunFolder) -> None:
    """A finished run's best.pth is finished too. It goes if the last weights are as good."""
    if not (best := _with_best(state, folder)):
        return
    (name, _, last), (_, _, figure) = (held_out_figures(each["model"]["origin"]) for each in (state, best))
    if last is not None and figure is not None and (last >= figure if name == "reward" else last <= figure):
        folder.keep_unless_own(folder.best_path, state)
        folder.best_path.unlink(missing_ok=True)
    else:
        _write_weights(best, folder, folder.best_path)


def _weights_on_host(run: Run) -> dict[str, Tensor]:
    """On a CPU they are the live tensors. Tied weights are copied, and so stored, once."""
    named = run.model.state_dict(keep_vars=True)
    named = {name: tensor for name, tensor in named.items() if ".lora." in name or not run.config.lora_rank}
    copies = {tensor: gathered(tensor.detach()).cpu() for tensor in dict.fromkeys(named.values())}
    return {name: copies[tensor] for name, tensor in named.items()}


def _write(state: dict[str, Any], folder: RunFolder) -> None:
    # The weights first, so that a finished checkpoint means finished weights.
    if step := state["progress"]["step"]:
        write_runs_weights(state, folder)
    folder.save(state, step)
    if state["progress"]["finished"]:
        finish_best(state, folder)


def read_best(folder: RunFolder, identity: dict[str, Any], score: Score) -> tuple[float, int]:
    """The loss and the step of best.pth. After a kill it may be newer than the checkpoint."""
    origin = (folder.read_own(folder.best_path, identity) or (None, {}))[1]
    figure = origin.get(f"val_{score.name}")
    return (math.inf, 0) if figure is None else (score.sign * figure, origin["step"])


def note_validation(run: Run, loss: float) -> None:
    progress, patience = run.progress, run.config.patience
    progress.val_loss, progress.val_step = loss, progress.step
    if not progress.step:
        progress.first_val_loss = loss
    if progress.best_val_loss is None or loss < progress.best_val_loss:
        progress.best_val_loss, progress.validations_without_gain = loss, 0
    else:
        progress.validations_without_gain += 1
    if patience and progress.validations_without_gain >= patience and not progress.ending:
        progress.ending = "patience"
        message = f"Ending at step {progress.step}: {patience} validations brought no gain (--patience)."
        run.reporter.event(progress.step, "patience", message)
    if progress.step or run.config.has_base:  # random weights are not worth keeping
        keep_if_best(run, loss)


def keep_if_best(run: Run, loss: float) -> None:
    if loss <= run.saver.best[0]:
        run.saver.best = loss, run.progress.step
        if not run.progress.ending:
            state = {**run.record, "weights": _weights_on_host(run), "model": _description(run)}
            run.saver.start(partial(_write_weights, state, run.folder, run.folder.best_path))
