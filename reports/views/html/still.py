"""Charts of bars and lines as still SVG, for notebooks: Plotly would add megabytes to each cell."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import log10
from typing import Any

from ascendsim.reports.views.html.figures import COLOURS, Figure

_WIDTH, _LEFT, _RIGHT = 900, 190, 20
_MOST_SHAPES = 3000


def _text(x: float, y: float, markup: str, anchor: str = "start", size: int = 12) -> str:
    """A figure's text is escaped already, and holds no tags but ours."""
    words = re.sub(r"<[^>]*>", " ", markup)
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}">{words}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}" fill="{colour}"/>'
    )


def _legend(colours: Mapping[str, str]) -> tuple[list[str], int]:
    """And where it ends."""
    parts, x, y = [], _LEFT, 4
    for name, colour in colours.items():
        if x + 7 * len(name) > _WIDTH - _RIGHT:
            x, y = _LEFT, y + 16
        parts += [_box(x, y, 10, 10, colour), _text(x + 14, y + 9, name)]
        x += 26 + 7 * len(name)
    return parts, y + 20


def _bars(data: list[dict[str, Any]], layout: dict[str, Any]) -> tuple[list[str], float]:
    rows = layout["yaxis"].get("categoryarray") or list(
        dict.fromkeys(y for x in data for y in x["y"])
    )
    reached, bars = dict.fromkeys(rows, 0.0), []
    for trace in data:
        for n, (row, length) in enumerate(zip(trace["y"], trace["x"], strict=True)):
            start = trace["base"][n] if "base" in trace else reached[row]
            reached[row] += length * (layout["barmode"] == "stack")
            bars.append((start, length, rows.index(row), trace["marker"]["color"]))
    low, high = layout["xaxis"].get("range") or (0, max(reached.values()))
    if len(bars) > _MOST_SHAPES:
        high = min(high, sorted(bars)[_MOST_SHAPES][0])
    parts, top = _legend(
        {x["name"]: x["marker"]["color"] for x in data if x.get("showlegend", True) and x["name"]}
    )
    pitch, scale = 24 if len(rows) < 12 else 11, (_WIDTH - _LEFT - _RIGHT) / ((high - low) or 1)
    for start, length, row, colour in (bar for bar in bars if bar[0] < high):
        width = min(length, high - start) * scale
        parts.append(
            _box(
                _LEFT + (start - low) * scale,
                top + row * pitch,
                max(width - 0.4, width / 2),
                pitch * 0.85,
                colour,
            )
        )
    parts += [
        _text(_LEFT - 6, top + (n + 0.7) * pitch, row, "end", min(12, pitch - 2))
        for n, row in enumerate(rows)
    ]
    bottom = top + len(rows) * pitch
    for step in range(5):
        value = low + (high - low) * step / 4
        parts.append(_text(_LEFT + (value - low) * scale, bottom + 14, f"{value:,.4g}", "middle"))
    return parts, bottom


def _lines(data: list[dict[str, Any]], layout: dict[str, Any]) -> tuple[list[str], float]:
    """On logarithmic axes."""
    parts, top = _legend({x["name"]: COLOURS[n % len(COLOURS)] for n, x in enumerate(data)})
    xs, ys = ([v for trace in data for v in trace[axis] if v > 0] or [1] for axis in "xy")

    def share(value: float, every: list[float]) -> float:
        return log10(max(value, min(every)) / min(every)) / (log10(max(every) / min(every)) or 1)

    def place(x: float, y: float) -> tuple[float, float]:
        return _LEFT + share(x, xs) * (_WIDTH - _LEFT - 2 * _RIGHT), top + 220 * (1 - share(y, ys))

    for n, trace in enumerate(data):
        points = " ".join(
            "{:.1f},{:.1f}".format(*place(*at)) for at in zip(trace["x"], trace["y"], strict=True)
        )
        colour = COLOURS[n % len(COLOURS)]
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}"/>')
    parts += [_text(place(x, 0)[0], top + 238, f"{x:,g}", "middle") for x in (min(xs), max(xs))]
    parts += [
        _text(_LEFT - 6, place(0, y)[1] + 4, f"{y:,.4g} us", "end") for y in (min(ys), max(ys))
    ]
    return parts, top + 224


def still_chart(figure: Figure) -> str:
    """Empty for the kinds of chart that only a page draws."""
    data, layout = figure["data"], figure["layout"]
    kinds = {trace.get("type") or trace.get("mode") for trace in data}
    if kinds not in ({"bar"}, {"lines+markers"}):
        return ""
    parts, bottom = (_bars if kinds == {"bar"} else _lines)(data, layout)
    parts.append(
        _text((_LEFT + _WIDTH) / 2, bottom + 30, layout["xaxis"]["title"]["text"], "middle")
    )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {bottom + 38}" width="{_WIDTH}" font-family="sans-serif" '
        f'style="max-width: 100%; height: auto; background: white">{"".join(parts)}</svg>'
    )
