"""The best ways to run a model on each product."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from ascendsim.configs.units import duration, size
from ascendsim.reports.results.model_comparison import TRUST, rate_text
from ascendsim.reports.results.report import Report, adapter, dump
from ascendsim.reports.summary.model import Step
from ascendsim.reports.summary.plan import Choice, Goal, ProductPlan
from ascendsim.reports.views.html import model_charts
from ascendsim.reports.views.html.page import Section, headline
from ascendsim.reports.views.spreadsheet import Rows
from ascendsim.reports.views.text import Table, field, printable, table

_WORK = {"decode": "decoding", "prefill": "prefilling", "train": "training"}


def _ms_text(ms: float | None) -> str:
    return "" if ms is None else f"{ms:{',.0f' if ms >= 1000 else '.1f'}} ms"


class Plan(Report):
    """`products` is keyed by the devices' names as they were given."""

    kind = "plan"

    def __init__(
        self, step: Step, goal: Goal, products: dict[str, ProductPlan], notes: list[str]
    ) -> None:
        self.step, self.goal, self.products, self._notes = step, goal, products, notes

    def _headline(self) -> str:
        met = [(own.best, own) for own in self.products.values() if own.best]
        if met:
            best, own = max(met, key=lambda pair: pair[0].tokens_per_s_per_die)
            return (
                f"Best: {own.product} ({own.device}), {rate_text(best.tokens_per_s_per_die)} "
                f"tokens a second and die, with {best.layout} and a batch of {best.batch:,}"
            )
        is_near = any(own.nearest for own in self.products.values())
        return "Nothing meets the target" if is_near else "Nothing can run this model"

    def _asked(self) -> str:
        step, goal = self.step, self.goal
        targets = (goal.tpot_ms, "a token"), (goal.ttft_ms, "to the first token")
        within = " and ".join(f"{ms:,g} ms {what}" for ms, what in targets if ms)
        return (
            f"{step.model} in {step.weights}: {_WORK.get(step.kind, 'running')} at a context of "
            f"{step.context:,}{f', within {within}' * bool(within)}, on up to "
            f"{goal.max_dies:,} dies"
        )

    def _choices(self) -> Iterator[tuple[ProductPlan, str, Choice]]:
        for own in self.products.values():
            yield from ((own, "best", x) for x in [own.best] if x)
            yield from ((own, "runner-up", x) for x in own.runners_up)
            yield from ((own, "nearest miss", x) for x in [own.nearest] if x)

    def _table(self) -> Table:
        rows = [
            {
                "Device": f"{own.product} ({own.device})" * (rank != "runner-up"), "": rank,
                "Dies": f"{x.dies:,}", "Layout": str(x.layout), "Batch": f"{x.batch:,}",
                "Micro-batch": str(x.micro_batch or ""),
                "Tokens/s a die": rate_text(x.tokens_per_s_per_die),
                "Step": duration(x.step_us) * (self.step.kind not in ("decode", "prefill")),
                "A token": _ms_text(x.tpot_ms), "First token": _ms_text(x.ttft_ms),
                "Memory": size(x.memory_bytes), "Bound": x.bound, "Batch held by": x.limit,
            }
            for own, rank, x in self._choices()
        ]  # fmt: skip
        shown = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
        sides = "".join(
            "l" if x in ("Device", "", "Layout", "Bound", "Batch held by") else "r" for x in shown
        )
        return tuple(shown), [tuple(row[name] for name in shown) for row in rows], sides

    def _commands(self) -> list[str]:
        return [printable(x.command) for _, rank, x in self._choices() if rank != "runner-up"]

    def _facts(self) -> list[tuple[str, str]]:
        plans = self.products.values()
        causes = [("No plan", f"{x.product} ({x.device}): {x.cause}") for x in plans if x.cause]
        counts = sum(x.layouts for x in plans), sum(x.simulated for x in plans)
        searched = "Layouts that were weighed: {:,}. Steps that were simulated: {:,}.".format(
            *counts
        )
        notes = [searched, TRUST, *self._notes] if counts[1] else self._notes
        return causes + [("Note", note) for note in notes]

    def __str__(self) -> str:
        lines = [printable(self._headline()), printable(self._asked()), ""]
        if commands := self._commands():
            lines += [table(*self._table()), "", "To see a step in full:"]
            lines += [*(f"  {command}" for command in commands), ""]
        return "\n".join([*lines, *(field(*fact) for fact in self._facts())]).rstrip()

    def _sections(self) -> Iterator[Section]:
        yield headline(self._headline(), self._asked(), *self._facts())
        if commands := self._commands():
            yield Section("The best and the runners-up", table=self._table())
            caption = "The lines are estimates, and the large marks were simulated."
            chart = model_charts.frontiers(self.products, self.step, self.goal)
            yield Section("Throughput against latency", caption, chart)
            yield Section("To see a step in full", code="\n".join(commands))

    def _fields(self) -> dict[str, Any]:
        products = {name: dump(own) for name, own in self.products.items()}
        return {
            "step": dump(self.step),
            "goal": dump(self.goal),
            "products": products,
            "notes": self._notes,
        }

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        products = {
            name: adapter(ProductPlan).validate_python(x) for name, x in fields["products"].items()
        }
        step, goal = (
            adapter(Step).validate_python(fields["step"]),
            adapter(Goal).validate_python(fields["goal"]),
        )
        return cls(step, goal, products, list(map(str, fields["notes"])))

    def _rows(self) -> Rows:
        causes: list[dict[str, object]] = [
            {"device": x.device, "cause": x.cause} for x in self.products.values() if x.cause
        ]
        return [
            {"device": own.device, "rank": rank} | dump(x) for own, rank, x in self._choices()
        ] + causes
