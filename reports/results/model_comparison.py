"""One step of a whole model on several products."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

from ascendsim.configs.units import duration, size
from ascendsim.reports.results.comparison import Comparison
from ascendsim.reports.results.report import adapter, dump
from ascendsim.reports.results.side_by_side import side_by_side_sections, side_by_side_text
from ascendsim.reports.summary.model import MEMORY_PARTS, Fit, Memory, Step
from ascendsim.reports.summary.records import Run
from ascendsim.reports.views.html import model_charts
from ascendsim.reports.views.html.page import Section
from ascendsim.reports.views.spreadsheet import Rows
from ascendsim.reports.views.step_trace import MAX_STEP_LAUNCHES, save_steps
from ascendsim.reports.views.terminal import device_text
from ascendsim.reports.views.text import Table, table
from ascendsim.simulator.measured.trust import MODEL_TRUST
from ascendsim.simulator.pipes.links import LINKS

_SYSTEM_TABLES = "levels.", "hccl.", "experts."
_LEAST_TELLING_SHARE = 0.0005  # Of a step. Any less would be printed as 0.0%.
TRUST = f"The times are {MODEL_TRUST.basis}, none on a 950."


def doubts(runs: Mapping[str, Run]) -> Iterator[str]:
    """For each step on several dies, the figures that no chip has shown and that move it most."""
    for name, run in runs.items():
        if not (run.traffic.sent_bytes and run.step_us):
            continue
        shares = {key: min(1, us / run.step_us) for key, us in (run.trust.assumed_us or {}).items()}
        telling = [key for key, share in shares.items() if share >= _LEAST_TELLING_SHARE]
        of_links = [key for key in telling if key.startswith(_SYSTEM_TABLES)]
        if named := dict.fromkeys(telling[:1] + of_links[:1]):
            figures = ", and in the links on ".join(
                f"{key} ({shares[key]:.1%} of the step)" for key in named
            )
            yield f"On {name} the extrapolation rests most on {figures}."


def rate_text(rate: float) -> str:
    return f"{rate:{',.0f' if rate >= 100 else '.3g'}}"


def _fits_text(fit: Fit) -> str:
    if fit.fits:
        return f"yes, in {size(fit.hbm_bytes)}"
    if fit.is_held or fit.memory is None:
        return f"no: {fit.dies:,} dies of {size(fit.hbm_bytes)}"
    return f"no, not in {size(fit.hbm_bytes)}"


class ModelComparison(Comparison):
    """`products` has, for each of `results`, its step, its memory and whether that fits."""

    kind = "model"

    def __init__(self, compared: Comparison, step: Step, products: dict[str, Fit]) -> None:
        super().__init__(compared._call, compared.results, compared.refused, compared._notes)
        self.step, self.products = step, products

    @classmethod
    def of(
        cls, compared: Comparison, step: Step, products: dict[str, Fit], notes: list[str]
    ) -> Self:
        if not all(fit.is_held for fit in products.values()):
            notes = ["Where it does not fit, it is timed as if it did.", *notes]
        if any(fit.is_held and not fit.fits for fit in products.values()):
            notes = ["Where one die is too small, it is timed on the fewest that hold it.", *notes]
        trust = [TRUST, *doubts({name: x._run for name, x in compared.results.items()})]
        compared._notes = [*notes, *trust * bool(products), *compared._notes]
        return cls(compared, step, products)

    def _time_us(self, name: str) -> float:
        return self.products[name].step_us or self.results[name].time_us

    def _table(self) -> Table:
        least = min(map(self._time_us, self.results), default=0)
        rows: list[tuple[str, ...]] = []
        for name, result in self.results.items():
            fit, run = self.products[name], result._run
            is_device = fit.bound in (None, "device")
            on_cores = {name: x.busy_us for name, x in run.pipes.items() if name != LINKS}
            # The links may be the busiest, and yet hide behind the kernels.
            pipe = max(on_cores, key=on_cores.__getitem__) if run.bound == LINKS else run.bound
            rows.append((
                device_text(run), duration(self._time_us(name)),
                f"{self._time_us(name) / least:.2f}x",
                rate_text(fit.tokens_per_s),
                duration(run.time_us), duration(run.host_busy_us) if run.host_busy_us else "-",
                f"device ({pipe})" if is_device else str(fit.bound),
                f"{run.roofline.memory_share:.0%}",
                _fits_text(fit),
            ))  # fmt: skip
        rate = "Tokens/s" if self.step.context else "Images/s"
        header = "Device", "Step", "Ratio", rate, "Kernels", "Host", "Bound", "HBM", "Fits"
        return header, rows, "lrrrrrlrl"

    def _has_layouts(self) -> bool:
        return self.step.kind == "train" or any(x.layout.dies > 1 for x in self.products.values())

    def _layout_table(self) -> Table:
        rows = [
            (
                name, f"{fit.layout.dies:,}", str(fit.layout),
                rate_text(fit.tokens_per_s / fit.layout.dies), f"{fit.share_of_peak:.1%}",
                *(f"{us / fit.step_us:.1%}" for us in vars(fit.split).values()),
            )
            for name, fit in self.products.items()
            if fit.split and fit.step_us
        ]  # fmt: skip
        split = "Compute", "Communication", "Wait for host", "Bubble"
        return ("Device", "Dies", "Layout", "Tokens/s a die", "Of peak", *split), rows, "lrlrrrrrr"

    def _headline(self) -> str:
        counts = {x.layout.dies for x in self.products.values()}
        if len(counts) < 2:
            dies = max(counts, default=1)
            return super()._headline() + f" on {dies:,} dies" * (dies > 1)
        name = max(
            self.products,
            key=lambda x: self.products[x].tokens_per_s / self.products[x].layout.dies,
        )
        fit = self.products[name]
        return (
            f"Most tokens a die: {device_text(self.results[name]._run)}, "
            f"{rate_text(fit.tokens_per_s / fit.layout.dies)} a second with {fit.layout}"
        )

    def _memories(self) -> dict[str, tuple[Memory, int]]:
        """With the size of HBM. Products that agree in both share an entry."""
        names: dict[tuple[Memory, int], list[str]] = {}
        for name, fit in self.products.items():
            if fit.memory:
                names.setdefault((fit.memory, fit.hbm_bytes), []).append(name)
        return {", ".join(alike): key for key, alike in names.items()}

    def _memory_table(self) -> Table:
        columns = self._memories()
        rows: list[tuple[str, ...]] = [
            (title, *(size(getattr(memory, key)) for memory, _ in columns.values()))
            for key, title in MEMORY_PARTS.items()
            if any(getattr(memory, key) for memory, _ in columns.values())
        ]
        rows.append(("in all", *(size(memory.total_bytes) for memory, _ in columns.values())))
        rows.append(("one die has", *(size(room) for _, room in columns.values())))
        title = (
            "Fullest die" if any(x.layout.dies > 1 for x in self.products.values()) else "Memory"
        )
        return (title, *columns), rows, f"l{'r' * len(columns)}"

    def _details_text(self) -> list[str]:
        memory = [table(*self._memory_table())] if self._memories() else []
        layouts = [table(*self._layout_table())] if self._has_layouts() else []
        return [*layouts, *memory, *side_by_side_text(self.results)]

    def _details(self) -> Iterator[Section]:
        yield Section("Side by side", table=self._table())
        runs = {name: result._run for name, result in self.results.items()}
        if self._has_layouts():
            caption = "Communication, host and bubble are times for which the die only waits."
            yield Section(
                "Where a step goes", caption, model_charts.split(runs), self._layout_table()
            )
        yield Section("Time by block", figure=model_charts.time_by_block(runs))
        if memories := self._memories():
            caption = "The black mark is what one die has."
            chart = model_charts.memory_by_part(memories)
            yield Section("Memory by part", caption, chart, self._memory_table())
        yield from side_by_side_sections(self.results)

    def save_trace(self, path: str | os.PathLike[str]) -> list[str]:
        """Writes a Chrome trace with a process for each product. Gives what it left out."""
        steps = {
            device_text(x._run): x._step_timeline(MAX_STEP_LAUNCHES) for x in self.results.values()
        }
        return save_steps(steps, path)

    def _fields(self) -> dict[str, Any]:
        products = {name: dump(fit) for name, fit in self.products.items()}
        return {"step": dump(self.step), "products": products, **super()._fields()}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        products = {name: adapter(Fit).validate_python(x) for name, x in fields["products"].items()}
        return cls(
            Comparison._from_fields(fields), adapter(Step).validate_python(fields["step"]), products
        )

    def _rows(self) -> Rows:
        fits = {}
        for name, fit in self.products.items():
            own = dump(fit)
            own["step_bound"] = own.pop("bound")
            parts = (own.pop(key) or {} for key in ("memory", "layout", "split"))
            fits[self.results[name].device] = {
                k: x for part in parts for k, x in part.items()
            } | own
        rows = super()._rows()
        return [x | fits[str(x["device"])] if "Task Duration(us)" in x else x for x in rows]
