"""The tables of a diff, and its rows in a spreadsheet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ascendsim.configs.units import duration, size
from ascendsim.reports.summary.diff import LineChange, Pair, TimeChange
from ascendsim.reports.views.text import Table, cut

_COLUMNS = "Before", "After", "Change", ""


def share_text(share: float) -> str:
    """A small share keeps its first digit, so that a change never reads as none."""
    return f"{share:,.1%}" if share >= 0.001 else f"{share:.4%}".rstrip("%0") + "%"


def _cells(
    before: float | None, after: float | None, shown: Callable[[float], str]
) -> tuple[str, ...]:
    both = tuple("-" if amount is None else shown(amount) for amount in (before, after))
    change = (after or 0) - (before or 0)
    if shown(abs(change)) == shown(0):
        return *both, "", ""
    sign = "+" if change > 0 else "-"
    if before is None or after is None:
        share = "new" if before is None else "gone"
    else:
        share = sign + share_text(abs(change) / before) if before else ""
    return *both, sign + shown(abs(change)), share


def _with_others(changes: Sequence[TimeChange], most: int) -> list[TimeChange]:
    """Those that are not shown are added up, so that the table makes the whole."""
    if len(changes) <= most + 1:
        return list(changes)
    rest = changes[most:]
    sums_us = sum(x.before_us or 0 for x in rest), sum(x.after_us or 0 for x in rest)
    return [*changes[:most], TimeChange(f"({len(rest):,} others)", *sums_us)]


def _time_table(column: str, changes: Sequence[TimeChange], most: int) -> Table:
    rows = [
        (x.name, *_cells(x.before_us, x.after_us, duration)) for x in _with_others(changes, most)
    ]
    return (column, *_COLUMNS), rows, "lrrrr"


def _place(line: LineChange) -> str:
    old, new = line.before_source, line.after_source
    if not (old and new) or old == new:
        return old or new
    return f"{old} -> {new.replace(old.partition(':')[0] + ':', '')}"


def _line_table(lines: Sequence[LineChange], most: int) -> Table:
    rows: list[tuple[str, ...]] = []
    for x in _with_others(lines, most):
        place, text = (_place(x), cut(x.name, 70)) if isinstance(x, LineChange) else (x.name, "")
        rows.append((place, *_cells(x.before_us, x.after_us, duration), text))
    return ("Line", *_COLUMNS, "Source"), rows, "lrrrrl"


def _traffic_table(pair: Pair) -> Table:
    rows = [(x.name, *_cells(x.before_bytes, x.after_bytes, size)) for x in pair.traffic]
    before, after = pair.before.l2_hit_share, pair.after.l2_hit_share
    if before is not None and after is not None:
        rows.append(("L2 hit rate", f"{before:.0%}", f"{after:.0%}", "", ""))
    return ("Traffic", *_COLUMNS), rows, "lrrrr"


def pair_tables(pair: Pair, most: int) -> dict[str, Table]:
    """By title, and only those with rows. `most` cuts the ones that can be long."""
    tables = {
        "Time": _time_table("Time", pair.times, len(pair.times)),
        "Time by source line": _line_table(pair.lines, most),
        "Time by kernel": _time_table("Kernel", pair.by_kernel, most),
        "Time by op": _time_table("Op", pair.by_op, most),
        "Time by layer": _time_table("Layer", pair.by_layer, most),
        "Where the time goes": _time_table("Part", pair.parts, len(pair.parts)),
        "Pipes": _time_table("Pipe, busy", pair.pipes, len(pair.pipes)),
        "Traffic": _traffic_table(pair),
    }
    return {title: grid for title, grid in tables.items() if grid[1] or title == "Time"}


def pairs_table(pairs: Sequence[Pair]) -> Table:
    rows = [
        (
            x.name,
            *_cells(x.before_us, x.after_us, duration),
            " -> ".join(dict.fromkeys([x.before.bound, x.after.bound])),
        )
        for x in pairs
    ]
    return ("Device", *_COLUMNS, "Bound"), rows, "lrrrrl"


def pair_rows(pair: Pair) -> Iterator[dict[str, object]]:
    times = {
        "time": pair.times, "line": pair.lines, "kernel": pair.by_kernel, "op": pair.by_op,
        "layer": pair.by_layer, "part": pair.parts, "pipe": pair.pipes,
    }  # fmt: skip
    for by, changes in times.items():
        for x in changes:
            change_us = (x.after_us or 0) - (x.before_us or 0)
            yield {"device": pair.name, "by": by, **vars(x), "change_us": change_us}
    for moved in pair.traffic:
        change_bytes = moved.after_bytes - moved.before_bytes
        yield {"device": pair.name, "by": "traffic", **vars(moved), "change_bytes": change_bytes}
