"""What a weight file says of the run that made it, in words. trainer/run/checkpoints.py writes the keys."""

from collections.abc import Mapping
from typing import Any

_EARLY = {"time": "--max_minutes", "patience": "--patience"}


def how_it_ended(ending: str | None, rollbacks: int, learning_rate: float | None) -> list[str]:
    """All that sets a run apart from one that went as planned."""
    notes = [f"ended by {_EARLY[ending]}"] if ending in _EARLY else []
    if rollbacks:
        used = f" from {learning_rate:g} to {learning_rate / 2**rollbacks:.3g}" if learning_rate else ""
        times = "once" if rollbacks == 1 else f"{rollbacks} times"
        notes.append(f"diverged and was rolled back {times}, which lowered the learning rate{used}")
    return notes


def held_out_figures(origin: Mapping[str, Any]) -> tuple[str, float | None, float | None]:
    """The figure's name, and its values before step 1 and for these weights."""
    name = "reward" if "val_reward" in origin else "loss"
    is_dated = "ending" in origin  # older files do not say which step theirs is of
    return name, origin.get(f"first_val_{name}"), origin.get(f"val_{name}") if is_dated else None


def remarks(origin: Mapping[str, Any]) -> list[str]:
    learning_rate = origin.get("settings", {}).get("learning_rate")
    notes = how_it_ended(origin.get("ending"), origin.get("rollbacks", 0), learning_rate)
    if "last_step" in origin:
        notes.append(f"kept its best weights, of step {origin['step']:,} out of {origin['last_step']:,}")
    name, first, last = held_out_figures(origin)
    if first is not None and last is not None and (last <= first if name == "reward" else last >= first):
        notes.append(f"did not beat its start (held-out {name} {first:.4g}, then {last:.4g})")
    return notes
