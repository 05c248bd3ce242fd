"""The chart of a diff."""

from __future__ import annotations

from ascendsim.configs.units import duration
from ascendsim.reports.summary.diff import Pair
from ascendsim.reports.views.html.figures import PART_COLOURS, ROWS, Figure, bars, escape, figure
from ascendsim.reports.views.terminal import BREAKDOWN_NAMES

_COLOURS = dict(zip(BREAKDOWN_NAMES.values(), PART_COLOURS, strict=True)) | {
    "start-up": "#cccccc",
    "starting blocks": "#555555",
    "transfers": PART_COLOURS[1],
}


def parts(pair: Pair) -> Figure:
    sides = {"before": pair.before, "after": pair.after}
    rows = [f"{name}<br><b>{duration(side.time_us)}</b>" for name, side in sides.items()]
    data = [
        bars(
            escape(x.name),
            rows,
            [x.before_us or 0, x.after_us or 0],
            _COLOURS.get(x.name, PART_COLOURS[0]),
            hovertemplate="%{x:.2f} us",
        )
        for x in pair.parts
    ]
    title = "time of the kernels (us)" if pair.clock == "step_us" else "time (us)"
    return figure(data, 214, {"title": title}, ROWS, barmode="stack")
