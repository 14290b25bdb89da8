"""report.html: the curves, events, samples and settings of one run or several, in one file."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from html import escape
from pathlib import Path
from typing import Any, TypeVar

import yaml

from model.errors import InputError
from model.files import atomic_write
from trainer.run.svg_chart import Line, Point, line_chart, short_number

_T = TypeVar("_T")

# A metric, its title, and whether its axis starts at zero. `val_NAME` shares the chart of `NAME`.
_CHARTS = (
    ("loss", "Loss", False),
    ("bpb", "Bits per byte", False),
    ("accuracy", "Preference accuracy", True),
    ("margin", "Reward margin", False),
    ("lr", "Learning rate", True),
    ("grad_norm", "Gradient norm, before clipping", True),
    ("tokens_per_s", "Speed, tokens/s", True),
    ("tflops", "Model arithmetic, TFLOP/s", True),
    ("mfu", "Fraction of the GPU's peak (MFU)", True),
    ("peak_memory_mb", "Peak memory, MB", True),
    ("balance_loss", "Balance loss", False),
)
_NOT_CHARTED = {"step", "tokens", "elapsed_s", "perplexity", "padding"}
_MOST_EVENTS = 200
_MOST_SAMPLES = 8  # for each prompt

# The policy forbids scripts and requests, so even a slip in the escaping could run nothing.
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --faint: #8883; --dim: #7b8089 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1280px; margin: 24px auto; padding: 0 20px }
h1 { font-size: 24px; margin: 0 0 12px; overflow-wrap: anywhere }
h2 { font-size: 18px; margin: 28px 0 8px } h3 { font-size: 14px; margin: 0 0 4px; overflow-wrap: anywhere }
p, th, figcaption { color: var(--dim) } p { margin: 6px 0 }
.charts { display: grid; gap: 14px; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)) }
figure { margin: 0; padding: 10px 12px; border: 1px solid var(--faint); border-radius: 8px }
figcaption { display: flex; flex-wrap: wrap; gap: 0 14px; font-size: 13px; overflow-wrap: anywhere }
figcaption i { font-style: normal; color: CanvasText }
text { font-size: 12px; fill: var(--dim) } circle { fill: currentColor }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round }
polygon { fill: currentColor; opacity: .25 } .dotted { stroke-dasharray: 4 3 }
.grid { stroke: var(--faint) } .mark { stroke: #d9484899; stroke-width: 1.5; stroke-dasharray: 2 3 }
.table { overflow-x: auto; margin-bottom: 16px } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: 4px 16px 4px 0 }
tr { border-bottom: 1px solid var(--faint) }
th { font-size: 13px; font-weight: 500 } td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 5em }
.text th:last-child { width: 70% }
</style>
"""


@dataclass
class _Run:
    name: str
    settings: dict[str, str]
    series: dict[str, list[Point]]
    events: list[dict[str, Any]]
    samples: list[dict[str, Any]]

    def last(self, metric: str) -> float | None:
        return self.series[metric][-1][1] if metric in self.series else None


def write_report(run_dirs: Sequence[Path], output: Path) -> None:
    """Draw the runs in `run_dirs`, finished or not, on shared charts."""
    runs = [_read_run(folder, name) for folder, name in zip(run_dirs, _names(run_dirs), strict=True)]
    title = escape(" · ".join(run.name for run in runs))
    sections = (_summary(runs), _charts(runs), _events(runs), _samples(runs), _settings(runs))
    page = f"{_HEAD}<title>{title}</title>\n<h1>{title}</h1>\n" + "\n".join(sections) + "\n</html>\n"
    with atomic_write(output) as file:
        file.write(page.encode("utf-8", "replace"))


def _names(folders: Sequence[Path]) -> list[str]:
    """The ends of the paths, as short as will tell the runs apart."""
    paths = [folder.resolve().parts for folder in folders]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [Path(*path[-depth:]).as_posix() for path in paths]


def _read_run(folder: Path, name: str) -> _Run:
    by_step: dict[str, dict[float, float]] = defaultdict(dict)
    for line in _read_lines(folder / "metrics.jsonl"):
        if isinstance(line.get("expert_load"), list):
            line.update({f"expert {i}": share for i, share in enumerate(line["expert_load"])})
        for metric, value in line.items():
            if _is_drawable(value):
                by_step[metric][line["step"]] = value
    events = list(_read_lines(folder / "events.jsonl"))
    return _Run(
        name,
        _read_settings(folder / "config.yaml"),
        series={metric: sorted(values.items()) for metric, values in by_step.items()},
        events=[event for event in events if event.get("kind") != "sample"],
        samples=[event for event in events if event.get("kind") == "sample"],
    )


def _is_drawable(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100  # NaN fails every comparison


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:  # a run that has only just begun
        return b""
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    for text in _read_bytes(path).splitlines():
        try:
            line = json.loads(text)
        except ValueError:  # the trainer is writing this line now, or was killed while it did
            continue
        if isinstance(line, dict) and _is_drawable(line.get("step")):
            yield line


def _read_settings(path: Path) -> dict[str, str]:
    try:
        settings = yaml.safe_load(_read_bytes(path))
    except yaml.YAMLError:
        return {"config.yaml": "is not valid YAML"}
    return {
        str(name): value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for name, value in (settings.items() if isinstance(settings, dict) else ())
    }


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], style: str = "") -> str:
    """Everything that a user or a model wrote enters the page here or in a heading, escaped."""
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>\n" for row in rows)
    return f'<div class="table {style}"><table><tr>{head}</tr>\n{body}</table></div>'


def _summary(runs: Sequence[_Run]) -> str:
    def row(run: _Run) -> list[str]:
        latest = map(run.last, ("tokens", "loss", "val_loss", "val_bpb"))
        best = min(run.series.get("val_loss", []), key=lambda point: point[1], default=None)
        seconds = run.last("elapsed_s")
        return [
            run.name,
            f"{run.last('step') or 0:,.0f}",
            *("–" if value is None else short_number(value) for value in latest),
            f"{short_number(best[1])} at step {best[0]:,.0f}" if best else "–",
            "–" if seconds is None else str(timedelta(seconds=round(seconds))),
        ]

    header = ("Run", "Step", "Tokens", "Loss", "Validation loss", "Bits per byte", "Best validation", "Time")
    return _table(header, map(row, runs))


def _charts(runs: Sequence[_Run]) -> str:
    several = len(runs) > 1
    marks = [
        (event["step"], f"{run.name}, step {event['step']}: {event.get('message', '')}")
        for run in runs
        for event in run.events
    ]
    last_step = max([run.last("step") or 0 for run in runs] + [step for step, _ in marks])
    metrics = {metric.removeprefix("val_") for run in runs for metric in run.series}
    experts = {metric for metric in metrics if metric.startswith("expert ")}
    others = sorted(metrics - experts - _NOT_CHARTED - {metric for metric, _, _ in _CHARTS})

    figures = []
    for metric, title, from_zero in (*_CHARTS, *((name, name, False) for name in others)):
        lines = []
        for index, run in enumerate(runs):
            prefix = f"{run.name} " if several else ""
            if points := run.series.get(metric):
                lines.append(Line(prefix + "training", points, index))
            if points := run.series.get(f"val_{metric}"):
                lines.append(Line(prefix + "validation", points, index if several else 1, dotted=True))
        if lines:
            figures.append(line_chart(title, lines, marks, last_step, from_zero))
    for run in runs:
        loads = [(name, points) for name, points in run.series.items() if name in experts]
        if loads:
            lines = [Line(name, points, index) for index, (name, points) in enumerate(loads)]
            figures.append(line_chart(f"Expert load, {run.name}", lines, marks, last_step, from_zero=True))
    if not figures:
        return "<p>No step has been logged yet.</p>"
    note = "Steps run from left to right, and a legend gives the latest value."
    note += " Red rules mark the events below." if marks else ""
    return f'<div class="charts">{"".join(figures)}</div><p>{note}</p>'


def _spread(items: Sequence[_T], most: int) -> list[_T]:
    """At most `most` of the items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[i * (len(items) - 1) // (most - 1)] for i in range(most)]


def _events(runs: Sequence[_Run]) -> str:
    rows = [
        (run.name, event["step"], str(event.get("kind", "")).replace("_", " "), event.get("message", ""))
        for run in runs
        for event in run.events
    ]
    if not rows:
        return "<h2>Events</h2><p>None: no stop, resume or recovery.</p>"
    table = _table(("Run", "Step", "Event", "What happened"), rows[-_MOST_EVENTS:], "text")
    note = f"<p>The last {_MOST_EVENTS} of {len(rows):,}; events.jsonl has them all.</p>"
    return f"<h2>Events</h2>{note if len(rows) > _MOST_EVENTS else ''}{table}"


def _samples(runs: Sequence[_Run]) -> str:
    rows_of_prompt: dict[str, list[tuple[object, ...]]] = defaultdict(list)
    for run in runs:
        texts: dict[str, dict[float, object]] = defaultdict(dict)  # a resume may repeat a step
        for sample in run.samples:
            texts[str(sample.get("prompt", ""))][sample["step"]] = sample.get("text", "")
        for prompt, by_step in texts.items():
            rows_of_prompt[prompt] += [
                (run.name, *row) for row in _spread(sorted(by_step.items()), _MOST_SAMPLES)
            ]
    tables = [
        f"<h3>{escape(prompt) or '(no prompt)'}</h3>" + _table(("Run", "Step", "Generated"), rows, "text")
        for prompt, rows in rows_of_prompt.items()
    ]
    return "<h2>Samples</h2>" + ("".join(tables) or "<p>None yet.</p>")


def _settings(runs: Sequence[_Run]) -> str:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    rows = [(name, *(run.settings.get(name, "–") for run in runs)) for name in names]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    common = _table(("Setting", "Value"), (row[:2] for row in rows if row not in differing), "text")
    if not differing:
        return f"<h2>Settings</h2>{common}"
    table = _table(("Setting", *(run.name for run in runs)), differing)
    return f"<h2>Settings that differ</h2>{table}<h2>Settings in common</h2>{common}"
