"""The kernel launches of one script, on one device or several."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

from ascendsim.reports.html import charts
from ascendsim.reports.html.page import Section, headline
from ascendsim.reports.report import Report
from ascendsim.reports.result import DRAWN_SLICES, JSON_SLICES, Result
from ascendsim.reports.spreadsheet import Rows, run_row
from ascendsim.reports.text import Table, duration, printable, table
from ascendsim.reports.trace import save_trace

IN_FULL = 3  # How many kernels, the costliest first, get a whole report.
_TRACED_LAUNCHES = 200


class Launches(Report):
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
                call[:90],
                f"{count:,}",
                *(duration(total[call]) if call in total else "-" for total in times),
            )
            for call, count in counts.items()
        ]
        return ("Kernel", "Launches", *self._by_device), rows, "lr" + "r" * len(times)

    def __str__(self) -> str:
        parts = [printable(self._headline()), *map(str, self._costliest())]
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
            [(result._run, result._timeline(each)) for result in traced], path, beyond
        )

    def _sections(self) -> Iterator[Section]:
        yield headline(self._headline())
        if len(self._by_device) > 1 or len(self._first) > 1:
            firsts = {name: results[0]._run for name, results in self._by_device.items() if results}
            figure = charts.breakdown(firsts) if len(firsts) > 1 else None
            yield Section(
                "Launches",
                "The chart is of the first launch." * bool(figure),
                figure,
                self._table(),
            )
        for result in self._costliest():
            yield from result._sections()

    def _fields(self) -> dict[str, Any]:
        drawn = self._costliest()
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
        return [run_row(result._run) for results in self._by_device.values() for result in results]
