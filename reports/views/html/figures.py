"""What all charts share. They are Plotly's, which reads markup, so users' text is escaped."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape as _escape
from typing import Any

from ascendsim.ops.ir.program import DISPATCH, SCALAR
from ascendsim.reports.views.text import printable
from ascendsim.simulator.schedule.totals import PIPES

Figure = dict[str, Any]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#56B4E9", "#D55E00", "#CC79A7", "#E69F00", "#009E73", "#777777", "#B8A800")
PART_COLOURS = ("#999999", "#009E73", "#E69F00", "#0072B2", "#56B4E9", "#CC79A7")
ROWS = {"type": "category", "autorange": "reversed", "ticklabelstandoff": 8}


def escape(text: object) -> str:
    return _escape(printable(text), quote=False)


def figure(
    data: list[dict[str, Any]],
    height: int,
    x: dict[str, Any],
    y: dict[str, Any],
    least_width_px: int = 0,
    **layout: Any,
) -> Figure:
    """In a window that is narrower than `least_width_px`, it scrolls sideways."""

    def axis(given: dict[str, Any]) -> dict[str, Any]:
        title = {"text": given.get("title", ""), "standoff": 8}
        return (
            {"automargin": True, "gridcolor": "#e8e8e8", "zeroline": False}
            | given
            | {"title": title}
        )

    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"}
    frame = {
        "height": height,
        "xaxis": axis(x),
        "yaxis": axis(y),
        "legend": legend | {"maxheight": 1000},  # The page makes room for all of it.
        "meta": {"least_width_px": least_width_px},
        **dict.fromkeys(("paper_bgcolor", "plot_bgcolor"), "rgba(0, 0, 0, 0)"),
        "colorway": COLOURS,
        "modebar": {"orientation": "v"},  # Across the top, it would hide the legend.
        "margin": {"l": 10, "r": 36, "t": 36, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 13},
    }
    return {"data": data, "layout": frame | layout}


def bars(
    name: str, rows: Sequence[str], lengths: Sequence[float], colour: str, **more: Any
) -> dict[str, Any]:
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "y": rows,
        "x": lengths,
        "marker": {"color": colour},
    } | more


def pipe_colour(pipe: str) -> str:
    return dict(zip((*PIPES, DISPATCH, SCALAR), COLOURS, strict=True)).get(pipe, COLOURS[0])
