"""The checkpoint's format. Every quoted key here is on users' disks: never rename one.

A checkpoint's state holds:

    weights, optimizer, scaler   tensors by name; step 0 leaves out the optimizer's zeros
    model                        the weight file's description (model/weights.py)
    progress, plan, first_plan   by the keys below
    critic                       PPO only: its trained tensors
    kept                         the source's own tensors
    identity                     all that decides the result: LMConfig's fields, settings, hashes of files
    given, preset                which of those the user chose when the run began
    execution, id                the execution flags, and a name for wandb

A setting's key is the first name that its flag had (`stored_as` in trainer/config.py).
"""

from collections.abc import Mapping
from typing import Any

from pocketmind.model.weights import FORMAT_VERSIONS
from pocketmind.trainer.run.progress import Progress
from pocketmind.trainer.speed.plan import Plan

CHECKPOINT_VERSION = FORMAT_VERSIONS["checkpoint"]


def store_progress(progress: Progress) -> dict[str, Any]:
    return {
        "step": progress.step,
        "tokens": progress.tokens,
        "elapsed": progress.elapsed,
        "finished": progress.finished,
        "val_loss": progress.val_loss,
        "skipped": progress.skipped,
        "recent_skips": list(progress.recent_skips),
        "rollbacks": progress.rollbacks,
        "rollbacks_unsaved": progress.rollbacks_unsaved,
        "furthest_saved": progress.furthest_saved,
        "usual_loss": progress.usual_loss,
        "first_val_loss": progress.first_val_loss,
        "best_val_loss": progress.best_val_loss,
        "validations_without_gain": progress.validations_without_gain,
        "extended": progress.extended,
    }


def read_progress(stored: Mapping[str, Any]) -> Progress:
    return Progress(
        step=stored["step"],
        tokens=stored["tokens"],
        elapsed=stored["elapsed"],
        finished=stored["finished"],
        val_loss=stored["val_loss"],
        skipped=stored["skipped"],
        recent_skips=stored["recent_skips"],
        rollbacks=stored["rollbacks"],
        rollbacks_unsaved=stored["rollbacks_unsaved"],
        furthest_saved=stored["furthest_saved"],
        usual_loss=stored["usual_loss"],
        first_val_loss=stored["first_val_loss"],
        best_val_loss=stored["best_val_loss"],
        validations_without_gain=stored["validations_without_gain"],
        extended=stored["extended"],
    )


def store_plan(plan: Plan) -> dict[str, Any]:
    return {
        "token_budget": plan.token_budget,
        "checkpointing": plan.checkpointing,
        "compiled": plan.compiled,
        "shortened": plan.shortened,
        "int8": plan.int8,
    }


def read_plan(stored: Mapping[str, Any]) -> Plan:
    return Plan(*(stored[key] for key in ("token_budget", "checkpointing", "compiled", "shortened", "int8")))


def upgrade(state: dict[str, Any], version: int) -> dict[str, Any]:
    """An older checkpoint's state, as today's version would have stored it."""
    for step in (_from_version_1, _from_version_2)[version - 1 :]:
        state = step(state)
    return state


def _from_version_2(state: dict[str, Any]) -> dict[str, Any]:
    state["identity"] |= {"shuffle": 0, "adam_beta1": 0.9, "final_gain": 0.0, "architecture": "minimind"}
    unknown = dict.fromkeys(("usual_loss", "first_val_loss", "best_val_loss", "extended"))
    state["progress"] |= {**unknown, "validations_without_gain": 0}
    return state


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    identity, execution, fast = state["identity"], state["execution"], state["identity"]["recipe"] == "fast"
    identity |= {  # what was then written in the code
        "adam_beta2": 0.95 if fast else 0.999,
        "muon_momentum": 0.9,
        "decay_fraction": 0.6,
        "zero_init": fast,
        "adapter": None,
    }
    # It did not record what the user chose, but these had no default.
    given = [name for name in ("max_steps", "max_minutes") if identity[name]] + ["recipe"] * fast
    state["plan"]["int8"], execution["int8"] = False, None
    first_plan = {**state["plan"], "token_budget": state.pop("first_budget"), "shortened": 0}
    if execution["device"] == "cpu" and not execution["max_memory"]:  # or the planner may have turned it on
        first_plan["checkpointing"] = execution["use_checkpoint"] or "off"
    reference = state.pop("objective")
    kept = {} if reference is None else {"reference": reference}
    return {**state, "given": given, "preset": None, "first_plan": first_plan, "kept": kept}
