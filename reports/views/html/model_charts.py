"""The charts of a model's step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from ascendsim.configs.units import duration, size
from ascendsim.reports.summary.model import MEMORY_PARTS, Memory, Step
from ascendsim.reports.summary.plan import Choice, Estimate, Goal, ProductPlan
from ascendsim.reports.summary.records import Run
from ascendsim.reports.views.html.figures import COLOURS, ROWS, Figure, bars, escape, figure

_GIB = 1 << 30
_GREYS = "#999999", "#d0d0d0"
_BLOCK_COLOURS = [COLOURS[n] for n in (0, 4, 5, 3, 1, 2, 7)]
_SPLIT_COLOURS = dict(
    zip(("compute", "communication", "host", "bubble"), (*_BLOCK_COLOURS[:2], *_GREYS), strict=True)
)


def time_by_block(runs: Mapping[str, Run]) -> Figure:
    times_us = [{x.name: x.time_us for x in run.by_layer or run.by_op} for run in runs.values()]
    totals_us = sum(map(Counter, times_us), Counter[str]())
    shown = [name for name, _ in totals_us.most_common(len(_BLOCK_COLOURS))]
    parts_us = {name: [own.get(name, 0) for own in times_us] for name in shown}
    colours = dict(zip(shown, _BLOCK_COLOURS, strict=False))
    rest_us = {
        "other blocks": [sum(own[x] for x in own.keys() - shown) for own in times_us],
        "waiting": [max(0, (x.step_us or 0) - x.time_us) for x in runs.values()],
    }
    colours |= dict(zip(rest_us, _GREYS, strict=True))
    return _stacked(runs, parts_us | rest_us, colours)


def split(runs: Mapping[str, Run]) -> Figure:
    parts_us = {
        name: [getattr(run.split, f"{name}_us", 0) for run in runs.values()]
        for name in _SPLIT_COLOURS
    }
    return _stacked(runs, parts_us, _SPLIT_COLOURS)


def _stacked(
    runs: Mapping[str, Run], parts_us: Mapping[str, list[float]], colours: Mapping[str, str]
) -> Figure:
    rows = [
        f"{escape(name)}<br><b>{duration(run.step_us or run.time_us)}</b>"
        for name, run in runs.items()
    ]
    is_long = any((run.step_us or run.time_us) >= 1e6 for run in runs.values())
    unit, unit_us = ("s", 1e6) if is_long else ("ms", 1e3)
    hover = f"%{{x:.3f}} {unit}"
    data = [
        bars(escape(name), rows, [us / unit_us for us in own], colours[name], hovertemplate=hover)
        for name, own in parts_us.items()
        if any(own)
    ]
    return figure(data, 140 + 52 * len(rows), {"title": f"time ({unit})"}, ROWS, barmode="stack")


def memory_by_part(memories: Mapping[str, tuple[Memory, int]]) -> Figure:
    """Each comes with the size of its HBM."""
    rows = [f"{escape(name)}<br><b>{size(x.total_bytes)}</b>" for name, (x, _) in memories.items()]
    colours = *_BLOCK_COLOURS[: len(MEMORY_PARTS) - len(_GREYS)], *_GREYS
    data = [
        bars(title, rows, parts, colour, hovertemplate="%{x:.2f} GiB")
        for (key, title), colour in zip(MEMORY_PARTS.items(), colours, strict=True)
        if any(parts := [getattr(memory, key) / _GIB for memory, _ in memories.values()])
    ]
    marks = [
        {"type": "line", "x0": room / _GIB, "x1": room / _GIB, "y0": row - 0.48, "y1": row + 0.48}
        | {"line": {"color": "black", "width": 3}}
        for row, (_, room) in enumerate(memories.values())
    ]
    most = max(max(memory.total_bytes, room) for memory, room in memories.values()) / _GIB
    x = {"title": "memory (GiB)", "range": [0, 1.02 * most]}
    return figure(data, 110 + 52 * len(rows), x, ROWS, barmode="stack", shapes=marks)


def frontiers(plans: Mapping[str, ProductPlan], step: Step, goal: Goal) -> Figure:
    is_decode = step.kind == "decode"
    each_us = 1e3 * (1 + step.accepted)

    def drawn(name: str, points: Sequence[Choice | Estimate], **style: Any) -> dict[str, Any]:
        return {
            "type": "scatter", "name": escape(name), "legendgroup": escape(name),
            "x": [x.step_us / each_us for x in points],
            "y": [x.tokens_per_s_per_die for x in points],
            "text": [f"{x.layout}; batch {x.batch:,}" for x in points],
            "hovertemplate": "%{text}<br>%{x:,.1f} ms, %{y:,.0f} tokens/s a die",
        } | style  # fmt: skip

    data = []
    for (name, own), colour in zip(plans.items(), cycle(_BLOCK_COLOURS)):
        chosen = [x for x in (own.best, own.nearest, *own.runners_up) if x]
        marks = {"color": colour, "size": [16, *[10] * len(own.runners_up)], "opacity": 1}
        if chosen:
            data.append(
                drawn(name, own.frontier, mode="lines+markers", marker={"color": colour, "size": 5})
            )
            data.append(drawn(name, chosen, mode="markers", marker=marks, showlegend=False))
    targets = [
        {"type": "line", "x0": ms, "x1": ms, "y0": 0, "y1": 1, "yref": "paper"}
        | {"line": {"color": "black", "dash": "dash", "width": 1.5}}
        | {
            "label": {
                "text": "target",
                "textposition": "start",
                "textangle": 0,
                "xanchor": "right",
                "yanchor": "bottom",
            }
        }
        for ms in [goal.tpot_ms if is_decode else goal.ttft_ms]
        if ms
    ]
    x = {"title": f"time {'a token' if is_decode else 'of a step'} (ms)", "rangemode": "tozero"}
    y = {"title": "tokens a second and die", "rangemode": "tozero"}
    return figure(data, 460, x, y, shapes=targets)
