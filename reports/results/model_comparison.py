"""One step of a whole model on several products."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field

from ascendsim.configs.units import duration, size
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.reports.results.comparison import Comparison
from ascendsim.reports.results.report import adapter, dump
from ascendsim.reports.summary.records import Run
from ascendsim.reports.views.html.page import Section
from ascendsim.reports.views.spreadsheet import Rows
from ascendsim.reports.views.terminal import device_text
from ascendsim.reports.views.text import Table
from ascendsim.simulator.measured.trust import MODEL_TRUST

DEFAULT_CONTEXT = 512
_SCOPE = (
    "This is device time on one die, as if all fitted. The host, serving, parallel layouts and "
    "collectives are not in it, and activations are not counted in the memory."
)
_TRUST = f"The times are {MODEL_TRUST.basis}, none on a 950."


@dataclass(frozen=True)
class Step:
    model: str
    kind: str  # decode, prefill, encode or images.
    batch: int
    context: int  # The new tokens among it.
    tokens: int  # New ones, for each sequence.
    weights: str
    parameters: int
    weight_bytes: int
    kv_cache_bytes: int

    def _work(self) -> str:
        if not self.context:
            return f"{self.batch:,} image{'s' * (self.batch > 1)}"
        context = f" in a context of {self.context:,}" * (self.context > self.tokens)
        return f"{self.kind} of {self.batch:,} x {self.tokens:,} tokens{context}"

    def __str__(self) -> str:
        cache = f", and {size(self.kv_cache_bytes)} of KV cache" * bool(self.kv_cache_bytes)
        held = f"{size(self.weight_bytes)} of {self.weights} weights{cache}"
        return f"{self.model}: {self._work()}; {held}"


@dataclass(frozen=True)
class Fit:
    tokens_per_s: float  # Or images.
    fits: bool
    dies: Annotated[int, Field(ge=1)]  # That would hold the weights and the cache.
    hbm_bytes: int


class ModelComparison(Comparison):
    """`products` has, for each of `results`, its throughput and whether the model fits."""

    kind = "model"

    def __init__(self, compared: Comparison, step: Step, products: dict[str, Fit]) -> None:
        super().__init__(compared._call, compared.results, compared.refused, compared._notes)
        self.step, self.products = step, products

    @classmethod
    def of(cls, compared: Comparison, step: Step, hbm_bytes: dict[str, int]) -> Self:
        products = {}
        for name, result in compared.results.items():
            dies = max(1, ceil_div(step.weight_bytes + step.kv_cache_bytes, hbm_bytes[name]))
            rate = step.batch * step.tokens / result.time_us * 1e6
            products[name] = Fit(rate, dies == 1, dies, hbm_bytes[name])
        # The table says what does not fit.
        sizes = {
            x.message
            for r in compared.results.values()
            for x in r._run.findings
            if x.code == "size"
        }
        compared._notes = [_SCOPE, _TRUST, *(x for x in compared._notes if x not in sizes)]
        return cls(compared, step, products)

    def _table(self) -> Table:
        least = min((result.time_us for result in self.results.values()), default=0)
        rows: list[tuple[str, ...]] = []
        for name, result in self.results.items():
            fit, run = self.products[name], result._run
            room = f"yes, in {size(fit.hbm_bytes)}"
            rows.append((
                device_text(run), duration(run.time_us), f"{run.time_us / least:.2f}x",
                f"{fit.tokens_per_s:{',.0f' if fit.tokens_per_s >= 100 else '.3g'}}",
                run.bound, f"{run.roofline.memory_share:.0%}",
                room if fit.fits else f"no: {fit.dies:,} dies of {size(fit.hbm_bytes)}",
            ))  # fmt: skip
        rate = "Tokens/s" if self.step.context else "Images/s"
        return ("Device", "Step", "Ratio", rate, "Bound", "HBM", "Fits"), rows, "lrrrlrl"

    def _rooflines(self, runs: dict[str, Run]) -> Iterator[Section]:
        """A whole model has no one place on a roofline."""
        return iter(())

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
        fits = {self.results[name].device: dump(fit) for name, fit in self.products.items()}
        rows = super()._rows()
        return [x | fits[str(x["device"])] if "Task Duration(us)" in x else x for x in rows]
