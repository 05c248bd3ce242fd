"""The kernel launches of one script, on one device or several."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

from ascendsim.configs.units import duration
from ascendsim.reports.results.report import Report
from ascendsim.reports.results.result import DRAWN_SLICES, JSON_SLICES, Result
from ascendsim.reports.results.side_by_side import side_by_side_sections, side_by_side_text
from ascendsim.reports.views.chrome_trace import save_trace
from ascendsim.reports.views.html import charts
from ascendsim.reports.views.html.page import Section, headline
from ascendsim.reports.views.spreadsheet import Rows, run_rows
from ascendsim.reports.views.text import Table, cut, printable, table

IN_FULL = 3  # How many kernels, the costliest first, get a whole report.
_TRACED_LAUNCHES = 200


class ScriptRun(Report):
    kind = "kernel"

    def __init__(self, script: str, by_device: dict[str, list[Result]]) -> None:
        self._script, self._by_device = script, by_device
        self._first = next(iter(by_device.values()), [])

    def _costliest(self) -> list[Result]:
        """On the first device, one launch of each kernel."""
        totals, examples = dict[str, float](), dict[str, Result]()
        for result in self._first:
            call = examples.setdefault(result._run.call, result)._run.call
            totals[call] = totals.get(call, 0) + result.time_us
        return [examples[call] for call in sorted(totals, key=lambda call: -totals[call])[:IN_FULL]]

    def _on_each_device(self, launch: Result) -> dict[str, Result]:
        """Where autotune chose otherwise, the kernel has a call that the first device lacks."""
        calls = {x._run.call for x in self._first}
        found = {
            name: [x for x in results if x._run.call == launch._run.call]
            or [x for x in results if x.op == launch.op and x._run.call not in calls]
            for name, results in self._by_device.items()
        }
        return {name: results[0] for name, results in found.items() if results}

    def _totals(self) -> dict[str, float]:
        return {name: sum(r.time_us for r in results) for name, results in self._by_device.items()}

    def _headline(self) -> str:
        if not any(self._by_device.values()):
            return f"{self._script} launched no kernel. Does it need TILE_FWK_DEVICE_ID=0?"
        count = len(self._first)
        times = ", ".join(f"{duration(us)} on {name}" for name, us in self._totals().items() if us)
        return f"{self._script}: {count:,} launch{'es' * (count != 1)}, {times}"

    def _table(self) -> Table:
        counts = Counter[str]()
        for results in self._by_device.values():
            counts |= Counter(result._run.call for result in results)
        times = [Counter[str]() for _ in self._by_device]
        for total, results in zip(times, self._by_device.values(), strict=True):
            for result in results:
                total[result._run.call] += result.time_us  # type: ignore[assignment]
        rows: list[tuple[str, ...]] = [
            (
                cut(call, 120),
                f"{count:,}",
                *(duration(total[call]) if call in total else "-" for total in times),
            )
            for call, count in counts.items()
        ]
        return ("Kernel", "Launches", *self._by_device), rows, "lr" + "r" * len(times)

    def __str__(self) -> str:
        parts = [printable(self._headline())]
        for launch in self._costliest():
            parts += map(str, (results := self._on_each_device(launch)).values())
            parts += side_by_side_text(results) if len(results) > 1 else []
        if len(self._first) > 1 or len(self._by_device) > 1:
            parts.append(table(*self._table()))
        return "\n" + "\n\n".join(parts)

    def save_trace(self, path: str | os.PathLike[str]) -> list[str]:
        """The launches on the first device, one after another."""
        traced = self._first[:_TRACED_LAUNCHES]
        each = max(JSON_SLICES, 10 * DRAWN_SLICES // max(1, len(traced)))
        beyond = f"Launches after the first {_TRACED_LAUNCHES} are left out." * (
            len(self._first) > len(traced)
        )
        return save_trace(
            [(x._run, x._timeline(each), x._swimlane(each)) for x in traced], path, beyond
        )

    def _sections(self) -> Iterator[Section]:
        yield headline(self._headline())
        if len(self._by_device) > 1 or len(self._first) > 1:
            yield Section("Launches", table=self._table())
        for launch in self._costliest():
            if len(results := self._on_each_device(launch)) == 1:
                yield from launch._sections()
                continue
            runs = {name: result._run for name, result in results.items()}
            yield from (result._headline()._replace(half=True) for result in results.values())
            yield Section("Where the time goes", figure=charts.breakdown(runs))
            yield from side_by_side_sections(results)
            yield Section("Roofline", "Each device against its own peaks.", charts.roofline(runs))

    def _fields(self) -> dict[str, Any]:
        drawn = [x for launch in self._costliest() for x in self._on_each_device(launch).values()]
        launches = [
            (result.to_dict() if result in drawn else result._brief()) | {"asked_device": name}
            for name, results in self._by_device.items()
            for result in results
        ]
        return {"script": self._script, "totals_us": self._totals(), "launches": launches}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        by_device: dict[str, list[Result]] = {name: [] for name in fields["totals_us"]}
        for launch in fields["launches"]:
            by_device[launch["asked_device"]].append(Result._from_fields(launch))
        return cls(str(fields["script"]), by_device)

    def _rows(self) -> Rows:
        """A kernel's lines follow its first launch on each device."""
        rows, seen = list[dict[str, object]](), set[tuple[str, str]]()
        for name, results in self._by_device.items():
            for run in (result._run for result in results):
                rows += run_rows(run)[: 1 if (name, run.call) in seen else None]
                seen.add((name, run.call))
        return rows
