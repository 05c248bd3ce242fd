"""What tuning a kernel or a script has found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Self

from ascendsim.configs.units import duration
from ascendsim.ops.ir.compile_cost import CompileCost
from ascendsim.ops.ir.trace import Alternative
from ascendsim.reports.results.comparison import refusal_text
from ascendsim.reports.results.report import Report, adapter, dump
from ascendsim.reports.results.result import Result, Verdict
from ascendsim.reports.views.html import charts
from ascendsim.reports.views.html.page import Section, headline
from ascendsim.reports.views.line_tables import lines_by_device
from ascendsim.reports.views.spreadsheet import Rows, run_row
from ascendsim.reports.views.terminal import compile_text, request_text, trust_text
from ascendsim.reports.views.text import Table, field, printable, table

MODEL_ERROR = 0.13  # The median on a source that the fit has not seen: see docs/accuracy.md.


@dataclass(frozen=True)
class Change:
    source: str
    setting: str
    before: str  # Empty if it was not set, or took several values.
    after: str
    without_us: float | None  # On the cores, with all the others. None if that is not known.


class KernelTuning(Report):
    """`own` and `best` are of the costliest launch. `best.tile` can be given to `simulate`."""

    kind = "tune_kernel"

    def __init__(
        self,
        own: list[Result | Verdict],
        best: list[Result],
        counts: list[int],
        changes: list[Change],
        patch: str,
        tried: int,
        notes: list[str],
        configs: list[list[Alternative]],
        files: tuple[str, ...] = (),
        compiles: Sequence[CompileCost | None] = (),
    ) -> None:
        """`configs` and the first three have an entry for each different launch.

        `patch` changes `files`. `compiles` are the costs before and after."""
        self._own, self._best, self._counts, self._notes = own, best, counts, notes
        self._changes = sorted(changes, key=lambda change: -(change.without_us or inf))
        main = max(range(len(best)), key=lambda n: best[n].aicore_us * counts[n])
        self.own, self.best, self.results = own[main], best[main], [best[main]]
        self.patch, self.tried, self._files = patch, tried, files
        self._compiles = list(compiles)
        self._configs, self.configs = configs, configs[main] if configs else []

    def _total_us(
        self, launches: Sequence[Result | Verdict], clock: str = "aicore_us"
    ) -> float | None:
        if any(isinstance(x, Verdict) for x in launches):
            return None
        return float(
            sum(getattr(x, clock) * n for x, n in zip(launches, self._counts, strict=True))
        )

    def _headline(self) -> str:
        own, best = self._total_us(self._own), self._total_us(self._best) or 0
        if own is None:
            return f"Best: {duration(best)} on the cores. As it is written, it is refused."
        if not self._changes and self.configs:
            return f"Best: {self.configs[0].settings}, at {duration(own)} on the cores"
        if not self._changes:
            return f"Nothing that was tried beats your {duration(own)} on the cores."
        gain = f"{1 - best / own:.0%} less"
        return f"Best: {duration(best)} on the cores, against your {duration(own)}: {gain}"

    def _caption(self) -> str:
        others = sum(self._counts) - 1
        more = f", and {others:,} more launch{'es' * (others > 1)}" * bool(others)
        return request_text(self.best._run) + more

    def _table(self) -> Table:
        best = self._total_us(self._best) or 0
        rows: list[tuple[str, ...]] = [
            (
                x.source,
                x.setting,
                x.before or "as written",
                x.after,
                f"{x.without_us / best - 1:+z.1%}" if x.without_us else "-",
            )
            for x in self._changes
        ]
        return ("Line", "Setting", "Yours", "Best", "Without it"), rows, "llllr"

    def _rankings(self) -> Iterator[Table]:
        """For each kernel with an autotuner, its configs from the fastest on."""
        for result, configs in zip(self._best, self._configs, strict=False):
            fastest = configs[0].time_us if configs else None
            rows: list[tuple[str, ...]] = [
                (x.settings, duration(x.time_us), f"{x.time_us / fastest - 1:+.0%}")
                if x.time_us and fastest
                else (x.settings, "-", f"refused: {x.refusal}")
                for x in configs
            ]
            if rows:
                yield (f"Configs of {result._run.op}", "Time", "Against the best"), rows, "lrr"

    def _remarks(self) -> list[tuple[str, str]]:
        own, best = self._total_us(self._own), self._total_us(self._best) or 0
        remarks = [("Yours", refusal_text(x)) for x in self._own if isinstance(x, Verdict)][:3]
        if own and self._changes:
            before, after = (self._total_us(x, "time_us") or 0 for x in (self._own, self._best))
            remarks.append(
                ("In all", f"{duration(before)} becomes {duration(after)}, with start-up.")
            )
            if 1 - best / own < MODEL_ERROR:
                doubt = f"The gain is within the model's error, of about {MODEL_ERROR:.0%}"
                remarks.append(("Gain", f"{doubt}. Measure it on a chip before you rely on it."))
        if self._changes and len(costs := list(filter(None, self._compiles))) == 2:
            yours, patched = map(compile_text, costs)
            remarks.append(("Compile", f"About {yours} as it is, and {patched} with the changes."))
        remarks += [
            ("Tried", f"{self.tried + sum(len(x[1:]) for x in self._configs):,} settings."),
            ("Trust", trust_text(self.best._run)),
        ]
        return remarks + [("Note", note) for note in self._notes]

    def __str__(self) -> str:
        parts = [f"{self._headline()}\n{printable(self._caption())}"]
        parts += [table(*self._table())] if self._changes else []
        parts += [table(*ranking) for ranking in self._rankings()]
        parts.append("\n".join(field(*remark) for remark in self._remarks()))
        diff = (printable(line.expandtabs()) for line in self.patch.splitlines())
        return "\n\n".join([*parts, "\n".join(diff)]).rstrip()

    def _sections(self) -> Iterator[Section]:
        yield headline(self._headline(), self._caption(), *self._remarks())
        both = {"yours": self.own, "best": self.best}
        runs = {name: x._run for name, x in both.items() if isinstance(x, Result)}
        yield Section(
            "Changes", figure=charts.breakdown(runs), table=self._table() if self._changes else None
        )
        yield from (Section("Autotune configs", table=ranking) for ranking in self._rankings())
        yield Section("Time by source line", table=lines_by_device(runs, 60))
        if self.patch:
            yield Section("Patch", code=self.patch)

    def _side(self, launches: Sequence[Result | Verdict]) -> dict[str, Any]:
        return {
            "time_us": self._total_us(launches, "time_us"),
            "aicore_us": self._total_us(launches),
            "launches": [x._brief() if isinstance(x, Result) else x.to_dict() for x in launches],
        }

    def _fields(self) -> dict[str, Any]:
        return {
            "own": self._side(self._own),
            "best": self._side(self._best) | {"tile": dump(self.best._run).get("choices", {})},
            "counts": self._counts,
            "changes": list(map(dump, self._changes)),
            "patch": self.patch,
            "tried": self.tried,
            "notes": self._notes,
            "compiles": [x and dump(x) for x in self._compiles],
            "configs": [list(map(dump, configs)) for configs in self._configs],
        }

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        own: list[Result | Verdict] = [
            Result._from_fields(x) if x["kind"] == Result.kind else Verdict._from_fields(x)
            for x in fields["own"]["launches"]
        ]
        return cls(
            own, list(map(Result._from_fields, fields["best"]["launches"])),
            list(map(int, fields["counts"])),
            adapter(list[Change]).validate_python(fields["changes"]),
            str(fields["patch"]), int(fields["tried"]), list(map(str, fields["notes"])),
            adapter(list[list[Alternative]]).validate_python(fields.get("configs", [])), (),
            adapter(list[CompileCost | None]).validate_python(fields.get("compiles", [])),
        )  # fmt: skip

    def _rows(self) -> Rows:
        return [dump(change) for change in self._changes] or [run_row(self.best._run)]
