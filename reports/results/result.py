"""The public Result and Verdict."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, Self

from ascendsim.configs.errors import SimError
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.sites import Choices
from ascendsim.ops.stacks.pypto.setters import paste_line
from ascendsim.reports.results.report import SCHEMA_VERSION, Report, adapter, dump
from ascendsim.reports.summary.records import Check, MemoryUse, PipeUse, PlainTile, Run, Traffic
from ascendsim.reports.views.chrome_trace import save_trace
from ascendsim.reports.views.html import charts, timelines
from ascendsim.reports.views.html.memory_chart import memory_section
from ascendsim.reports.views.html.page import Section, finding_facts, headline
from ascendsim.reports.views.html.source import heated_source
from ascendsim.reports.views.line_tables import line_table, path_table, share_tables
from ascendsim.reports.views.spreadsheet import Rows, run_rows
from ascendsim.reports.views.terminal import (
    check_headline,
    check_text,
    next_steps,
    request_text,
    run_facts,
    run_headline,
    run_text,
    trust_text,
)
from ascendsim.simulator.schedule.tracks import Timeline

JSON_SLICES = 400
DRAWN_SLICES = 6000
TRACED_TASKS = 30_000


class Explains(Protocol):
    """Gives the parts of a report that take further simulations, when they are first read."""

    def explained(self, run: Run) -> Run: ...
    def timeline(self, most_slices: int) -> Timeline: ...
    def swimlane(self, most_slices: int) -> Timeline | None: ...
    def step_timeline(self, most_launches: int) -> Timeline: ...


class Result(Report):
    """One simulated call. `output` is None unless every tensor operand had values."""

    kind = "run"

    def __init__(
        self, run: Run, outputs: list[Array] | None = None, explainer: Explains | None = None
    ) -> None:
        self._run, self._explainer = run, explainer
        self.op: str = run.op
        self.device: str = run.device
        self.time_us: float = run.time_us
        self.aicore_us: float = run.aicore_us
        self.step_us: float | None = run.step_us
        self.split = run.split
        self.pipes: dict[str, PipeUse] = run.pipes
        self.memory: dict[str, MemoryUse] = run.memory
        self.traffic: Traffic = run.traffic
        self.by_op, self.by_layer, self.missing = run.by_op, run.by_layer, run.missing
        self.cycles: int = run.cycles
        self.bound: str = run.bound
        self.tile: Any = run.tile if run.choices is None else Choices(run.choices)
        self.outputs: tuple[Array, ...] = tuple(outputs or ())  # All of them, if there are several.
        self.output: Array | None = outputs[0] if outputs else None

    def _become(self, other: Result) -> None:
        """For a launch that is timed again, once its neighbours are known."""
        self.__dict__ = dict(vars(other))

    def _with_outputs(self, outputs: list[Array] | None) -> Result:
        return Result(self._run, outputs, self._explainer)

    @cached_property
    def _explained(self) -> Run:
        return self._explainer.explained(self._run) if self._explainer else self._run

    def _swimlane(self, most_slices: int = DRAWN_SLICES) -> Timeline | None:
        return self._explainer.swimlane(most_slices) if self._explainer else self._run.swimlane

    def _timeline(self, most_slices: int = DRAWN_SLICES) -> Timeline:
        if self._explainer is not None:
            return self._explainer.timeline(most_slices)
        return self._run.timeline or Timeline((), (), "This report holds no timeline.")

    def _step_timeline(self, most_launches: int) -> Timeline:
        if self._explainer is not None:
            return self._explainer.step_timeline(most_launches)
        return Timeline((), (), "A report that was loaded holds no timeline of its step.")

    def save_trace(self, path: str | os.PathLike[str]) -> list[str]:
        """Writes a Chrome trace, for Perfetto or MindStudio Insight. Gives what it left out."""
        return save_trace([(self._run, self._timeline(), self._swimlane(TRACED_TASKS))], path)

    def __str__(self) -> str:
        return run_text(self._explained)

    def __repr__(self) -> str:
        return f"<Result: {self._run.call} on {self.device}, {self.time_us:.2f} us>"

    def _sections(self) -> Iterator[Section]:
        run = self._explained
        yield self._headline()
        yield Section("Where the time goes", figure=charts.breakdown({run.device: run}))
        if not run.is_on_links:
            yield from self._memories()
            yield Section("Pipes", figure=charts.pipes(run), half=True)
        if run.roofline.compute_us:
            yield Section("Roofline", figure=charts.roofline({run.device: run}), half=True)
        yield from self._details()

    def _headline(self) -> Section:
        run = self._explained
        return headline(
            run_headline(run),
            request_text(run),
            *next_steps(run),
            ("Trust", trust_text(run)),
            *run_facts(run).items(),
            *(("Note", note) for note in run.notes),
            *finding_facts(run.findings),
        )

    def _memories(self, suffix: str = "") -> Iterator[Section]:
        busy_shares = {name: use.utilization for name, use in self.pipes.items()}
        return memory_section(f"Memory traffic{suffix}", self.traffic.paths, busy_shares)

    def _tasks(self, suffix: str = "", half: bool = False) -> Iterator[Section]:
        """`suffix` ends the title."""
        if (lanes := self._swimlane()) and lanes.tracks:
            caption = f"Each is coloured by its costliest line. {lanes.left_out}"
            yield Section(f"Tasks{suffix}", caption, timelines.swimlane(lanes), half=half)

    def _path(self, suffix: str = "") -> Iterator[Section]:
        if self._run.critical_path:
            caption = "The chain of tasks that ends last. The steps of a loop are added together."
            yield Section(f"Critical path{suffix}", caption, table=path_table(self._run, 30))

    def _source(self, suffix: str = "") -> Iterator[Section]:
        run = self._explained
        for listing in run.listing if run.sources else ():
            title = f"{listing.file}:{listing.first_line}{suffix}"
            lines = tuple(heated_source(run, listing))
            if any(line.heat for line in lines):
                yield Section(title, source=lines)
        if run.sources and not run.listing:
            yield Section(f"Time by source line{suffix}", table=line_table(run, 60))

    def _details(self) -> Iterator[Section]:
        run, line = self._explained, self._timeline()
        for shares in share_tables(run, 40):
            yield Section(f"Time by {shares[0][0].lower()}", table=shares, half=True)
        yield from self._source()
        yield from self._tasks()
        yield from self._path()
        if line.tracks:
            hint = "Drag to zoom in; double-click to see the whole run."
            yield Section(
                "Timeline", f"{hint} {line.left_out}", timelines.timeline(line, run.time_us)
            )
        if any(use.peak_bytes for use in run.memory.values()):
            yield Section("On-chip buffers", figure=charts.buffers(run.memory))

    def _fields(self) -> dict[str, Any]:
        drawn = {"timeline": self._timeline(JSON_SLICES), "swimlane": self._swimlane(JSON_SLICES)}
        return dump(replace(self._explained, **drawn))  # type: ignore[arg-type]

    def _brief(self) -> dict[str, Any]:
        """As one entry of a larger report: without what takes further simulations."""
        return {"schema_version": SCHEMA_VERSION, "kind": self.kind, **dump(self._run)}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(adapter(Run).validate_python(fields))

    def _rows(self) -> Rows:
        return run_rows(self._run)


class Verdict(Report):
    """What the rules make of a call and its tile."""

    kind = "check"

    def __init__(self, check: Check) -> None:
        self._check = check
        self.ok: bool = check.ok
        self.compiles: bool = check.compiles
        self.findings: tuple[Finding, ...] = check.findings
        self.suggestion: PlainTile | None = check.suggestion

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return check_text(self._check)

    def _sections(self) -> Iterator[Section]:
        check = self._check
        tile, runtime = check.suggestion, check.options.get("runtime")
        mend = paste_line(tile, check.op, runtime) if tile else "No tile can mend this."
        yield headline(
            check_headline(check),
            request_text(check),
            *finding_facts(check.findings),
            *(("Note", note) for note in check.notes),
            ("Tile", "" if check.of_kernel else mend),
        )
        if any(use.peak_bytes for use in check.memory.values()):
            caption = "As the compiler counts them. The dashed line is the capacity."
            yield Section("On-chip buffers", caption, charts.buffers(check.memory))

    def _fields(self) -> dict[str, Any]:
        return dump(self._check)

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(adapter(Check).validate_python(fields))

    def _rows(self) -> Rows:
        check = self._check
        common = {
            "Op Name": check.call,
            "OP Type": check.op,
            "device": check.device,
            "ok": check.ok,
        }
        return [common | dump(finding) for finding in check.findings] or [dict(common)]


class RuleError(SimError):
    """The rules refuse the call. `verdict` says why, and what would pass."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict
