"""The best tiles of one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from ascendsim.configs.units import duration
from ascendsim.ops.ir.options import tile_text
from ascendsim.ops.stacks.pypto.setters import paste_line
from ascendsim.reports.results.comparison import refusal_text
from ascendsim.reports.results.report import Report, adapter, dump
from ascendsim.reports.results.result import Result, Verdict
from ascendsim.reports.summary.records import Run
from ascendsim.reports.views.html import charts
from ascendsim.reports.views.html.page import Section, headline
from ascendsim.reports.views.spreadsheet import Rows, run_row
from ascendsim.reports.views.terminal import request_text, trust_text
from ascendsim.reports.views.text import Table, field, printable, table
from ascendsim.simulator.schedule.timing import TIED_WITHIN
from ascendsim.simulator.search.next_step import SecondOpinion, TileMap


def second_opinion_text(opinion: SecondOpinion | None, op: str) -> str:
    if opinion is None:
        return ""
    ranked = "These are ranked under runtime=static, as the vendor's library runs."
    if opinion.own_us <= opinion.best_us * (1 + TIED_WITHIN):
        return f"{ranked} Under PyPTO's runtime no tile that was tried is faster either."
    return (
        f"{ranked} Under PyPTO's runtime that tile takes {duration(opinion.own_us)} on the cores, "
        f"and this one {duration(opinion.best_us)}: {paste_line(opinion.best, op)}"
    )


def _buffer_use(run: Run) -> str:
    used = {name: use for name, use in run.memory.items() if use.peak_bytes}
    return ", ".join(
        f"{name} {use.peak_bytes / use.capacity_bytes:.0%}" for name, use in used.items()
    )


class Tuning(Report):
    """`results` are fastest first. `own` is the caller's tile, or else the library's kernel if the
    op stands for that: its Result, or why it is refused."""

    kind = "tune"

    def __init__(
        self,
        results: list[Result],
        own: Result | Verdict | None,
        tried: int,
        simulated: int,
        draw_map: Callable[[], TileMap],
        ask_pypto: Callable[[], str],
    ) -> None:
        """The last two take further simulations, and are called when the report is first read."""
        self.results, self.best, self.own = results, results[0], own
        self.tried, self._simulated = tried, simulated
        self._draw_map, self._ask_pypto = draw_map, ask_pypto

    @cached_property
    def _map(self) -> TileMap:
        return self._draw_map()

    @cached_property
    def _in_pypto(self) -> str:
        return self._ask_pypto()

    @property
    def _owner(self) -> str:
        return "Library" if isinstance(self.own, Result) and self.own._run.form else "Yours"

    def _headline(self) -> str:
        return f"Best tile: {tile_text(self.best.tile or ())}, {duration(self.best.time_us)}"

    def _table(self) -> Table:
        rows: list[tuple[str, ...]] = []
        for number, result in enumerate(self.results):
            run, behind = result._run, result.time_us / self.best.time_us - 1
            standing = (
                "best" if not number else "tied" if behind <= TIED_WITHIN else f"+{behind:.0%}"
            )
            warnings = ", ".join(dict.fromkeys(finding.code for finding in run.findings))
            tile = tile_text(run.tile or ())
            rows.append(
                (tile, duration(run.time_us), standing, run.bound, _buffer_use(run), warnings)
            )
        return ("Tile", "Time", "", "Bound", "Buffers", "Warnings"), rows, "lrllll"

    def _remarks(self) -> dict[str, str]:
        remarks = {
            "Tried": f"{self.tried:,} legal tiles: {self._simulated:,} simulated, the rest "
            f"ruled out by estimates. Within {TIED_WITHIN:.0%} counts as tied.",
            "Trust": trust_text(self.best._run),
        }
        if isinstance(self.own, Verdict):
            remarks["Yours"] = f"refused. {refusal_text(self.own)}"
        elif self.own is not None:
            gain = self.own.time_us / self.best.time_us
            outcome = (
                "tied with the best"
                if gain <= 1 + TIED_WITHIN
                else f"the best is {gain:.2f}x faster"
            )
            remarks[self._owner] = (
                f"{tile_text(self.own.tile or ())} takes {duration(self.own.time_us)}: {outcome}."
            )
        if notes := self.best._run.notes:
            remarks["Note"] = " ".join(notes)
        run = self.best._run
        remarks["Paste"] = paste_line(run.tile or (1,), run.op, run.options.get("runtime"))
        return remarks | ({"In PyPTO": self._in_pypto} if self._in_pypto else {})

    def __str__(self) -> str:
        head = [self._headline(), printable(request_text(self.best._run, with_tile=False)), ""]
        remarks = [field(name, text) for name, text in self._remarks().items()]
        return "\n".join([*head, table(*self._table()), "", *remarks])

    def _sections(self) -> Iterator[Section]:
        caption = request_text(self.best._run, with_tile=False)
        yield headline(self._headline(), caption, *self._remarks().items())
        shown = [*self.results[:8], *([self.own] if isinstance(self.own, Result) else [])]
        whose = f"{self._owner.lower()}: "
        runs = {whose * (r is self.own) + tile_text(r.tile or ()): r._run for r in shown}
        caption = (
            "Microseconds, with the other extents as in the best tile. Grey tiles are illegal."
        )
        yield Section("Time over tile shapes", caption, charts.heat_map(self._map))
        yield Section("The best tiles", figure=charts.breakdown(runs), table=self._table())

    def _fields(self) -> dict[str, Any]:
        own = self.own
        return {
            "best": self.best._brief(),
            "results": [result._brief() for result in self.results],
            "own": own._brief()
            if isinstance(own, Result)
            else None
            if own is None
            else own.to_dict(),
            "tried": self.tried,
            "simulated": self._simulated,
            "map": dump(self._map),
        } | ({"under_pypto": self._in_pypto} if self._in_pypto else {})

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        own = fields["own"]
        if own is not None:
            own = (Result if own["kind"] == Result.kind else Verdict)._from_fields(own)
        results = [Result._from_fields(result) for result in fields["results"]]
        grid = adapter(TileMap).validate_python(fields["map"])
        return cls(
            results,
            own,
            int(fields["tried"]),
            int(fields["simulated"]),
            partial(replace, grid),
            partial(str, fields.get("under_pypto", "")),
        )

    def _rows(self) -> Rows:
        return [run_row(result._run) for result in self.results]
