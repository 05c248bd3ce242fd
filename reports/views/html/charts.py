"""Charts of a run, a search or a fit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import log10
from typing import Any

from ascendsim.configs.units import duration, size
from ascendsim.reports.summary.records import MemoryUse, Run
from ascendsim.reports.views.html.figures import (
    COLOURS,
    PART_COLOURS,
    ROWS,
    Figure,
    bars,
    escape,
    figure,
    pipe_colour,
)
from ascendsim.reports.views.terminal import breakdown_names, time_parts
from ascendsim.simulator.search.next_step import TileMap

_ONE_TWO_FIVE = [digit * 10**power for power in range(9) for digit in (1, 2, 5)]


_START_UP_COLOUR = "#d5d8dc"


def breakdown(runs: Mapping[str, Run]) -> Figure:
    rows = [f"{escape(name)}<br><b>{duration(run.time_us)}</b>" for name, run in runs.items()]
    names = breakdown_names(runs.values())
    parts = {
        name: [getattr(run.breakdown, key) for run in runs.values()] for key, name in names.items()
    }
    colours = list(PART_COLOURS)
    if all(run.cores.tasks for run in runs.values()):
        each = list(map(time_parts, runs.values()))
        parts = {name: [x[name] for x in each] for name in each[0]}
        colours.insert(0, _START_UP_COLOUR)
    data = [
        bars(
            name,
            rows,
            times,
            colour,
            hovertemplate="%{x:.2f} us",
        )
        for (name, times), colour in zip(parts.items(), colours, strict=False)
    ]
    return figure(data, 110 + 52 * len(rows), {"title": "time (us)"}, ROWS, barmode="stack")


def pipes(run: Run) -> Figure:
    used = {name: 100 * use.utilization for name, use in run.pipes.items() if use.busy_us}
    data = [
        bars(
            name,
            [escape(name)],
            [share],
            pipe_colour(name),
            text=[f"{share:.0f}%"],
            textposition="outside",
            cliponaxis=False,
            showlegend=False,
            hoverinfo="skip",
        )
        for name, share in used.items()
    ]
    return figure(
        data, 300, {"title": "busy (% of the time)", "range": [0, 100]}, ROWS, barmode="overlay"
    )


def buffers(memory: Mapping[str, MemoryUse]) -> Figure:
    data, top = [], 100.0
    used = {name: use for name, use in memory.items() if use.peak_bytes}
    for name, use in used.items():
        row, percent = (
            f"{escape(name)}<br>{size(use.peak_bytes)} of {size(use.capacity_bytes)}",
            100 / use.capacity_bytes,
        )
        data.append(bars("", [row], [100], "#eeeeee", hoverinfo="skip"))
        top = max(top, use.peak_bytes * percent)
        for number, buffer in enumerate(use.buffers):
            count, text = len(buffer.addresses), f"{escape(buffer.name)}: {size(buffer.size_bytes)}"
            marker = {
                "color": COLOURS[number % len(COLOURS)],
                "line": {"color": "white", "width": 1.5},
            }
            data.append(
                bars(
                    "",
                    [row] * count,
                    [buffer.size_bytes * percent] * count,
                    "",
                    marker=marker,
                    base=[address * percent for address in buffer.addresses],
                    text=[text] * count,
                    hovertext=[f"{text} at {address:#x}" for address in buffer.addresses],
                    hoverinfo="text",
                    textposition="inside",
                    insidetextanchor="middle",
                    textangle=0,
                )
            )
    limit = {
        "type": "line",
        "x0": 100,
        "x1": 100,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"dash": "dash", "width": 2},
    }
    x = {"title": "address (% of capacity)", "range": [0, top * 1.01]}
    return figure(
        data,
        100 + 52 * len(used),
        x,
        ROWS,
        barmode="overlay",
        showlegend=False,
        shapes=[limit],
        uniformtext={"minsize": 11, "mode": "hide"},
    )


def roofline(runs: Mapping[str, Run]) -> Figure:
    """Each device is scaled to its own peaks, so that one roof serves them all."""
    names: dict[tuple[float, float], list[str]] = {}  # Equal points would hide one another.
    for name, run in runs.items():
        if (roof := run.roofline).compute_us:
            intensity = min(1e3, roof.compute_us / max(roof.memory_us, 1e-12))
            names.setdefault((intensity, 100 * roof.compute_share), []).append(name)
    points = {", ".join(alike): point for point, alike in names.items()}
    low = min([0.05, *(x / 2 for x, _ in points.values())])
    high = max([20, *(2 * x for x, _ in points.values())])
    data = [
        {
            "x": [low, 1, high],
            "y": [100 * low, 100, 100],
            "mode": "lines",
            "name": "roof",
            "line": {"color": "#444"},
        }
    ]
    for colour, (name, (x, y)) in zip(COLOURS * len(points), points.items(), strict=False):
        data.append(
            {
                "x": [x],
                "y": [y],
                "mode": "markers",
                "name": escape(name),
                "marker": {"size": 13, "color": colour},
            }
        )
    x_axis = {"title": "arithmetic per HBM byte (1 = the ridge)", "type": "log", "dtick": 1}
    return figure(data, 300, x_axis, {"title": "% of compute peak", "type": "log", "dtick": 1})


def heat_map(grid: TileMap) -> Figure:
    rows, columns = (
        sorted({getattr(cell, side) for cell in grid.cells}) for side in ("row", "column")
    )
    cells = {(cell.row, cell.column): cell for cell in grid.cells}
    best = min((cell.time_us for cell in grid.cells if cell.time_us), default=1.0)
    table = [[cells[row, column] for column in columns] for row in rows]
    common = {
        "type": "heatmap",
        "x": list(map(str, columns)),
        "y": list(map(str, rows)),
        "xgap": 2,
        "ygap": 2,
        "hoverongaps": False,
        "texttemplate": "%{text}",
        "textfont": {"size": 11},
    }
    legal = {
        "z": [[c.time_us and log10(c.time_us / best) for c in row] for row in table],
        "text": [
            [
                f"{c.time_us:,.{(c.time_us < 1000) + (c.time_us < 10)}f}" if c.time_us else ""
                for c in row
            ]
            for row in table
        ],
        "colorscale": [[0, "#009E73"], [0.1, "#B7E0A8"], [0.35, "#F6E8A6"], [1, "#D55E00"]],
        "zmin": 0,
        "zmax": log10(4),
        "colorbar": {
            "tickvals": [0, log10(2), log10(4)],
            "ticktext": ["best", "2x", "4x or more"],
            "thickness": 12,
        },
        "hovertemplate": "%{y}, %{x}: %{text} us<extra></extra>",
    }
    illegal = {
        "z": [[None if c.time_us else 0 for c in row] for row in table],
        "text": [[escape(c.cause).replace("_", "<br>") for c in row] for row in table],
        "colorscale": [[0, "#e4e4e4"], [1, "#e4e4e4"]],
        "showscale": False,
        "hovertemplate": "%{y}, %{x}: %{text}<extra></extra>",
    }
    x, y = (
        {"title": escape(name), "type": "category", "showgrid": False}
        for name in (grid.column_name, grid.row_name)
    )
    return figure(
        [common | legal, common | illegal], 110 + 38 * len(rows), x, y, 180 + 56 * len(columns)
    )


def lines(over: str, series: Mapping[str, Mapping[float, float]]) -> Figure:
    dashes = ("solid", "dot", "solid", "dash")  # Equal products lie on top of each other.
    data = [
        {
            "x": list(points),
            "y": list(points.values()),
            "name": escape(name),
            "mode": "lines+markers",
            "line": {"dash": dashes[n % 4]},
        }
        for n, (name, points) in enumerate(series.items())
    ]
    values = sorted({value for points in series.values() for value in points})
    ticks = {"tickvals": values, "tickformat": ",~g"} if len(values) <= 16 else {}
    return figure(
        data,
        420,
        {"title": escape(over), "type": "log"} | ticks,
        {"title": "time (us)", "type": "log", "tickvals": _ONE_TWO_FIVE, "tickformat": ",~f"},
    )


def predicted_against_measured(points: Iterable[tuple[str, str, float, float]]) -> Figure:
    """From (group, name, measured, predicted). Equal points are drawn once."""
    groups: dict[str, dict[tuple[str, float, float], None]] = {}
    for group, name, measured, predicted in points:
        groups.setdefault(group, {})[name, float(f"{measured:.3g}"), predicted] = None
    times = [time for found in groups.values() for _, *pair in found for time in pair] or [1.0]
    ends = [min(times) / 1.5, max(times) * 1.5]
    data: list[dict[str, Any]] = [
        {
            "x": ends,
            "y": [factor * end for end in ends],
            "mode": "lines",
            "showlegend": False,
            "hoverinfo": "skip",
            "line": {"color": "#888", "width": 1, "dash": "solid" if factor == 1 else "dot"},
        }
        for factor in (1, 0.5, 1.5)
    ]
    for number, (group, found) in enumerate(sorted(groups.items())):
        names, xs, ys = zip(*list(found)[:5000], strict=True)
        marker = {"size": 7, "opacity": 0.75, "color": COLOURS[(0, 2, 5, 4, 3, 1)[number % 6]]}
        marker["symbol"] = number // 6  # Groups outnumber the colours.
        data.append(
            {
                "x": xs,
                "y": ys,
                "hovertext": list(map(escape, names)),
                "name": escape(group),
                "mode": "markers",
                "marker": marker,
            }
        )
    x, y = (
        {"title": f"{name} (us)", "type": "log", "dtick": 1} for name in ("measured", "predicted")
    )
    return figure(data, 560, x, y)
