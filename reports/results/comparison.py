"""Products side by side, at one point or along a sweep."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import Any, Self

from ascendsim.configs.units import duration
from ascendsim.ops.ir.options import tile_text
from ascendsim.reports.results.report import Report
from ascendsim.reports.results.result import Result, Verdict
from ascendsim.reports.results.side_by_side import side_by_side_sections, side_by_side_text
from ascendsim.reports.views.html import charts
from ascendsim.reports.views.html.page import Section, headline
from ascendsim.reports.views.spreadsheet import Rows, run_rows
from ascendsim.reports.views.terminal import device_text, range_text
from ascendsim.reports.views.text import Table, field, printable, table
from ascendsim.simulator.schedule.timing import TIED_WITHIN


def refusal_text(verdict: Verdict) -> str:
    errors = [f for f in verdict.findings if f.level == "error"] or verdict.findings
    fits = f" The tile {tile_text(verdict.suggestion)} fits." if verdict.suggestion else ""
    return " ".join(finding.message for finding in errors) + fits


class Comparison(Report):
    """`results` and `refused` are keyed by the devices' names as they were given."""

    kind = "compare"

    def __init__(
        self, call: str, results: dict[str, Result], refused: dict[str, Verdict], notes: list[str]
    ) -> None:
        self._call, self._notes = call, notes
        self.results, self.refused = results, refused

    def _time_us(self, name: str) -> float:
        return self.results[name].time_us

    def _leaders(self) -> list[str]:
        """The fastest, and those that the model cannot tell from it."""
        least = min(map(self._time_us, self.results), default=0)
        return [name for name in self.results if self._time_us(name) <= least * (1 + TIED_WITHIN)]

    def _headline(self) -> str:
        if not self.results:
            return "Every device refuses this call"
        names = " and ".join(device_text(self.results[name]._run) for name in self._leaders())
        return f"Fastest: {names}, {duration(min(map(self._time_us, self.results)))}"

    def _table(self) -> Table:
        runs = [result._run for result in self.results.values()]
        least = min((run.time_us for run in runs), default=0)
        columns: dict[str, list[str]] = {
            "Device": list(map(device_text, runs)),
            "Time": [duration(run.time_us) for run in runs],
            "Ratio": [f"{run.time_us / least:.2f}x" for run in runs],
            "On cores": [duration(x.aicore_us) if x.cores.tasks else "" for x in runs],
            "Expect": [range_text(run.trust) or "extrapolated" for run in runs],
            "Bound": [run.bound for run in runs],
            "HBM": [f"{run.roofline.memory_share:.0%}" for run in runs],
            "Compute": [f"{run.roofline.compute_share:.0%}" for run in runs],
            "Tile": [tile_text(run.tile) if run.tile else "" for run in runs],
        }
        shown = {name: cells for name, cells in columns.items() if any(cells)}
        sides = "".join("l" if x in ("Device", "Expect", "Bound", "Tile") else "r" for x in shown)
        return tuple(shown), list(zip(*shown.values(), strict=True)), sides

    def __str__(self) -> str:
        lines = [printable(self._headline()), printable(self._call), ""]
        if self.results:
            lines += [table(*self._table()), ""]
        lines += [f"{text}\n" for text in self._details_text()]
        for verdict in self.refused.values():
            lines.append(
                field("Refused", f"{device_text(verdict._check)}: {refusal_text(verdict)}")
            )
        return "\n".join([*lines, *(field("Note", note) for note in self._notes)]).rstrip()

    def _sections(self) -> Iterator[Section]:
        refusals = (
            ("Refused", f"{device_text(v._check)}: {refusal_text(v)}")
            for v in self.refused.values()
        )
        yield headline(self._headline(), self._call, *refusals, *(("Note", n) for n in self._notes))
        if self.results:
            yield from self._details()

    def _details_text(self) -> list[str]:
        return side_by_side_text(self.results)

    def _details(self) -> Iterator[Section]:
        runs = {name: result._run for name, result in self.results.items()}
        yield Section("Side by side", figure=charts.breakdown(runs), table=self._table())
        yield from side_by_side_sections(self.results)
        if not any(run.is_on_links for run in runs.values()):
            caption = "Each device against its own peaks."
            yield Section("Roofline", caption, charts.roofline(runs), half=True)

    def _fields(self) -> dict[str, Any]:
        return {
            "call": self._call,
            "results": {name: result._brief() for name, result in self.results.items()},
            "refused": {name: verdict.to_dict() for name, verdict in self.refused.items()},
            "notes": self._notes,
        }

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        results = {name: Result._from_fields(x) for name, x in fields["results"].items()}
        refused = {name: Verdict._from_fields(x) for name, x in fields["refused"].items()}
        return cls(str(fields["call"]), results, refused, list(map(str, fields["notes"])))

    def _rows(self) -> Rows:
        refusals: list[dict[str, object]] = [
            {"Op Name": v._check.call, "device": v._check.device, "refused": refusal_text(v)}
            for v in self.refused.values()
        ]
        return [row for x in self.results.values() for row in run_rows(x._run)] + refusals


def _time_and_bound(result: Result) -> str:
    return f"{duration(result.time_us)} {result.bound:<8}"


class Sweep(Report):
    """A Comparison for each value of one size or device figure."""

    kind = "sweep"

    def __init__(self, over: str, points: dict[float, Comparison]) -> None:
        self.over, self.points = over, points

    def _devices(self) -> list[str]:
        return list(
            dict.fromkeys(n for c in self.points.values() for n in (*c.results, *c.refused))
        )

    def _crossovers(self) -> Iterator[str]:
        for pair in combinations(self._devices(), 2):
            leads = []  # Where one of the two is clearly the faster.
            for value, point in self.points.items():
                if set(pair) <= point.results.keys():
                    fast, slow = sorted(pair, key=lambda name: point.results[name].time_us)
                    if point.results[slow].time_us > point.results[fast].time_us * (
                        1 + TIED_WITHIN
                    ):
                        leads.append((value, fast))
            for (before, old), (after, new) in pairwise(leads):
                if old != new:
                    yield f"{new} overtakes {old} between {self.over} = {before:,} and {after:,}."

    def _remarks(self) -> list[str]:
        points = self.points.values()
        refusals = [f"{name}: {refusal_text(v)}" for c in points for name, v in c.refused.items()]
        return list(
            dict.fromkeys(
                [*self._crossovers(), *refusals[:4], *(n for c in points for n in c._notes)]
            )
        )

    def _table(self) -> Table:
        names = self._devices()
        rows: list[tuple[str, ...]] = [
            (
                f"{value:,}",
                *(_time_and_bound(c.results[n]) if n in c.results else "refused" for n in names),
                ", ".join(c._leaders()),
            )
            for value, c in self.points.items()
        ]
        return (self.over, *names, "Fastest"), rows, "r" * (1 + len(names)) + "l"

    def _headline(self) -> str:
        return f"Sweep of {self.over}, from {next(iter(self.points.values()))._call}"

    def __str__(self) -> str:
        notes = [field("Note", remark) for remark in self._remarks()]
        return "\n".join(
            [printable(self._headline()), "", table(*self._table()), "", *notes]
        ).rstrip()

    def _sections(self) -> Iterator[Section]:
        series = {
            name: {
                value: c.results[name].time_us
                for value, c in self.points.items()
                if name in c.results
            }
            for name in self._devices()
        }
        yield headline(self._headline(), "", *(("Note", remark) for remark in self._remarks()))
        yield Section("Time by device", figure=charts.lines(self.over, series), table=self._table())

    def _fields(self) -> dict[str, Any]:
        points = [{"value": value, **point._fields()} for value, point in self.points.items()]
        return {"over": self.over, "points": points}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        points = {point["value"] + 0: Comparison._from_fields(point) for point in fields["points"]}
        return cls(str(fields["over"]), points)

    def _rows(self) -> Rows:
        return [{self.over: value} | row for value, c in self.points.items() for row in c._rows()]
