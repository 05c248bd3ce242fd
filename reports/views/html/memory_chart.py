"""The memories as boxes and their traffic as arrows, in SVG. It is tall, so that a phone shows it.

It holds only numbers and the names below: those of a report choose an arrow, and are not drawn.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ascendsim.configs.units import size
from ascendsim.reports.summary.records import PathUse
from ascendsim.reports.summary.traffic import l2_hit_share
from ascendsim.reports.views.html.page import Section

Point = tuple[int, int]


class _Arrow(NamedTuple):
    points: tuple[Point, ...]
    label: Point


_WIDTH, _HEIGHT, _BOX_HEIGHT = 486, 470, 36
_BOXES = {  # Left, top and width.
    "HBM": (4, 2, 472), "L2": (4, 104, 472), "L1": (4, 210, 182), "UB": (300, 210, 176),
    "L0A": (4, 314, 86), "L0B": (100, 314, 86), "CUBE": (4, 374, 182), "L0C": (208, 374, 70),
    "VECTOR": (340, 374, 136),
}  # fmt: skip
_ARROWS = {
    ("HBM", "L2"): _Arrow(((116, 38), (116, 104)), (127, 59)),
    ("L2", "HBM"): _Arrow(((312, 104), (312, 38)), (323, 59)),
    ("L2", "L1"): _Arrow(((18, 140), (18, 210)), (29, 163)),
    ("L0C", "L2"): _Arrow(((216, 374), (216, 140)), (227, 163)),
    ("L2", "UB"): _Arrow(((312, 140), (312, 210)), (321, 163)),
    ("UB", "L2"): _Arrow(((402, 210), (402, 140)), (410, 163)),
    ("L1", "L0A"): _Arrow(((18, 246), (18, 314)), (29, 268)),
    ("L1", "L0B"): _Arrow(((114, 246), (114, 314)), (124, 268)),
    ("UB", "L1"): _Arrow(((300, 228), (186, 228)), (227, 248)),
    ("L0C", "UB"): _Arrow(((278, 392), (312, 392), (312, 246)), (323, 300)),
}
_NOT_ON_EVERY_CHIP = ("UB", "L1"), ("L0C", "UB")
_OPERAND_LINES = (
    ((47, 350), (47, 374)), ((143, 350), (143, 374)), ((186, 392), (208, 392)),
    ((430, 246), (430, 374)), ((450, 374), (450, 246)),
)  # fmt: skip
# For each fifth of the peak. They darken as they go, so that they read without colour too.
_HEAT = ("#8FBFE0", "#E9B949", "#E98A15", "#CC4117", "#7A0C2E")
_IDLE, _INK = "#d4d4d4", "#1c1c1c"


def _text(x: float, y: float, words: str, anchor: str = "start", colour: str = _INK) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def _line(points: Sequence[Point], colour: str, width: int) -> str:
    """With a head at its last point. Its last stretch runs along an axis."""
    *before, (x, y) = points
    dx, dy = ((a > b) - (a < b) for a, b in zip((x, y), before[-1], strict=True))
    long, wide = 6 + width, 3 + width
    neck_x, neck_y = x - dx * long, y - dy * long
    shaft = " ".join(f"{a},{b}" for a, b in (*before, (neck_x, neck_y)))
    ears = (f"{neck_x + side * dy},{neck_y + side * dx}" for side in (wide, -wide))
    return (
        f'<polyline points="{shaft}" fill="none" stroke="{colour}" stroke-width="{width}"/>'
        f'<polygon points="{x},{y} {" ".join(ears)}" fill="{colour}"/>'
    )


def _rate(gb_s: float) -> str:
    return f"{gb_s:,.{1 if gb_s < 10 else 0}f} GB/s"


def _arrow(arrow: _Arrow, path: PathUse) -> Iterator[str]:
    share = path.gb_s / path.peak_gb_s if path.peak_gb_s else 0
    fifth = sum(share >= n / len(_HEAT) for n in range(1, len(_HEAT)))
    yield _line(arrow.points, _HEAT[fifth], 4)
    x, y = arrow.label
    labels = f"<tspan font-weight='600'>{size(path.size_bytes)}</tspan>", _rate(path.gb_s)
    yield from (_text(x, y + 14 * n, words) for n, words in enumerate((*labels, f"{share:.0%}")))


def _box(name: str, remark: str, is_used: bool) -> Iterator[str]:
    x, y, width = _BOXES[name]
    is_unit = name in ("CUBE", "VECTOR")
    fill, edge = ("#e3f3ea" if is_unit else "#eef2f7", "#556") if is_used else ("#fafafa", _IDLE)
    yield (
        f'<rect x="{x}" y="{y}" width="{width}" height="{_BOX_HEIGHT}" rx="{4 + 12 * is_unit}" '
        f'fill="{fill}" stroke="{edge}"/>'
    )
    title = f"<tspan font-weight='600'>{name.title() if is_unit else name}</tspan>"
    words = f"{title}, {remark}" if remark and is_used else title
    yield _text(x + width / 2, y + 22, words, "middle", _INK if is_used else "#888")


def _scale() -> Iterator[str]:
    yield _text(140, 442, "Share of a path's peak", "end")
    for n, colour in enumerate(_HEAT):
        yield f'<rect x="{156 + 56 * n}" y="432" width="56" height="12" fill="{colour}"/>'
    yield from (_text(156 + 56 * n, 460, f"{20 * n}%", "middle") for n in range(len(_HEAT) + 1))


def _drawing(paths: Sequence[PathUse], busy_shares: Mapping[str, float]) -> str:
    by_ends = {(x.source, x.target): x for x in paths}
    busy = {unit: busy_shares.get(unit, 0) for unit in ("CUBE", "VECTOR")}
    remarks = {unit: f"busy {share:.0%}" for unit, share in busy.items() if share}
    used = {*remarks, *(end for ends in by_ends for end in ends)}
    if (hits := l2_hit_share(paths)) is not None:
        remarks["L2"] = f"{hits:.0%} of the bytes read are hits"
    of_hbm = [x.gb_s / x.peak_gb_s for ends, x in by_ends.items() if "HBM" in ends and x.peak_gb_s]
    remarks["HBM"] = f"{sum(of_hbm):.0%} of its peak, both ways together"
    parts = [_line(points, _IDLE, 1) for points in _OPERAND_LINES]
    for ends, arrow in _ARROWS.items():
        if ends in by_ends:
            parts += _arrow(arrow, by_ends[ends])
        elif ends not in _NOT_ON_EVERY_CHIP:
            parts.append(_line(arrow.points, _IDLE, 1))
    for name in _BOXES:
        parts += _box(name, remarks.get(name, ""), name in used)
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Traffic between memories" '
        f'font-family="system-ui, sans-serif" font-size="12" style="width: 100%; '
        f'max-width: 560px; background: white">{"".join([*parts, *_scale()])}</svg>'
    )


def memory_section(
    title: str, paths: Sequence[PathUse], busy_shares: Mapping[str, float]
) -> Iterator[Section]:
    """Nothing for a collective, or for a report of a release that did not count the paths."""
    others = [
        f"{size(x.size_bytes)} from {x.source} to {x.target}"
        for x in paths
        if (x.source, x.target) not in _ARROWS
    ]
    caption = "All cores' bytes, and their rate over the whole time."
    caption += f" Not drawn: {', '.join(others)}." * bool(others)
    if paths:
        yield Section(title, caption, drawing=_drawing(paths, busy_shares), half=True)
