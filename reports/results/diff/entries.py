"""What each kind of report has timed, and which of two reports' entries belong together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

from ascendsim.configs.errors import InputError
from ascendsim.reports.results.comparison import Comparison, Sweep
from ascendsim.reports.results.kernel_tuning import KernelTuning
from ascendsim.reports.results.model_comparison import ModelComparison
from ascendsim.reports.results.model_tuning import ModelTuning
from ascendsim.reports.results.report import Report
from ascendsim.reports.results.result import Result, Verdict
from ascendsim.reports.results.script import ScriptRun
from ascendsim.reports.results.tuning import Tuning
from ascendsim.reports.summary.model import Fit
from ascendsim.reports.summary.records import Run


@dataclass(frozen=True, eq=False)
class Entry:
    """The launches on one device, each with its count. There are none if the device refused."""

    asked: str  # The device, as the user named it.
    device: str
    launches: tuple[tuple[Run, int], ...]
    point: str = ""  # Of a sweep.
    fit: Fit | None = None  # Of a model.

    @property
    def name(self) -> str:
        return f"{self.asked} at {self.point}" if self.point else self.asked

    @property
    def runs(self) -> list[Run]:
        return [run for run, _ in self.launches]

    def total(self, amount: Callable[[Run], float]) -> float:
        return sum(amount(run) * count for run, count in self.launches)


def _alone(results: Iterable[Result], counts: Iterable[int]) -> list[Entry]:
    launches = tuple(zip((x._run for x in results), counts, strict=True))
    device = launches[0][0].device
    return [Entry(device, device, launches)]


def _compared(report: Comparison, point: str = "") -> Iterator[Entry]:
    fits = report.products if isinstance(report, ModelComparison) else {}
    for name, result in report.results.items():
        yield Entry(name, result.device, ((result._run, 1),), point, fits.get(name))
    for name, verdict in report.refused.items():
        yield Entry(name, verdict._check.device, (), point)


def entries_of(report: Report, where: str) -> list[Entry]:
    """A search counts with the best that it found."""
    if isinstance(report, Result):
        entries = _alone([report], [1])
    elif isinstance(report, Verdict) and not report.ok:
        entries = [Entry(report._check.device, report._check.device, ())]
    elif isinstance(report, Tuning | ModelTuning):
        entries = _alone([report.best], [1])
    elif isinstance(report, KernelTuning):
        entries = _alone(report._best, report._counts)
    elif isinstance(report, Comparison):
        entries = list(_compared(report))
    elif isinstance(report, Sweep):
        points = report.points.items()
        entries = [x for at, own in points for x in _compared(own, f"{report.over} = {at:,}")]
    elif isinstance(report, ScriptRun):
        entries = [
            Entry(name, own[0].device if own else name, tuple((x._run, 1) for x in own))
            for name, own in report._by_device.items()
        ]
    else:
        raise InputError(
            f"{where} is a {report.kind} report, which holds no simulated run to compare. Give "
            "reports of run, kernel, compare, tune or model."
        )
    return entries


def paired(before: list[Entry], after: list[Entry]) -> dict[Entry, Entry]:
    """By the device's name, or else by its chip. Two lone entries go together on any devices."""
    if len(before) == len(after) == 1:
        return {before[0]: after[0]}
    keys: tuple[Callable[[Entry], Hashable], ...] = (
        lambda x: (x.point, x.asked),
        lambda x: (x.point, x.device),
    )
    found: dict[Entry, Entry] = {}
    for key in keys:
        taken = set(found.values())
        free = {key(x): x for x in after if x not in taken}
        found |= {x: free.pop(key(x)) for x in before if x not in found and key(x) in free}
    return {x: found[x] for x in before if x in found}
