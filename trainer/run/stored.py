"""The checkpoint's format. Every quoted key here is on users' disks: never rename one.

A checkpoint's state holds:

    weights, optimizer, scaler   tensors by name; the optimizer's are WEIGHT.KEY, and none at step 0
    optimizers                   their classes' names
                                 A LoRA run's weights are the adapter's: its base is beside it or on the hub
    model                        the weight file's description (model/store/weights.py)
    progress, plan, first_plan   the fields of Progress and of Plan
    critic                       PPO only: its trained tensors
    kept                         the source's own tensors
    ends_with_best               whether the run's result is best.pth, and not these weights
    identity                     all that decides the result: LMConfig's fields, settings, hashes of files
    given, preset                which of those the user chose when the run began
    fingerprint, objective_hash  of a user's own builder and objective (start/fingerprint.py)
    code                         a hash of the source that it began with
    execution, id                the execution flags, and a name for wandb

A setting's key is the first name that its flag had (`stored_as` in trainer/config.py).
"""

from typing import Any

from pocketmind.model.store.weights import FORMAT_VERSIONS

CHECKPOINT_VERSION = FORMAT_VERSIONS["checkpoint"]


def upgrade(state: dict[str, Any], version: int) -> dict[str, Any]:
    """An older checkpoint's state, as today's version would have stored it."""
    for step in (_from_version_1, _from_version_2, _from_version_3, _from_version_4)[version - 1 :]:
        state = step(state)
    return state


def _from_version_4(state: dict[str, Any]) -> dict[str, Any]:
    state["progress"] |= {"shortened": 0, "longest": 0}
    for part, key in (
        ("plan", "checkpointing"),
        ("first_plan", "checkpointing"),
        ("execution", "use_checkpoint"),
    ):
        if str(state[part][key]).isdigit():  # a number of segments
            state[part][key] = "block"
    return state


def _from_version_3(state: dict[str, Any]) -> dict[str, Any]:
    state["identity"]["split"] = 1
    state["progress"] |= {"ending": "steps" if state["progress"]["finished"] else None, "val_step": None}
    return {"optimizers": ["AdamW", "Muon"], "code": None, "ends_with_best": False, **state}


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
