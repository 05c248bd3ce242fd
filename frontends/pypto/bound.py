"""A PyPTO kernel on its operands, as the subject of a verb."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import FunctionType
from typing import Any

from ascendsim.api.constants import Constant, constants_of, feeds
from ascendsim.api.deferred import Span, deferred
from ascendsim.api.functions import Variables, reachable, rewriting
from ascendsim.api.loops import loop_round, shape_loops
from ascendsim.api.overriding import set_constants
from ascendsim.api.profiles import profile
from ascendsim.configs.errors import need
from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.sites import (
    Choices,
    Line,
    Params,
    Site,
    check_like,
    is_constant,
    unknown_constant,
)
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Kernel, Trace
from ascendsim.pypto.editor import PyptoEditor
from ascendsim.pypto.equivalence import Reference
from ascendsim.pypto.new_setters import insertions, setter_sites
from ascendsim.pypto.parameters import arrays_of, storages_of
from ascendsim.pypto.sites import parse_choices
from ascendsim.pypto.tracing import Body, trace_for_verdict
from ascendsim.simulator.values.sameness import is_lowered

_LOOPS = "loop", "loop_unroll", "range"
_MOST_EXPLORED = 8
_MOST_KEPT_BYTES = 1 << 16


@dataclass(frozen=True, eq=False)
class BoundKernel(Subject):
    """It is traced once for all devices, unless it asks for its own."""

    body: Body
    options: Options
    given: Mapping[str, Any] | None = None  # A tuner's choices, from the caller.
    params: Params | None = None  # None unless it is being tuned.
    then: tuple[Context, Variables] | None = None  # What it saw at its launch, if that is past.
    _portable: dict[Need, Trace] = field(default_factory=dict, init=False)
    _references: dict[int, Reference] = field(default_factory=dict, init=False)  # By device.

    editor = PyptoEditor()

    @cached_property
    def _functions(self) -> list[FunctionType]:
        return reachable(self.body.function) if self.body.function else []

    @contextmanager
    def _as_launched(self) -> Iterator[None]:
        with self.then[1].in_force() if self.then else nullcontext():
            yield

    @cached_property
    def constants(self) -> list[Constant]:
        with self._as_launched():
            return constants_of(self._functions, self.body.passed) if self._functions else []

    @property
    def searchable(self) -> Collection[str]:
        return [x.name for x in self.constants]

    def searching(self, params: Params) -> BoundKernel:
        names = {x.name: x.value for x in self.constants} if params else {}
        for name in params.keys() - names:
            raise unknown_constant(name, names)
        for name in params:
            check_like(name, names[name], params[name] or ())
            is_size = type(names[name]) is int and names[name] > 0
            need(
                params[name] or is_size, f"{name} is no size. List its values, as in {name}=A,B,C."
            )
        return replace(self, params=params)

    def bare_loop_round(self, line: Line) -> Line | None:
        if (loop := loop_round(line, _LOOPS[:2])) is None:
            return None
        is_named = any(feeds(x, line.file, loop) for x in self._loop_sizes)
        return None if is_named else Line(line.file, loop.lineno)

    @cached_property
    def _loop_sizes(self) -> list[Constant]:
        shaping = shape_loops(self._functions, _LOOPS)
        sizes = [x for x in self.constants if type(x.value) is int and x.value > 0]
        return [x for x in sizes if x.word in shaping and not x.follows(sizes)]

    def exploring(self) -> BoundKernel:
        names = [x.name for x in self._loop_sizes]
        return replace(self, params=dict.fromkeys(names[:_MOST_EXPLORED]))

    def frozen(self, steering: Collection[int]) -> BoundKernel:
        """For use after the script has gone on, and changed its settings, variables and lengths.
        Only the arguments that steer it, and short indices, keep their values."""
        operands, firsts = self.body.operands, storages_of(self.body.operands)
        indices = (
            x for x in operands.values() if x.spec.dtype.kind == "i" and x.spec.dtype.bits > 16
        )
        small = (x.array for x in indices if x.spec.size_bytes <= _MOST_KEPT_BYTES)
        arrays = (*small, *(operands[firsts[storage]].array for storage in steering))
        copies = {Span.of(array): array.copy() for array in arrays if array is not None}
        kept = {
            name: x._replace(
                array=copies.get(x.memory) if x.memory else None, alias=x.key_of(name), given=None
            )
            for name, x in operands.items()
        }
        then = copy_context(), Variables(self._functions)
        return replace(self, body=replace(self.body, operands=kept), then=then)

    def _constant_sites(self, choices: Mapping[str, Any]) -> dict[Site, set[Any]]:
        params = self.params or {}
        asked = (x for x in (self.constants if params else ()) if x.name in params)
        sites: dict[str, Site] = {}  # Several modules may import one constant.
        for site in (x.site(_hashable(params[x.name]) or None) for x in asked):
            sites.setdefault(site.key, site)
        return {x: {_hashable(choices.get(key, x.detail.value))} for key, x in sites.items()}

    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        if choices is not None:
            with redirect_stdout(io.StringIO()):
                return self._traced(device, choices, need)[0]
        if need in self._portable:
            return self._portable[need]
        if self.given is not None:
            tuned = replace(self, params={})
            # Where a setter could be added depends on the shapes that the constants give.
            constants = Choices({key: x for key, x in self.given.items() if is_constant(key)})
            own = tuned.trace(device, constants, Need.VERDICT).launches[0].kernel
            sites = [*own.sites, *(x.site() for x in self.constants)]
            choices = parse_choices(self.given, sites) if own.dataflow else constants
        trace, is_portable = self._traced(device, choices, need)
        if choices is None and need is not Need.VERDICT_ALONE:
            trace = replace(trace, again=self.frozen(trace.launches[0].kernel.steering))
        return self._portable.setdefault(need, trace) if is_portable else trace

    def _traced(self, device: Device, choices: Choices | None, need: Need) -> tuple[Trace, bool]:
        arrays = arrays_of(self.body.operands) if need is Need.VALUES else None
        wanted = choices or Choices()
        has_constants = any(map(is_constant, wanted))
        values = {
            x: wanted[x.site().key]
            for x in (self.constants if has_constants else ())
            if x.site().key in wanted
        }
        context = self.then[0].copy() if self.then else copy_context()
        kernel, is_portable = context.run(
            self._kernel, device, choices, values, need, arrays is None
        )
        if self.params is not None:
            new = setter_sites(kernel, self._functions) | self._constant_sites(wanted)
            kernel = replace(kernel, sites={**kernel.sites, **new})
        # The caller's own choices need no proof.
        if values and self.params is not None and self.given is None:
            self._insist(kernel, device, values, is_proven=need is not Need.TRIAL)
        return Trace.of(kernel, arrays), is_portable

    def _insist(
        self, kernel: Kernel, device: Device, values: dict[Constant, Any], is_proven: bool
    ) -> None:
        """Raises InputError if the kernel under these values may give another result."""
        reference = self._reference(device)
        reference.insist_on_its_reach(kernel)
        for constant, value in values.items():
            if is_lowered(constant.value, value) and (constant, value) not in reference.whole:
                # Another constant's new shapes would hide it, so it is changed alone.
                alone = kernel if len(values) == 1 else self._with(device, {constant: value})
                reference.insist_on_its_steps(alone, (constant, value))
        reference.insist_on_its_values(kernel, tuple(map(_hashable, values.items())), is_proven)

    def _with(self, device: Device, values: dict[Constant, Any]) -> Kernel:
        choices = Choices({x.site().key: value for x, value in values.items()})
        context = self.then[0].copy() if self.then else copy_context()
        return context.run(self._kernel, device, choices, values, Need.TRIAL, True)[0]

    def _kernel(
        self,
        device: Device,
        choices: Choices | None,
        values: dict[Constant, Any],
        need: Need,
        folds: bool,
    ) -> tuple[Kernel, bool]:
        functions, passed = self._functions if choices else [], self.body.passed
        passed = {**passed, **{x.name: y for x, y in values.items() if x.home == "parameter"}}
        variables = self.then[1] if self.then else Variables(functions)
        with variables.in_force(), deferred.paused() if self.then else nullcontext():
            rewrites = set_constants(values, functions)
            for function, rewrite in insertions(choices or {}, functions):
                rewrites.setdefault(function, []).append(rewrite)
            with rewriting(rewrites), profile(device) as opened:
                code = functions[0].__code__ if functions and self.body.code else self.body.code
                body = replace(self.body, choices=choices, code=code, passed=passed)
                kernel = trace_for_verdict(
                    body, device, self.options, folds, need is not Need.TRIAL
                )
        return kernel, not opened.consulted

    def _reference(self, device: Device) -> Reference:
        if id(device) not in self._references:
            own = self._with(device, {})
            self._references[id(device)] = Reference(own, self.body.operands, device)
        return self._references[id(device)]


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value
