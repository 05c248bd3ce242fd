"""The verbs, for a kernel in place of an op's name."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any

from ascendsim.api.kernel_tuner import DEFAULT_BUDGET_S, KernelTuner, Launch
from ascendsim.api.path import Traceable, outcome
from ascendsim.api.profiles import profile
from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.configs.model import Device
from ascendsim.ops.ir.binding import OPTION_NAMES
from ascendsim.ops.ir.options import (
    parse_count,
    parse_cube_tile,
    parse_flag,
    parse_options,
    parse_tile,
)
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import integers
from ascendsim.ops.ir.trace import CUBE_TILE, MERGES, UNCACHED, UNROLL, VEC_TILE, Choices, Traced
from ascendsim.ops.stacks.pypto.rules.kernel import KernelRules
from ascendsim.reports.results.comparison import Comparison, twin_notes
from ascendsim.reports.results.kernel_tuning import KernelTuning
from ascendsim.reports.results.result import Result, RuleError, Verdict
from ascendsim.simulator.measured.trust import order_notes

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future


def _parse_choices(given: Any) -> Choices | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise InputError(
            "a kernel sets its own tiles, so its tile is the `best.tile` that `tune` gives, or "
            f"nothing. It cannot be {excerpt(given)}."
        )
    parsers: dict[str, Callable[[Any], Any]] = {
        VEC_TILE: parse_tile,
        CUBE_TILE: parse_cube_tile,
        UNROLL: lambda factors: integers(factors, UNROLL, "(4, 1)"),
        UNCACHED: partial(parse_flag, UNCACHED),
        **{kind: partial(parse_count, kind) for kind in MERGES},
    }
    kinds = {key: next((x for x in parsers if x in str(key).split()), None) for key in given}
    return Choices(
        {key: parsers[kind](given[key]) if kind else None for key, kind in kinds.items()}
    )


class KernelCall:
    """A kernel on its operands. It is traced once, unless it asks which device it is on."""

    def __init__(
        self, kernel: Traceable, operands: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        self._kernel, self._operands = kernel, operands
        self._given, keywords, self._choices = dict(keywords), dict(keywords), None
        if "tile" not in kernel.parameters or isinstance(keywords.get("tile"), Choices):
            self._choices = _parse_choices(keywords.pop("tile", None))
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
            found = self._kernel.trace(
                self._operands, self._keywords, device, self.options, values, self._choices
            )
        if found[0].trace is not None:
            keys = [site.key for site in found[0].sites]
            for key in (self._choices or {}).keys() - set(keys):
                raise unknown("site", key, keys)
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

    def tune(self, device: Device, budget_s: float, executor: Executor | None) -> KernelTuning:
        if self._choices is not None:
            raise InputError("tune starts from the kernel's own tiles. Leave tile out.")

        def retrace(choices: Choices | None, surveys: bool) -> Traced:
            given = self._operands, self._keywords, device, self.options, False, choices, surveys
            with profile(device), redirect_stdout(io.StringIO()):
                return self._kernel.trace(*given)[0]

        launch = Launch(retrace(None, True), retrace)
        return KernelTuner([launch], device, self.options, executor).tune(budget_s)

    def _tuned(self, device: Device, executor: Executor | None) -> KernelCall:
        try:
            choices = self.tune(device, DEFAULT_BUDGET_S, executor).best.tile
        except RuleError:
            choices = None
        return KernelCall(
            self._kernel,
            self._operands,
            self._given | ({} if choices is None else {"tile": choices}),
        )

    def compare(
        self,
        devices: Mapping[str, Device],
        executor: Executor | None,
        tuned: bool = False,
        values: bool = True,
    ) -> Comparison:
        """Values come from the first device that takes the kernel."""
        traces = {
            name: (self._tuned(device, executor) if tuned else self).traced(device, values)
            for name, device in devices.items()
        }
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
