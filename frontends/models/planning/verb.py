"""`plan`: the best way to run a config on each product."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, isfinite
from numbers import Real
from typing import Any

from ascendsim.api.progress import shown
from ascendsim.api.verbs import check_executor
from ascendsim.api.workers import MAX_JOBS, processes
from ascendsim.configs.errors import InputError, excerpt, need
from ascendsim.configs.loader import DeviceLike
from ascendsim.configs.model import Device
from ascendsim.configs.system_loader import SystemLike
from ascendsim.models.asked import DEFAULT_MAX_DIES, WAYS, Asked, layout_of, parse_asked
from ascendsim.models.layouts import layouts_of, usual_counts
from ascendsim.models.memory import usable_bytes
from ascendsim.models.planning.points import Point, Points
from ascendsim.models.planning.search import MOST_SIMULATED, Search
from ascendsim.models.subject import ModelStep
from ascendsim.models.verbs import (
    config_of,
    linked_devices,
    stand_ins,
    subject_of,
    without_sweeping,
)
from ascendsim.ops.ir.options import parse_count
from ascendsim.reports.results.model_comparison import doubts
from ascendsim.reports.results.plan import Plan
from ascendsim.reports.summary.model import Layout
from ascendsim.reports.summary.plan import Choice, Estimate, Goal, ProductPlan

MOST_DIES = 8192


@dataclass(frozen=True)
class _Task:
    """One product's search, in a form that can be sent to another process."""

    source: str
    given: dict[str, Any]
    asked: Asked
    goal: Goal
    pinned: Mapping[str, int]
    device: Device
    flags: tuple[str, ...]  # Those that name the device and its system.


def _milliseconds(flag: str, given: Any) -> float | None:
    if given is None:
        return None
    is_time = isinstance(given, Real) and not isinstance(given, bool) and isfinite(given)
    need(is_time and given > 0, f"{flag} is {excerpt(given)}. Give milliseconds, such as 50.")
    return float(given)


def _legal(subject: ModelStep, pinned: Mapping[str, int], most_dies: int) -> Iterator[Layout]:
    least = (layout_of(pinned) or Layout()).dies
    more = (least * n for n in usual_counts(most_dies // least))
    for dies in sorted({most_dies, *usual_counts(most_dies), *more}):
        kept = (
            x for x in layouts_of(dies) if all(getattr(x, way) == n for way, n in pinned.items())
        )
        yield from (x for x in kept if not subject.rule_against(x))


def _layouts(subject: ModelStep, task: _Task) -> Iterator[Layout]:
    """The legal ones that can hold the weights."""
    device, goal = task.device, task.goal
    weight_bytes = subject.held(subject.precision.on(device)).weight_bytes
    # Replicas that share nothing serve no more for each die than one does.
    copies_pay = goal.batch or "dp" in task.pinned or subject.has_experts
    for layout in _legal(subject, task.pinned, min(goal.max_dies, device.system.dies)):
        if weight_bytes <= layout.dies * usable_bytes(device, subject.is_served):
            yield from [layout] * bool(layout.dp == 1 or copies_pay)


def _check_pinned(subject: ModelStep, pinned: Mapping[str, int], goal: Goal) -> None:
    if (least := layout_of(pinned)) and not any(_legal(subject, pinned, goal.max_dies)):
        legal = next(_legal(subject, pinned, max(4 * least.dies, DEFAULT_MAX_DIES)), least)
        subject.asking(replace(subject.asked, layout=legal)).check_layout()
        raise InputError(f"{legal.flags} takes {legal.dies:,} dies. Raise --max-dies to that.")


def _command(task: _Task, subject: ModelStep, point: Point) -> str:
    asked = replace(task.asked, batch=point.batch, context=subject.context, layout=None)
    asked = replace(asked, micro_batch=point.micro_batch or asked.micro_batch)
    given = {name: x for name, x in vars(asked).items() if x != getattr(Asked, name)}
    given = {"batch": point.batch} | given | (point.layout.ways or {"tp": 1})
    pairs = ((f"--{name.replace('_', '-')}", x) for name, x in given.items())
    words = [str(word) for pair in pairs for word in pair if word is not True]
    return shlex.join(["ascendsim", "model", task.source, *words, *task.flags])


def _no_room(subject: ModelStep, task: _Task) -> str:
    cause = f"No legal layout of up to {task.goal.max_dies:,} dies holds it."
    if (layout := subject.holding(task.device)) and layout.dies > task.goal.max_dies:
        return f"{cause} {layout.dies:,} do, with {layout}. Raise --max-dies."
    if layout:
        return f"{cause} With {layout} it fits. Leave out the flags of the layout."
    least = ceil(subject.least_dies(task.device))
    return f"{cause} It needs the memory of {least:,} or more. Take a shorter --context."


@without_sweeping()
def _planned(
    task: _Task,
    progress: Callable[[int], None] = lambda done: None,
    subject: ModelStep | None = None,
) -> tuple[ProductPlan, list[str]]:
    """With its notes."""
    subject, device = subject or subject_of(task.source, task.given, task.asked), task.device
    empty = ProductPlan(device.name, device.product)
    if refusals := subject.refusals(device):
        return replace(empty, cause=refusals[0].message), []
    search = Search(
        points := Points(subject, device), layouts := list(_layouts(subject, task)), task.goal
    )
    search.run(progress)

    def choice(point: Point) -> Choice:
        step_ms, prompt = points.step_us(point) / 1e3, search.prompt(point.layout)
        first_ms = points.step_us(prompt) / 1e3 if prompt else None
        return Choice(
            **vars(point.layout), batch=point.batch, step_us=points.step_us(point),
            micro_batch=subject.asked.micro_batch or point.micro_batch,
            tokens_per_s_per_die=points.rate(point),
            tpot_ms=step_ms / subject.gained_tokens if subject.kind == "decode" else None,
            ttft_ms=step_ms if subject.kind == "prefill" else first_ms,
            memory_bytes=points.memory(point).total_bytes, bound=points.runs[point].step_bound,
            limit=search.candidates.limit(point), command=_command(task, subject, point),
        )  # fmt: skip

    found = search.found()[:4]
    first = found[0] if found else search.nearest()
    if first is None:
        return replace(empty, cause=_no_room(subject, task)), []
    frontier = (Estimate(*x[:2], points.step_us(x), points.rate(x)) for x in search.frontier())
    plan = replace(
        empty, **{"best" if found else "nearest": choice(first)},  # type: ignore[arg-type]
        runners_up=tuple(map(choice, found[1:])), frontier=tuple(frontier), layouts=len(layouts),
        simulated=len(points.runs),
    )  # fmt: skip
    return plan, list(doubts({device.product: points.runs[first]}))


def _all_planned(
    tasks: list[_Task], subject: ModelStep, executor: Executor | None
) -> Iterator[tuple[ProductPlan, list[str]]]:
    futures = [executor.submit(_planned, task) for task in tasks] if executor else []
    try:
        with shown("planning") as progress:

            def report(number: int, done: int) -> None:
                progress(number * MOST_SIMULATED + done, len(tasks) * MOST_SIMULATED)

            for n, task in enumerate(tasks):
                report(n, 0)
                yield (
                    futures[n].result() if futures else _planned(task, partial(report, n), subject)
                )
    finally:
        for future in futures:
            future.cancel()


def plan(
    config: str | os.PathLike[str],
    *,
    context: int | None = None,
    tpot_ms: float | None = None,
    ttft_ms: float | None = None,
    max_dies: int = DEFAULT_MAX_DIES,
    system: SystemLike | None = None,
    devices: Iterable[DeviceLike] | DeviceLike | None = None,
    device: Iterable[DeviceLike] | DeviceLike | None = None,
    jobs: int = 1,
    executor: Executor | None = None,
    **flags: Any,
) -> Plan:
    """The dies, layout and batch with most tokens a second and die, on each product.

    It takes the other keywords of `model` too. Any of batch, tp, dp, pp and ep that is given is
    kept. With `jobs` processes or an executor, the products are searched side by side.
    """
    check_executor(executor)
    need(parse_count("--jobs", jobs) <= MAX_JOBS, f"--jobs is at most {MAX_JOBS}. Take fewer.")
    need(jobs == 1 or not executor, "an executor has its own processes. Leave jobs out.")
    need(context is not None, "a plan is for one length of sequence. Give --context.")
    goal = Goal(
        parse_count("--max-dies", max_dies), _milliseconds("--tpot-ms", tpot_ms),
        _milliseconds("--ttft-ms", ttft_ms),
    )  # fmt: skip
    need(goal.max_dies <= MOST_DIES, f"--max-dies is at most {MOST_DIES:,}. Take fewer.")
    if goal.ttft_ms and not (goal.tpot_ms or flags.get("tokens") or flags.get("draft")):
        flags["tokens"] = context
    asked = parse_asked(context=context, **flags)
    pinned = {x: getattr(asked.layout, x) for x in WAYS if flags.get(x)}
    goal = replace(goal, batch=asked.batch if flags.get("batch") else None)
    if asked.train:
        need(goal.batch, "a plan for training keeps the global batch. Give --batch.")
        need(not (goal.tpot_ms or goal.ttft_ms), "training has no latency. Leave its target out.")
    chosen = linked_devices(devices if device is None else device, system)
    source, given = config_of(config)
    subject = subject_of(source, given, asked := replace(asked, layout=None))
    _check_pinned(subject, pinned, goal)
    if subject.kind != "decode" and goal.tpot_ms:
        raise InputError(
            f"--tpot-ms bounds a decode, and this step is: {subject.kind}. Use --ttft-ms."
        )
    named = ("--system", os.fspath(system)) if isinstance(system, str | os.PathLike) else ()
    tasks = [
        _Task(source, given, asked, goal, pinned, x, ("--device", name, *named))
        for name, x in chosen.items()
    ]
    with processes(jobs) as pool:
        plans, notes = zip(*_all_planned(tasks, subject, executor or pool), strict=True)
    every = [*stand_ins(subject, chosen), *subject.notes, *(x for own in notes for x in own)]
    every += ["Add your system's file to each command, with --system."] * bool(system and not named)
    return Plan(subject.step(), goal, dict(zip(chosen, plans, strict=True)), every)
