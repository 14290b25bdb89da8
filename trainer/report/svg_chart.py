"""A line chart as inline SVG, so that a report needs no plotting library and no script."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]  # step, value

_WIDTH, _HEIGHT = 440, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, _WIDTH - 16, 10, _HEIGHT - 24
_MOST_POINTS = _RIGHT - _LEFT  # more than one a pixel would only make the file larger
_COLORS = ("#2b7bba", "#e07b12", "#1b9e77", "#c2529a", "#8a6fd1", "#a6761d", "#4fb6d8", "#7f7f7f")


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[Point]  # finite, in the order of their steps, at least one
    color: str
    dotted: bool = False  # measured now and then, so each measurement is marked


@dataclass(frozen=True)
class _Axis:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def pixel(self, value: float) -> float:
        reach = self.high - self.low  # what is off the chart must stay a number that a browser can draw
        value = min(max(value, self.low - 99 * reach), self.high + 99 * reach)
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self, least_gap: float = 0.0) -> list[float]:
        """About five round values."""
        rough = max((self.high - self.low) / 6, least_gap)
        power = 10 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [gap * i for i in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def color_of(index: int, shade: float = 0.0) -> str:
    """A colour of its own for each index. A `shade` from -1 to 1 makes it darker or lighter."""
    if index < len(_COLORS):
        hue, light, saturation = colorsys.rgb_to_hls(*(b / 255 for b in bytes.fromhex(_COLORS[index][1:])))
    else:  # steps of the golden ratio never meet a hue again
        hue, light, saturation = (index - len(_COLORS)) * 0.618034 % 1, 0.4 + 0.1 * (index % 2), 0.9
    parts = colorsys.hls_to_rgb(hue, light + 0.13 * shade, saturation)
    return "#" + bytes(round(255 * part) for part in parts).hex()


def short_number(value: float) -> str:
    """Four digits at most: 12.5k, 3.142, 5e-4."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.4g}{suffix}"
    if 0 < abs(value) < 0.01:
        digits, exponent = f"{value:.2e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:.4g}"


def line_chart(
    title: str,
    lines: Sequence[Line],
    marks: Sequence[tuple[float, str]],
    last_step: float,
    from_zero: bool,
    most_apart: float | None = None,
    peak: bool = False,
    has_legend: bool = True,
) -> str:
    """A <figure> of `lines` over the steps, with an upright rule at each (step, text) of `marks`.

    Values over `most_apart` times the lowest line's top are left off. The legend has the last, or the `peak`.
    """
    tops = [top for line in lines if not line.dotted and (top := max(abs(v) for _, v in line.points))]
    limit = most_apart * min(tops) if most_apart and tops else math.inf
    values = [value for line in lines for _, value in line.points if abs(value) <= limit] + [0.0] * from_zero
    low, high = min(values), max(values)
    margin = 0.05 * max(high - low, 0.01 * abs(high)) or 1.0
    x = _Axis(0, max(last_step, 1), _LEFT, _RIGHT)
    y = _Axis(low if low == 0 else low - margin, high + margin, _BOTTOM, _TOP)

    shapes = []
    for tick in y.ticks():
        shapes.append(f'<path class="grid" d="M{_LEFT} {y.pixel(tick)}H{_RIGHT}"/>')
        shapes.append(_label(_LEFT - 6, y.pixel(tick) + 4, "end", tick))
    shapes += [_label(x.pixel(tick), _BOTTOM + 16, "middle", tick) for tick in x.ticks(least_gap=1)]
    for pixel, text in {round(x.pixel(step)): text for step, text in marks}.items():
        shapes.append(
            f'<path class="mark" d="M{pixel} {_TOP}V{_BOTTOM}"><title>{escape(text)}</title></path>'
        )
    # The inner <svg> cuts a line off where it leaves the chart, and an arrow marks each point beyond.
    view = f'y="{_TOP}" height="{_BOTTOM - _TOP + 3}" viewBox="0 {_TOP} {_WIDTH} {_BOTTOM - _TOP + 3}"'
    shapes.append(f'<svg width="{_WIDTH}" {view}>{"".join(_draw(line, x, y) for line in lines)}</svg>')

    def figure(line: Line) -> str:
        highest = max(value for _, value in line.points)
        said = f"peak {short_number(highest)}" if peak else short_number(line.points[-1][1])
        return said + (", leaves the chart" if highest > limit else "")

    legend = "".join(
        f'<span><b style="color:{line.color}">{"•••" if line.dotted else "━"}</b> '
        f"{escape(line.label)} <i>{figure(line)}</i></span>"
        for line in lines
        if has_legend
    )
    return (
        f'<figure><h3>{escape(title)}</h3><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)}">{"".join(shapes)}</svg><figcaption>{legend}</figcaption></figure>'
    )


def _label(x: float, y: float, anchor: str, value: float) -> str:
    return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}">{short_number(value)}</text>'


def _draw(line: Line, x: _Axis, y: _Axis) -> str:
    """A long line is drawn as the means of groups of points, over their range, so a spike stays visible."""

    def pixels(points: Sequence[Point]) -> str:
        return " ".join(f"{x.pixel(step)},{y.pixel(value)}" for step, value in points)

    size = math.ceil(len(line.points) / _MOST_POINTS)
    means, lows, highs = [], [], []
    for first in range(0, len(line.points), size):
        steps, values = zip(*line.points[first : first + size], strict=True)
        middle = (steps[0] + steps[-1]) / 2
        means.append((middle, sum(values) / len(values)))
        lows.append((middle, min(values)))
        highs.append((middle, max(values)))

    shapes = [f'<polygon points="{pixels(lows + highs[::-1])}"/>'] if size > 1 else []
    shapes.append(f'<polyline class="{"dotted" if line.dotted else "solid"}" points="{pixels(means)}"/>')
    if len(means) == 1 or (line.dotted and len(means) <= 60):
        shapes += [
            f'<circle cx="{x.pixel(step)}" cy="{y.pixel(value)}" r="3">'
            f"<title>step {step:,.0f}: {value:.5g}</title></circle>"
            for step, value in means
            if y.low <= value <= y.high
        ]
    beyond = {x.pixel(step) // 12: (step, value) for step, value in means if not y.low <= value <= y.high}
    for step, value in beyond.values():
        tip, base = (_TOP, 7) if value > y.high else (_BOTTOM, -7)
        shapes.append(
            f'<path class="beyond" d="M{x.pixel(step)} {tip}l4 {base}h-8z" fill="currentColor">'
            f"<title>step {step:,.0f}: {value:.5g}, off the chart</title></path>"
        )
    return f'<g color="{line.color}"><title>{escape(line.label)}</title>{"".join(shapes)}</g>'
