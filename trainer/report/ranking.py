"""Did a change help? Runs -> settings, best first, with their gaps and a verdict.

Runs with one seed start from the same weights and see the data in the same order. So a gap is taken seed by
seed, which removes the luck that the two share: a paired t-test.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, stdev
from typing import Any

import numpy as np

from pocketmind.model.store.origin import departures
from pocketmind.trainer.config import SETTINGS, TrainConfig
from pocketmind.trainer.report.history import History, differing_settings, shown
from pocketmind.trainer.report.overview import aligned, duration, short_state

TITLES = {
    "val_loss": "Held-out loss",
    "val_bpb": "Held-out bits per byte",
    "val_reward": "Held-out reward",
    "val_accuracy": "Held-out accuracy",
}
_DEFAULTS = TrainConfig().settings()


@dataclass
class Setting:
    """Runs that differ only in their seed."""

    values: dict[str, Any]
    runs: dict[Any, History]  # by seed
    scores: dict[Any, float] = field(default_factory=dict)  # by seed, of the runs that finished as set
    gaps: list[float] = field(default_factory=list)  # its scores minus the best or first setting's, by seed
    gap: float | None = None
    gap_interval: tuple[float, float] | None = None

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={shown(value)}" for name, value in self.values.items()) or "this setting"

    @property
    def mean(self) -> float | None:
        return fmean(self.scores.values()) if self.scores else None

    @property
    def is_complete(self) -> bool:
        return len(self.scores) == len(self.runs) and not self.differences

    @property
    def differences(self) -> list[str]:
        """What else its finished runs differ in. An edit of the code gets a note of its own."""
        each = [_description(run) for run in self.runs.values() if run.ending]
        names = dict.fromkeys(name for described in each for name in described if name != "code")
        return [name for name in names if _differ(described.get(name) for described in each)]


@dataclass(frozen=True)
class Ranking:
    metric: str
    settings: list[Setting]  # best first
    verdict: str
    notes: list[str]
    baseline: str | None = None  # the setting that the gaps are from, if not the best

    @property
    def table(self) -> list[list[str]]:
        """Its first row is the header."""
        head = ["Setting", "Seeds", TITLES[self.metric], "Std. dev.", "Gap", "95% interval"]
        return [[*head, "Time", "Parameters", "Remarks"], *map(_row, self.settings)]

    def __str__(self) -> str:
        return "\n".join([aligned(self.table), "", self.verdict, *self.notes])


@cache
def t_quantile(degrees: int) -> float:
    """Student's t stays within this 95% of the time. It integrates over atan(t / sqrt(degrees))."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    area = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95, area / area[-1], angles[1:]))


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of their mean. It takes two at least."""
    margin = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin


def rank(given: Sequence[Setting], from_first: bool = False) -> Ranking:
    """The gaps are from the best setting, or `from_first`. The verdict is always on the best."""
    runs = [run for setting in given for run in setting.runs.values() if run.ending]
    metric, tokenizers_differ = "val_loss", _differ(run.facts.tokenizer for run in runs)
    notes = []
    if any("val_reward" in run.series for run in runs):
        metric = "val_reward"
    elif _differ(run.settings.get("beta") for run in runs):  # in DPO, beta scales the loss
        metric = "val_accuracy"
    elif tokenizers_differ and all("val_bpb" in run.series for run in runs):
        metric = "val_bpb"
        notes.append("The tokenizers differ, so the runs are compared in bits per byte.")
    sign = 1 if metric in ("val_loss", "val_bpb") else -1
    for setting in given:
        scores = {seed: _score(run, metric) for seed, run in setting.runs.items()}
        setting.scores = {seed: score for seed, score in scores.items() if score is not None}
    # A setting with a run missing goes last: the mean of those that survived would flatter it.
    ranked = sorted(given, key=lambda s: (not s.is_complete, math.inf if s.mean is None else sign * s.mean))

    if _differ(tuple(run.facts.code) or None for run in runs):
        notes.append("The runs were trained with different code, so a gap includes whatever that edit did.")
    if not all(run.facts.held_out for run in runs):
        notes.append("Older runs do not record their code, tokenizer or held-out text. Check those.")
    if "run" in given[0].values:
        notes.append(
            f"{_repeats(given)} repeat a setting and a seed, so each run stands alone. Give only one."
        )
    if _differ(run.facts.held_out for run in runs):
        verdict = (
            "No verdict: the runs were scored on different held-out text, or by different rewards. Give them "
            "one --val_path and a --max_seq_len that cuts none of it, or use scripts/score_model.py."
        )
        return Ranking(metric, list(given), verdict, notes)
    for setting in ranked:
        _set_gap(setting, ranked[0])
    complete = [setting for setting in ranked if setting.is_complete]
    if complete and len(complete) < len(ranked):
        notes.append("A setting is ranked last, and left out of the verdict, unless all its runs ran as set.")
    verdict = _verdict(complete, sign, first=given[0])
    notes += _at_the_edge(ranked) if len(complete) > 1 and not _rivals(complete, sign) else []
    notes += _on_divergence(ranked)
    for setting in ranked if from_first else ():
        _set_gap(setting, given[0])
    return Ranking(metric, ranked, verdict, notes, given[0].label if from_first else None)


def _differ(values: Iterable[object]) -> bool:
    return len({value for value in values if value is not None}) > 1


def _repeats(settings: Sequence[Setting]) -> str:
    """The names of the runs that nothing else tells apart."""
    keys = {s.values["run"]: (s.values | {"run": None}, [*s.runs]) for s in settings}
    return " and ".join(name for name, key in keys.items() if [*keys.values()].count(key) > 1)


def _score(run: History, metric: str) -> float | None:
    """That of the weights that it ended with. A run is evidence for its setting only if it ran as set."""
    is_evidence = run.ending and not departures(run.outcome)
    return dict(run.series.get(metric, [])).get(run.outcome["step"]) if is_evidence else None


def _set_gap(setting: Setting, best: Setting) -> None:
    setting.gap = setting.gap_interval = None
    gaps = setting.gaps = [x - best.scores[seed] for seed, x in setting.scores.items() if seed in best.scores]
    if gaps:
        setting.gap, setting.gap_interval = fmean(gaps), mean_interval(gaps) if len(gaps) > 1 else None
    elif setting.mean is not None and best.mean is not None:
        setting.gap = setting.mean - best.mean


def _rivals(ranked: Sequence[Setting], sign: int) -> list[Setting]:
    """Those that the best one has not clearly beaten."""
    return [s for s in ranked[1:] if not s.gap_interval or min(sign * end for end in s.gap_interval) <= 0]


def _verdict(ranked: Sequence[Setting], sign: int, first: Setting) -> str:
    """A winner must beat every other setting. So false calls stay under 5%, however many there are."""
    if len(ranked) < 2:
        return f"No verdict: {'only one' if ranked else 'no'} setting has runs that all finished as set."
    best, *others = ranked
    rivals = _rivals(ranked, sign)
    rival = (rivals or others)[0]
    seeds, gap = len(rival.gaps), f"{abs(rival.gap or 0):.3g}"
    if not rivals and len(others) > 1:
        return f"{best.label} is better than every other setting, by {gap} or more."
    if not rivals:  # the first one given is the baseline
        change, word, baseline = (rival, "worse", best) if best is first else (best, "better", rival)
        return f"{change.label} is {word} than {baseline.label}, by {gap}."
    if rival.scores == best.scores:
        why = "the setting has no effect, or this score cannot show it"
        return f"{best.label} and {rival.label} gave exactly the same scores: {why}."
    count = {0: "no seed in common", 1: "1 seed"}.get(seeds, f"{seeds} seeds")
    return f"{best.label} leads {rival.label} by {gap}, which is too close to call with {count}."


def _at_the_edge(ranked: Sequence[Setting]) -> list[str]:
    notes = []
    for name, value in ranked[0].values.items():
        tried = [setting.values[name] for setting in ranked]
        is_grid = _differ(tried) and all(type(each) in (int, float) for each in tried)
        if is_grid and value in {min(tried), max(tried)} - {0, *map(SETTINGS[name].get, ("least", "most"))}:
            way = "lower" if value == min(tried) else "higher"
            notes.append(f"The best {name}, {value:g}, is at the edge of its grid: try a {way} one.")
    return notes


def _on_divergence(ranked: Sequence[Setting]) -> list[str]:
    runs = [run for setting in ranked for run in setting.runs.values()]
    diverged = [run for run in runs if run.rollbacks or (run.status and run.status.state == "diverged")]
    rates = [rate for run in diverged if isinstance(rate := run.settings.get("learning_rate"), int | float)]
    advice = f"Training diverged in {len(diverged)} of the {len(runs)} runs. Try a learning_rate below"
    return [f"{advice} {min(rates):g}."] if rates else []


def _row(setting: Setting) -> list[str]:
    def number(value: float | None, form: str) -> str:
        return "–" if value is None else format(value, form)

    runs, scores = setting.runs.values(), list(setting.scores.values())
    seconds = [run.status.elapsed_s for run in runs if run.status and run.ending]
    remarks = defaultdict(list)
    for seed, run in setting.runs.items():
        is_unscored = run.ending and seed not in setting.scores and not departures(run.outcome)
        unscored = ", no held-out score" if is_unscored else ""
        remarks[(short_state(run) + unscored).removeprefix("finished").lstrip(", ")].append(str(seed))
    said = [f"{state} (seed {', '.join(seeds)})" for state, seeds in remarks.items() if state]
    said += [f"its runs differ in {name}" for name in setting.differences]
    low, high = setting.gap_interval or (0, 0)
    return [
        setting.label,
        str(len(scores)) if len(scores) == len(runs) else f"{len(scores)} of {len(runs)}",
        number(setting.mean, ".4f"),
        number(stdev(scores) if len(scores) > 1 else None, ".4f"),
        number(setting.gap, "+.4f"),
        f"{low:+.4f} to {high:+.4f}" if low or high else "–",
        duration(fmean(seconds)) if seconds else "–",
        number(max((run.facts.parameters for run in runs if run.facts.parameters), default=None), ","),
        "; ".join(said),
    ]


def _description(run: History) -> dict[str, str | None]:
    """All but the seed that may change a run's result. None is not known. Files count by their content."""
    names = [
        name for name, about in SETTINGS.items() if about["role"] == "result" or about["group"] == "Model"
    ]
    names = [name for name in (*names, "dtype", "int8", "patience") if name not in ("seed", "idea")]
    facts, settings = run.facts, _DEFAULTS | run.settings  # an older run lacks the newer ones
    described = {
        "stage": facts.stage,
        "idea": facts.own or "none",
        **{name: "default" if settings[name] is None else shown(settings[name]) for name in names},
        "extended_at": shown([e["step"] for e in run.events if e.get("kind") == "extend"]) or "never",
        "step_size": facts.step_size,
        "parameters": facts.parameters,
        "version": facts.computes,
        "code": "+".join(facts.code) or None,
        "tokenizer": facts.tokenizer,
        "inputs": facts.inputs,
    }
    return {name: None if value is None else str(value) for name, value in described.items()}


def settings_of(runs: Sequence[History]) -> list[Setting]:
    """Group runs that were made by hand. A label has what the user chose, and as much more as it needs."""
    chosen = {name for run in runs for name in run.facts.given or run.settings}
    chosen &= SETTINGS.keys() - {"seed", "device", "tokenizer_path"}
    names = [name for name in differing_settings(runs) if name in chosen]
    names = [name for name in names if SETTINGS[name]["role"] != "free" or name == "patience"]
    values = [{name: run.settings.get(name) for name in names} for run in runs]
    described = [_description(run) for run in runs]
    for name in described[0]:
        finer = [{**old, name: each[name]} for old, each in zip(values, described, strict=True)]
        if len(set(map(str, finer))) > len(set(map(str, values))) or (
            name == "stage" and _differ(v[name] for v in finer)
        ):
            values = finer
    if len({(str(old), run.settings.get("seed")) for old, run in zip(values, runs, strict=True)}) < len(runs):
        values = [{**old, "run": run.name} for old, run in zip(values, runs, strict=True)]
    groups: dict[str, Setting] = {}
    for own, run in zip(values, runs, strict=True):
        groups.setdefault(str(own), Setting(own, {})).runs[run.settings.get("seed")] = run
    for name in values[0].keys() & {"version", "code", "tokenizer", "inputs"}:
        _name_hashes(list(groups.values()), name)
    return list(groups.values())


def _name_hashes(settings: Sequence[Setting], name: str) -> None:
    """Each takes the name that its runs share, or else a number."""
    runs: dict[str, list[str]] = defaultdict(list)
    for setting in settings:
        runs[setting.values[name]] += [run.name for run in setting.runs.values()]
    words = {key: re.sub(r"[-_]*(seed.*)?$", "", os.path.commonprefix(names)) for key, names in runs.items()}
    if len({*words.values()} - {""}) < len(words):
        words = {key: f"#{number}" for number, key in enumerate(words, 1)}
    for setting in settings:
        setting.values[name] = words[setting.values[name]]
