"""Charts of what each core does over time."""

from __future__ import annotations

from ascendsim.reports.views.chrome_trace import core_name, lane_name
from ascendsim.reports.views.html.figures import (
    COLOURS,
    ROWS,
    Figure,
    bars,
    escape,
    figure,
    pipe_colour,
)
from ascendsim.simulator.schedule.totals import PIPES
from ascendsim.simulator.schedule.tracks import Timeline

_LINE_COLOURS = (*(COLOURS[n] for n in (0, 4, 5, 3, 1, 2, 7, 6)), "#332288", "#882255", "#99DDCC")
_MOST_TRACKS = 48


def timeline(line: Timeline, time_us: float) -> Figure:
    order = {pipe: place for place, pipe in enumerate(PIPES)}
    tracks = sorted(line.tracks, key=lambda t: (t.unit, t.core, t.helper, order.get(t.pipe, 0)))
    by_unit = [
        [track for track in tracks if track.unit == unit] for unit in ("cube", "vector", "links")
    ]
    tracks = [track for own in by_unit for track in own[: _MOST_TRACKS // sum(map(bool, by_unit))]]
    data, named, rows = [], set(), []
    for track in tracks:
        others = f" (+{max(track.cores) - 1} alike)" if max(track.cores) > 1 else ""
        rows.append(escape(f"{core_name(track)}{others}  {track.pipe}"))
        hover = [
            escape(f"{x.name} {x.tile} {x.source}") for x in (line.labels[n] for n in track.label)
        ]
        marker = {
            "color": pipe_colour(track.pipe),
            "line": {"color": "white", "width": 0.6 * (len(hover) < 200)},
        }
        data.append(
            bars(
                escape(track.pipe),
                rows[-1:] * len(hover),
                track.duration_us,
                "",
                marker=marker,
                base=track.start_us,
                hovertext=hover,
                hoverinfo="text+x",
                legendgroup=track.pipe,
                showlegend=track.pipe not in named,
            )
        )
        named.add(track.pipe)
    # A runtime's start-up can be far longer than the tasks that are drawn.
    first_us = min((start for track in tracks for start in track.start_us), default=0)
    x = {"title": "time (us)", "range": [first_us, _first_stretch_us(line, time_us)]}
    return figure(
        data,
        120 + 24 * len(rows),
        x,
        ROWS | {"fixedrange": True, "dtick": 1},
        least_width_px=720,
        barmode="overlay",
        bargap=0.2,
    )


def swimlane(lanes: Timeline) -> Figure:
    """A row for each core and a colour for each line, as PyPTO draws its tasks."""
    tracks = sorted(lanes.tracks, key=lambda track: (track.unit, track.core))
    slices: list[list[tuple[str, float, float]]] = [[] for _ in lanes.labels]
    for track in tracks:
        for number, *span in zip(track.label, track.start_us, track.duration_us, strict=True):
            slices[number].append((lane_name(track), span[0], span[1]))
    data = []
    for number, (label, own) in enumerate(zip(lanes.labels, slices, strict=True)):
        rows, starts, lengths = zip(*own, strict=True)
        edge = {"color": "white", "width": 0.4}
        marker = {"color": _LINE_COLOURS[number % len(_LINE_COLOURS)], "line": edge}
        hover = "%{y}, from %{base:.2f} us"
        data.append(
            bars(
                escape(label.name),
                rows,
                lengths,
                "",
                base=starts,
                marker=marker,
                hovertemplate=hover,
            )
        )
    every = [x for own in slices for x in own]
    x = {"title": "time (us)", "range": [min(x[1] for x in every), max(x[1] + x[2] for x in every)]}
    order = {"categoryorder": "array", "categoryarray": list(map(lane_name, tracks))}
    y = ROWS | order | {"tickfont": {"size": 9}, "dtick": 1, "fixedrange": True, "showgrid": False}
    return figure(
        data, 120 + 11 * len(tracks), x, y, barmode="overlay", bargap=0.12, showlegend=True
    )


def _first_stretch_us(line: Timeline, time_us: float) -> float:
    """Where the slices stop for long: the view opens on what was simulated, not on a gap."""
    spans = sorted(
        (s, s + d) for t in line.tracks for s, d in zip(t.start_us, t.duration_us, strict=True)
    )
    first, reached = spans[0] if spans else (0, time_us)
    for start, end in [*spans, (time_us, time_us)]:
        if line.left_out and start - reached > max(reached - first, first / 4):
            return reached + 0.05 * (reached - first)
        reached = max(reached, end)
    return time_us
