"""The report of a replay: predictions beside measurements."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Self

from ascendsim.configs.units import duration
from ascendsim.reports.results.counters import Counters, pipe_cells
from ascendsim.reports.results.report import Report, adapter, dump
from ascendsim.reports.results.scored import (
    DIAGONAL,
    ERRORS_BY,
    percentages,
    table_sections,
    text_of,
)
from ascendsim.reports.views.html import charts
from ascendsim.reports.views.html.page import Section, headline
from ascendsim.reports.views.spreadsheet import Rows
from ascendsim.reports.views.text import Table, cut
from ascendsim.simulator.measured.replay import Replayed, ReplayedRow
from ascendsim.simulator.measured.scores import Score, scores

_SLOWEST = "Furthest above what the chip could do"
_BY_PIPE, _BY_KERNEL = "Pipes against their counters", "The busiest pipes of the costliest kernels"
_CAPTIONS = {
    _BY_PIPE: "aic is a cube core and aiv a vector core. A time is that of the mean core.",
    _SLOWEST: "The roofline is the least that a call could take. The last column adds up what all "
    "its calls were measured to take beyond that.",
    "Assumed": "A profile records no attributes, so these stand in for them.",
}
_SHOWN = 10
_ALL_ROWS_UP_TO = 40


def _total(times: Iterable[float | None]) -> str:
    known = [us for us in times if us is not None]
    return duration(sum(known)) if known else "-"


def _error(row: ReplayedRow) -> str:
    if not row.predicted_us or not row.measured_us:
        return "-"
    return f"{round(100 * (row.predicted_us / row.measured_us - 1)):+}%"


def _without_empty_columns(
    header: tuple[str, ...], rows: list[tuple[str, ...]], align: str
) -> Table:
    kept = [at for at in range(len(header)) if any(row[at] != "-" for row in rows)]
    header, *rows = (tuple(row[at] for at in kept) for row in (header, *rows))
    return header, rows, "".join(align[at] for at in kept)


class Replay(Report):
    """`rows` are in the file's order."""

    kind = "replay"

    def __init__(self, replayed: Replayed) -> None:
        self._replayed, self.rows = replayed, replayed.rows
        self._counters = Counters(self.rows)

    @cached_property
    def _timed(self) -> list[tuple[ReplayedRow, float, float]]:
        return [
            (r, r.predicted_us, r.measured_us)
            for r in self.rows
            if r.predicted_us and r.measured_us
        ]

    def _scores(self, by: str) -> dict[str, Score]:
        return scores((getattr(row, by, "all"), a, b) for row, a, b in self._timed)

    def _covered(self) -> float | None:
        total_us = sum(row.measured_us or 0 for row in self.rows)
        return sum(measured for _, _, measured in self._timed) / total_us if total_us else None

    def _totals(self) -> dict[str, float]:
        """Over the rows that every device can run."""
        common = [
            row.by_device for row in self.rows if row.by_device and all(row.by_device.values())
        ]
        return {
            name: sum(times[name] or 0 for times in common)
            for name in (common[0] if common else ())
        }

    def _headline(self) -> str:
        predicted = sum(row.predicted_us is not None for row in self.rows)
        parts = [f"{predicted:,} of {len(self.rows):,} rows predicted"]
        if (covered := self._covered()) is not None:
            parts.append(f"covering {covered:.1%} of the measured time")
            if (core := self._replayed.core_time) and core.covered_share > covered + 0.01:
                parts[-1] += f" ({core.covered_share:.1%} of that on the AI cores)"
        if self._timed:
            parts.append("median error {}, p90 {}".format(*percentages(self._scores("all")["all"])))
        return ", ".join(parts)

    def _notes(self) -> tuple[str, ...]:
        notes, core = list(self._replayed.notes), self._replayed.core_time
        if core and core.weighted_error is not None:
            notes.append(
                f"{core.covered_share:.1%} of the {duration(core.measured_us)} on the AI cores is "
                f"predicted, with an error of {core.weighted_error:.1%} weighted by time."
            )
        notes += self._counters.notes()
        if any(whole.kept_us for whole in self._replayed.whole):
            notes.append(
                "What is not simulated keeps its measured time on every device. Durations are "
                "added, so any overlap of collectives with compute counts twice."
            )
        if self._replayed.whole and (
            unknown := sum(row.predicted_us is None and not row.measured_us for row in self.rows)
        ):
            notes.append(f"No total counts the rows with no prediction and no time: {unknown:,}.")
        if any(row.assumes for row in self.rows):
            notes.append("To replace an assumption that ends in (NAME), give --assume NAME=VALUE.")
        return tuple(notes)

    def _whole(self) -> Table:
        wholes = self._replayed.whole
        kinds = sorted({kind for whole in wholes for kind in whole.kept_us}, key=str.lower)
        rows: list[tuple[str, ...]] = [
            (
                x.device, duration(x.total_us),
                f"{wholes[0].total_us / x.total_us:.2f}x" if wholes[1:] and x.total_us else "-",
                duration(x.simulated_us), f"{x.simulated_share:.1%}",
                *(duration(x.kept_us.get(kind, 0)) for kind in kinds),
            )
            for x in wholes
        ]  # fmt: skip
        header = (
            "Device",
            "Total",
            "Speed-up",
            "Simulated",
            "Share",
            *(f"Kept: {kind}" for kind in kinds),
        )
        return _without_empty_columns(header, rows, "l" + "r" * (len(header) - 1))

    def _in_common(self) -> Table:
        """Only if the devices differ in what they can run, which skews their totals."""
        differ = any(
            any(x.values()) and not all(x.values()) for x in (r.by_device for r in self.rows)
        )
        totals = self._totals() if differ else {}
        first_us = next(iter(totals.values()), 0)
        rows: list[tuple[str, ...]] = [
            (n, duration(us), f"{first_us / us:.2f}x") for n, us in totals.items()
        ]
        return ("Device", "Time", "Speed-up"), rows, "lrr"

    def _each_row(self) -> Table:
        rows: list[tuple[str, ...]] = [
            (
                cut(r.id, 24), cut(r.call or r.op, 56), _total([r.predicted_us]),
                _total([r.measured_us]), _error(r),
            )
            for r in (self.rows if len(self.rows) <= _ALL_ROWS_UP_TO else ())
        ]  # fmt: skip
        return _without_empty_columns(
            ("Id", "Kernel", "Predicted", "Measured", "Error"), rows, "llrrr"
        )

    def _by_op(self) -> Table:
        """Of the rows that are predicted, the costliest first."""
        groups: dict[str, list[ReplayedRow]] = {}
        for row in self.rows:
            if row.predicted_us:
                groups.setdefault(row.op, []).append(row)
        errors, devices = self._scores("op"), list(self.rows[0].by_device if self.rows else ())
        rows: list[tuple[str, ...]] = []
        for op in sorted(groups, key=lambda op: -sum(r.predicted_us or 0 for r in groups[op])):
            own = groups[op]
            predicted = [_total(r.by_device[name] for r in own) for name in devices]
            rows.append((
                op, f"{len(own):,}", _total(r.measured_us for r in own),
                *(predicted or [_total(r.predicted_us for r in own)]),
                *(percentages(errors[op]) if op in errors else "--"),
            ))  # fmt: skip
        header = ("Op", "Rows", "Measured", *(devices or ["Predicted"]), "Median error", "p90")
        return _without_empty_columns(header, rows, "l" + "r" * (len(header) - 1))

    def _assumed(self) -> Iterator[tuple[str, ...]]:
        """Those on which the most time rests come first."""
        times: dict[tuple[str, str], list[float]] = {}
        for row in self.rows:
            for text in row.assumes if row.predicted_us else ():
                times.setdefault((row.op, text), []).append(row.predicted_us or 0)
        for (op, text), found in sorted(times.items(), key=lambda pair: -sum(pair[1])):
            yield op, f"{len(found):,}", duration(sum(found)), text

    def _slowest(self) -> Iterator[tuple[str, ...]]:
        """Equal kernels together, by the time that they spend above the roofline."""
        groups: dict[tuple[str, str, float], list[tuple[ReplayedRow, float, float]]] = {}
        for timed in (x for x in self._timed if x[0].floor_us is not None):
            groups.setdefault((timed[0].call, timed[0].device, timed[1]), []).append(timed)
        lost = {
            key: sum(us - (row.floor_us or 0) for row, _, us in found)
            for key, found in groups.items()
        }
        for key in sorted(lost, key=lambda key: -lost[key])[:_SHOWN]:
            (row, predicted, _), count = groups[key][0], len(groups[key])
            mean_us = sum(us for _, _, us in groups[key]) / count
            times = (mean_us, predicted, row.floor_us or 0, max(0, lost[key]))
            yield cut(row.call, 56), row.device, f"{count:,}", *map(duration, times)

    def _skipped(self) -> Table:
        groups: dict[tuple[str, ...], list[float | None]] = {}
        for row in self.rows:
            if row.skipped:
                key = cut(row.op, 32), row.kept_as, row.skipped.removeprefix(f"{row.op}: ")
                groups.setdefault(key, []).append(row.measured_us)
        keys = sorted(groups, key=lambda key: -sum(filter(None, groups[key])))
        if rest := keys[3 * _SHOWN :]:
            more = "", "", f"{len(rest):,} other reasons, which --report FILE.csv lists"
            groups[more] = [us for key in rest for us in groups[key]]
            keys[3 * _SHOWN :] = [more]
        rows: list[tuple[str, ...]] = [
            (key[0], f"{len(groups[key]):,}", _total(groups[key]), *key[1:]) for key in keys
        ]
        return _without_empty_columns(
            ("Op", "Rows", "Measured", "Kept as", "Reason"), rows, "lrrll"
        )

    def _tables(self) -> dict[str, Table]:
        tables: dict[str, Table] = {
            "The whole would take": self._whole(),
            "The rows that every device can run would take": self._in_common(),
            "Rows": self._each_row(),
            "By op": self._by_op(),
        }
        for title, (column, by) in ERRORS_BY.items():
            rows: list[tuple[str, ...]] = [
                (name, f"{s.rows:,}", *percentages(s)) for name, s in self._scores(by).items()
            ]
            if len(rows) > 1:  # A single row would repeat the headline.
                tables[title] = (column, "Rows", "Median", "p90"), rows, "lrrr"
        tables[_BY_PIPE], tables[_BY_KERNEL] = self._counters.by_pipe(), self._counters.by_kernel()
        header = ("Kernel", "Chip", "Calls", "Measured", "Predicted", "Roofline", "Lost in all")
        tables[_SLOWEST] = header, list(self._slowest()), "llrrrrr"
        tables["Assumed"] = ("Op", "Rows", "Predicted", "Assumption"), list(self._assumed()), "lrrl"
        tables["Skipped"] = self._skipped()
        return tables

    def __str__(self) -> str:
        hint = ("--report FILE.csv lists every row.",) * (len(self.rows) > _ALL_ROWS_UP_TO)
        return text_of(self._headline(), self._tables(), self._notes() + hint)

    def _sections(self) -> Iterator[Section]:
        yield headline(self._headline(), self._replayed.file, *(("Note", n) for n in self._notes()))
        if points := [
            (row.family, f"{row.id} {row.call}", real, ours) for row, ours, real in self._timed
        ]:
            yield Section(
                "Predicted against measured", DIAGONAL, charts.predicted_against_measured(points)
            )
        yield from table_sections(self._tables(), _CAPTIONS)

    def _fields(self) -> dict[str, Any]:
        errors = {
            by: {n: dump(s) for n, s in self._scores(by).items()}
            for by in ("all", "device", "family", "op")
        }
        errors["pipe"] = {name: dump(x) for name, x in self._counters.scores().items()}
        summary = {"covered_share": self._covered(), "errors": errors, "totals_us": self._totals()}
        return summary | dump(self._replayed)

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(adapter(Replayed).validate_python(fields))

    def _rows(self) -> Rows:
        rows: list[dict[str, object]] = [
            {
                "Op Name": row.id,
                "OP Type": row.op,
                "Task Duration(us)": row.measured_us,
                "predicted_us": row.predicted_us,
                "roofline_us": row.floor_us,
                "device": row.device,
                "bound": row.bound,
                "call": row.call,
                "skipped": row.skipped,
                **{f"{name}_us": us for name, us in row.by_device.items()},
            }
            for row in self.rows
        ]
        for cells, row in zip(rows, self.rows, strict=True) if self._replayed.whole else ():
            cells |= {"kept_as": row.kept_as, "assumes": "; ".join(row.assumes)}
            # Each of these columns adds up to its device's total.
            for name in (whole.device for whole in self._replayed.whole):
                predicted_us = row.by_device.get(name, row.predicted_us)
                cells[f"{name}_whole_us"] = predicted_us or row.measured_us
        if any(row.pipes_us for row in self.rows):
            for cells, row in zip(rows, self.rows, strict=True):
                cells |= {"form": row.form, **pipe_cells(row)}
        return rows
