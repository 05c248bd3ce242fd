"""The public Diff."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from ascendsim.configs.units import duration
from ascendsim.reports.results.report import Report, adapter, dump
from ascendsim.reports.summary.diff import Difference, Pair
from ascendsim.reports.views.diff_tables import pair_rows, pair_tables, pairs_table, share_text
from ascendsim.reports.views.html import diff_charts
from ascendsim.reports.views.html.memory_chart import memory_section
from ascendsim.reports.views.html.page import Section, headline
from ascendsim.reports.views.spreadsheet import Rows
from ascendsim.reports.views.text import field, printable, table

_ROUNDING = 1e-9  # Sums of floats differ by this much between two versions of Python.
_PAIRS_DRAWN, _NOTES_SHOWN, _ROWS_PRINTED, _ROWS_DRAWN = 4, 8, 12, 60


def _in_words(pair: Pair) -> str:
    what = "a step of " * (pair.clock == "step_us") + duration(pair.before_us)
    if abs(pair.slowdown) <= _ROUNDING:
        return f"No change: {what}"
    way = "slower" if pair.slowdown > 0 else "less"
    return f"{what[0].upper()}{what[1:]} becomes {duration(pair.after_us)}: " + (
        f"{share_text(abs(pair.slowdown))} {way}"
    )


class Diff(Report):
    """`slowdown` is the worst of `pairs`, as a share. `ok` is false if it is past `fail_over`,
    or if that was given and a device now refuses what it ran before."""

    kind = "diff"

    def __init__(self, difference: Difference) -> None:
        self._difference, self.pairs = difference, difference.pairs
        self.slowdown: float = max((pair.slowdown for pair in self.pairs), default=0)
        limit = difference.fail_over
        self.ok: bool = limit is None or (
            self.slowdown <= limit + _ROUNDING and not difference.lost
        )

    def __bool__(self) -> bool:
        return self.ok

    def _ranked(self) -> list[Pair]:
        """Slowdowns come first, the worst at their head, and then the largest gains."""
        return sorted(self.pairs, key=lambda x: (x.slowdown <= _ROUNDING, -abs(x.slowdown)))

    def _headline(self) -> str:
        if not self.pairs:
            return "FAILED. " * (not self.ok) + "What ran before is now refused"
        pair = self._ranked()[0]
        is_one_of_many = len(self.pairs) > 1 and abs(pair.slowdown) > _ROUNDING
        return "FAILED. " * (not self.ok) + _in_words(pair) + f" on {pair.name}" * is_one_of_many

    def _sides(self, pair: Pair) -> Iterator[tuple[str, str]]:
        own = self._difference
        for name, file, side in (
            ("Before", own.before_file, pair.before),
            ("After", own.after_file, pair.after),
        ):
            others = side.launches - 1
            more = f", and {others:,} more launch{'es' * (others > 1)}" * bool(others)
            yield name, f"{f'{file}: ' * bool(file)}{side.call}{more}; bound by {side.bound}"
        if own.fail_over is not None:
            past = sum(x.slowdown > own.fail_over + _ROUNDING for x in self.pairs)
            outcome = "exceeded" if past else "not exceeded"
            count = f" in {past:,} of {len(self.pairs):,}" * bool(past and self.pairs[1:])
            yield "Limit", f"a slowdown of {100 * own.fail_over:g}%, {outcome}{count}"

    def _facts(self) -> Iterator[tuple[str, str]]:
        own = self._difference
        yield from self._sides(self._ranked()[0]) if self.pairs else ()
        if own.lost:
            yield "Refused", f"Timed before, and no longer: {'; '.join(own.lost)}."
        yield from (("Note", note) for note in own.notes[:_NOTES_SHOWN])
        if more_notes := len(own.notes[_NOTES_SHOWN:]):
            yield "Note", f"--json has {more_notes:,} more of these."

    def __str__(self) -> str:
        parts = [printable(self._headline()), "\n".join(field(*fact) for fact in self._facts())]
        if not self.pairs:
            return "\n\n".join(parts)
        pair = self._ranked()[0]
        if len(self.pairs) > 1:
            parts.append(table(*pairs_table(self.pairs)))
            parts.append(printable(f"On {pair.name}; --report FILE.csv has the others too:"))
        parts += (table(*grid) for grid in pair_tables(pair, _ROWS_PRINTED).values())
        return "\n\n".join(parts)

    def _sections(self) -> Iterator[Section]:
        yield headline(self._headline(), "", *self._facts())
        if len(self.pairs) <= 1:
            yield from (x for pair in self.pairs for x in _pair_sections(pair, ""))
            return
        caption = f"The {_PAIRS_DRAWN} that matter most follow." * (len(self.pairs) > _PAIRS_DRAWN)
        yield Section("Side by side", caption, table=pairs_table(self.pairs))
        for pair in self._ranked()[:_PAIRS_DRAWN]:
            yield from _pair_sections(pair, f" on {pair.name}")

    def _fields(self) -> dict[str, Any]:
        return {"ok": self.ok, "slowdown": self.slowdown, **dump(self._difference)}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(adapter(Difference).validate_python(fields))

    def _rows(self) -> Rows:
        lost: Rows = [{"device": name, "by": "refused"} for name in self._difference.lost]
        return [*(row for pair in self.pairs for row in pair_rows(pair)), *lost]


def _pair_sections(pair: Pair, suffix: str) -> Iterator[Section]:
    """`suffix` ends each title."""
    tables = pair_tables(pair, _ROWS_DRAWN)
    yield Section(f"Time{suffix}", figure=diff_charts.parts(pair), table=tables.pop("Time"))
    traffic = tables.pop("Traffic", None)
    for title, grid in tables.items():
        yield Section(f"{title}{suffix}", table=grid, half=len(grid[0]) <= 5)
    if traffic:
        yield Section(f"Traffic{suffix}", table=traffic)
    busy_us = {
        "before": {x.name: x.before_us or 0 for x in pair.pipes},
        "after": {x.name: x.after_us or 0 for x in pair.pipes},
    }
    for name, side in (("before", pair.before), ("after", pair.after)):
        shares = {pipe: us / side.time_us for pipe, us in busy_us[name].items()}
        yield from memory_section(f"Memory traffic {name}{suffix}", side.paths, shares)
