"""Sums the launches of a model up as a Run, by op and by layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ascendsim.configs.model import Device
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import Options, Tile, tile_text
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.reports.results.report import Report
from ascendsim.reports.results.result import Result
from ascendsim.reports.summary.records import Cores, Request, Run, Share, Timeline, Trust
from ascendsim.reports.summary.run import figures, memory_use
from ascendsim.reports.views.html.page import Section, headline
from ascendsim.reports.views.line_tables import shares_by_device
from ascendsim.reports.views.spreadsheet import Rows, run_rows
from ascendsim.reports.views.terminal import request_text
from ascendsim.reports.views.text import Table, duration, printable, table
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.schedule.totals import busier_unit, totals_of
from ascendsim.simulator.schedule.tracks import timeline_of

MODEL_TRUST = Trust("extrapolated: ops are fitted one by one, and few whole models were measured")


class Launched(NamedTuple):
    name: str
    layer: str
    is_missing: bool
    call: Call
    tile: Tile
    timing: Timing


@dataclass(frozen=True)
class ModelExplainer:
    timing: Timing
    device: Device

    def explained(self, run: Run) -> Run:
        return run

    def timeline(self, most_slices: int) -> Timeline:
        return timeline_of(self.timing, self.device, most_slices)

    def swimlane(self, most_slices: int) -> Timeline | None:
        return None


def summarise_model(
    request: Request, launches: Sequence[Launched], whole: Timing, device: Device, options: Options
) -> Run:
    distinct = {id(x.timing): x.timing for x in launches}
    totals = {key: totals_of(timing, device) for key, timing in distinct.items()}

    def shares(some: Iterable[Launched], name_of: Callable[[Launched], str]) -> tuple[Share, ...]:
        groups: dict[str, list[Launched]] = {}
        for launch in some:
            groups.setdefault(name_of(launch), []).append(launch)
        found = []
        for name, group in groups.items():
            cycles, own = sum(x.timing.cycles for x in group), [totals[id(x.timing)] for x in group]
            longest = max(group, key=lambda x: x.timing.cycles)
            found.append(Share(
                name, len(group), cycles / device.clock_mhz, cycles / whole.cycles,
                round(sum(x.read_bytes + x.write_bytes for x in own)),
                *(("", "") if longest.is_missing else (str(longest.call), tile_text(longest.tile))),
            ))  # fmt: skip
        return tuple(sorted(found, key=lambda share: -share.time_us))

    unit = busier_unit(whole, device)
    tiles = round(
        sum(x.costed.stage.tiles * n for x, n in whole.uses.items() if x.costed.stage.unit == unit)
    )
    used = whole.cores[unit]
    return Run(
        **vars(request),
        **figures(whole, device, options, MODEL_TRUST),
        cores=Cores(unit, used, device.cores_of(unit), tiles, ceil_div(tiles, max(1, used))),
        memory=memory_use((timed.costed.stage for timed in whole.uses), device, force=True),
        by_op=shares(launches, lambda x: x.name),
        by_layer=shares(launches, lambda x: x.layer or "(outside)")
        * any(x.layer for x in launches),
        missing=shares((x for x in launches if x.is_missing), lambda x: x.name),
    )


class ModelTuning(Report):
    """`own` runs on the library's tiles, and `best` on the best that were found for each op."""

    kind = "tune_model"

    def __init__(self, own: Result, best: Result) -> None:
        self.own, self.best = own, best

    def _headline(self) -> str:
        own, best = duration(self.own.time_us), duration(self.best.time_us)
        return f"{best} with each op on its best tile, and {own} on the library's"

    def _table(self) -> Table:
        return shares_by_device("Op", {"Library": self.own.by_op, "Tuned": self.best.by_op}, 20)

    def __str__(self) -> str:
        lines = self._headline(), printable(request_text(self.own._run)), "", table(*self._table())
        return "\n".join(lines)

    def _sections(self) -> Iterator[Section]:
        yield headline(self._headline(), request_text(self.own._run))
        yield Section("Time by op", table=self._table())

    def _fields(self) -> dict[str, Any]:
        return {"own": self.own._brief(), "best": self.best._brief()}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(Result._from_fields(fields["own"]), Result._from_fields(fields["best"]))

    def _rows(self) -> Rows:
        return run_rows(self.best._run)
