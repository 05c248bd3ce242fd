"""The verbs, for a kernel in place of an op's name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ascendsim.configs.errors import unknown
from ascendsim.configs.model import Device
from ascendsim.kernel_rules import KernelRules
from ascendsim.launching import Traceable, outcome
from ascendsim.ops.ir.binding import OPTION_NAMES
from ascendsim.ops.ir.options import parse_options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.rules.traced import Traced
from ascendsim.profiles import profile
from ascendsim.reports.comparison import Comparison, twin_notes
from ascendsim.reports.result import Result, RuleError, Verdict
from ascendsim.reports.trust import order_notes

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future


class KernelCall:
    """A kernel on its operands. It is traced once, unless it asks which device it is on."""

    def __init__(
        self, kernel: Traceable, operands: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        self._kernel, self._operands = kernel, operands
        self._keywords = {name: x for name, x in keywords.items() if name in kernel.parameters}
        others = {name: x for name, x in keywords.items() if name not in kernel.parameters}
        for name in others.keys() - set(OPTION_NAMES):
            raise unknown("keyword", name, (*kernel.parameters, "device", *OPTION_NAMES))
        given = {name: x for name, x in others.items() if x is not None}
        self.options = parse_options({"runtime": "pypto"} | given)
        self._traced: tuple[Traced, dict[str, Array] | None] | None = None

    def traced(self, device: Device, values: bool) -> tuple[Traced, dict[str, Array] | None]:
        if self._traced is not None:
            return self._traced
        with profile(device) as opened:
            found = self._kernel.trace(self._operands, self._keywords, device, self.options, values)
        self._traced = None if opened.consulted else found
        return found

    def check(self, device: Device) -> Verdict:
        return Verdict(KernelRules(device, self.options).check(self.traced(device, False)[0]))

    def simulate(self, device: Device) -> Result:
        traced, arrays = self.traced(device, True)
        found = outcome(traced, device, self.options, arrays)
        if isinstance(found, Verdict):
            raise RuleError(found)
        return found

    def compare(self, devices: Mapping[str, Device], executor: Executor | None) -> Comparison:
        """Values come from the first device that takes the kernel."""
        traces = {name: self.traced(device, True) for name, device in devices.items()}
        found: dict[str, Result | Verdict | Future[Result | Verdict]] = {}
        outputs: tuple[Array, ...] | None = None
        for name, (traced, arrays) in traces.items():
            if arrays is not None and outputs is None:
                first = found[name] = outcome(traced, devices[name], self.options, arrays)
                outputs = first.outputs if isinstance(first, Result) else None
            elif executor is not None:
                found[name] = executor.submit(outcome, traced, devices[name], self.options)
            else:
                found[name] = outcome(traced, devices[name], self.options)
        done = {n: x if isinstance(x, Result | Verdict) else x.result() for n, x in found.items()}
        results = {
            name: Result(x._run, list(outputs or ()), x._explainer)
            for name, x in done.items()
            if isinstance(x, Result)
        }
        refused = {name: x for name, x in done.items() if isinstance(x, Verdict)}
        notes = twin_notes(dict(devices)) + order_notes([x._run for x in results.values()])
        return Comparison(traced.call, results, refused, notes)
