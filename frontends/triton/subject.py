"""A Triton launch as the subject of a verb."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from ascendsim.api.computing import computed
from ascendsim.api.deferred import deferred
from ascendsim.api.functions import global_names
from ascendsim.api.operands import tensor_of
from ascendsim.configs.errors import SimError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.finding import has_error
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.sites import Choices, Line, Move, Params, unknown_constant
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Alternative, Trace
from ascendsim.ops.stacks.triton.launch import TritonKernel
from ascendsim.triton.arguments import ShapeOnly
from ascendsim.triton.autotuning import FIXED_GRID, WRITES_LESS, ranked
from ascendsim.triton.editor import GRID, TritonEditor, launch_line, passed_names
from ascendsim.triton.mends import fitting_sizes, mends_of
from ascendsim.triton.sites import Search, setting_of
from ascendsim.triton.tracing import Settled, compute, grid_of, with_fault

if TYPE_CHECKING:
    from ascendsim.triton.decorators import Autotuner, Config, KernelInterface


class _Values(dict[str, Any]):
    """A trace's arrays, with the launch that they belong to."""

    launch: Settled


@computed.register
def _computed(kernel: TritonKernel, programs: Any, timing: Any, arrays: Any) -> Any:
    launch = arrays.launch
    launch.up_to_date(range(len(launch.arguments.storages)))
    compute(kernel, launch.operands)
    return list(map(tensor_of, launch.outputs())), ()


@dataclass(frozen=True, eq=False)
class BoundLaunch(Subject):
    function: KernelInterface
    grid: Any
    named: dict[str, Any]
    options: Options
    caller: Line | None
    given: Mapping[str, Any] | None = None  # A tuner's choices, from the caller.
    params: Params | None = None  # None unless it is being tuned.
    # By device: the configs as they were ranked, and the tuner's search.
    _rankings: dict[int, dict[Autotuner, Any]] = field(default_factory=dict, init=False)
    _searches: dict[Hashable, Search] = field(default_factory=dict, init=False)
    is_called: bool = False  # By a script, in which an autotuner remembers its choices.
    asks_compiler: bool = False

    editor = TritonEditor()

    @property
    def searchable(self) -> Mapping[str, str]:
        """Each with its constexpr. A constant that the launch passes as one stands for it."""
        source = self.function.source
        return (
            {x: x for x in self.function.jit.constants.by_name}
            | passed_names(launch_line(self.caller, source), source)
            | {x: x for x in source.constexprs}
        )

    def searching(self, params: Params) -> BoundLaunch:
        known = self.searchable if params else {}
        for name in params.keys() - known.keys():
            raise unknown_constant(name, known)
        params = {known[name]: values for name, values in params.items()}
        # A constexpr whose values are listed needs no value of its own.
        listed = {x: own[0] for x, own in params.items() if own and self._is_unset(x)}
        return replace(self, params=params, named=self.named | listed)

    def _is_unset(self, name: str) -> bool:
        is_plain = self.function is self.function.jit
        return is_plain and name in self.function.source.constexprs and name not in self.named

    def asking_compiler(self) -> BoundLaunch:
        return replace(self, asks_compiler=True)

    def frozen(self, launch: Settled, keeps_values: bool = False) -> BoundLaunch:
        """For use after the script has gone on, and changed its tensors and variables. Those that
        steer it always keep their values."""
        named = dict(self.named)
        steering = launch.steering if launch.bare().code else ()
        for name, (storage, given) in launch.arguments.tensors.items():
            if storage in steering and not isinstance(given, ShapeOnly):
                named[name] = np.copy(given) if isinstance(given, np.ndarray) else given.clone()
            elif not keeps_values:
                own = launch.arguments.storages[storage]
                flat = ShapeOnly((own.size_bytes // own.dtype.size_bytes,), own.dtype)
                shape = tuple(getattr(given, "shape", ()))
                named[name] = replace(flat, shape=shape) if prod(shape) == flat.elements else flat
        return replace(self, named=named, grid=_with_cells_copied(self.grid))

    def _choose(self, device: Device, tuner: Autotuner, named: dict[str, Any]) -> Config:
        def under(config: Config) -> Settled:
            inner = tuner.fn.settle(named | config.all_kwargs(), {}, partial(self._choose, device))
            return Settled(tuner.jit, inner, grid_of(self.grid, inner), self.options)

        rankings = self._rankings.setdefault(id(device), {})
        if tuner not in rankings:
            rankings[tuner] = ranked(
                tuner, named, under, device, not self.is_called, not callable(self.grid)
            )
        best: Config = rankings[tuner][0][0]
        return best

    def settled(self, device: Device, forced: Mapping[str, Any] | None = None) -> Settled:
        forced = dict(forced or {})
        grid, jit = forced.pop(GRID, self.grid), self.function.jit
        constants = {x: forced.pop(x) for x in list(forced) if x in jit.constants.by_name}
        if constants:  # The configs are ranked first, on the code as it is written.
            self.settled(device)
        before = dict(jit.__globals__) if constants else {}
        with jit.constants.set_to(constants):
            named = self.function.settle(dict(self.named), forced, partial(self._choose, device))
            if constants and isinstance(grid, FunctionType):  # A frozen one has its own globals.
                new = {k: x for k, x in jit.__globals__.items() if x is not before.get(k)}
                grid = _with_cells_copied(grid, new if _is_beside(grid, jit.fn) else {})
            return Settled(jit, named, grid_of(grid, named), self.options, constants)

    def _search(self, device: Device) -> Search:
        if id(device) not in self._searches:
            own = self.settled(device)
            tuned = {
                x
                for ranking in self._rankings.get(id(device), {}).values()
                for x in ranking[0][0].kwargs
            }
            self._searches[id(device)] = Search(
                own, partial(self.settled, device), self.caller, self.params or {}, self.named,
                tuned, callable(self.grid), device,
            )  # fmt: skip
        return self._searches[id(device)]

    def kernel(self, launch: Settled, device: Device, is_timed: bool) -> TritonKernel:
        """With its mends, its configs and, if it is being tuned, its sites."""
        kernel = launch.kernel(is_timed)

        def changed(sizes: dict[str, Any]) -> Settled:
            own = {x: launch.named[x] for x in self.function.source.constexprs if x in self.named}
            return self.settled(device, own | dict(launch.constants) | sizes)

        rankings = self._rankings.get(id(device), {}).values()
        alternatives: list[Alternative] = [x for ranking in rankings for _, x in ranking]
        mends = dict(mends_of(launch, kernel, changed, device))
        kernel = replace(kernel, mends=mends, alternatives=tuple(alternatives))
        if any(x.refusal == WRITES_LESS for x in alternatives):
            heading = next(iter(kernel.lines.values()))
            kernel = replace(kernel, findings=(*kernel.findings, heading.holding(FIXED_GRID)))
        if self.asks_compiler and kernel.code:
            from ascendsim.triton.real_compiler import ask_compiler

            with launch.jit.constants.set_to(launch.constants):
                kernel = replace(kernel, answer=ask_compiler(launch, device))
        if self.params is None or kernel.code is None:
            return kernel
        search = self._search(device)
        start: Move = {}
        if "ub_overflow" in mends:
            start = search.move(fitting_sizes(launch, changed, device))
        elif kernel.is_past_the_grid_limit:
            start = search.move_to_fewer_programs()
        return replace(kernel, sites=search.sites_under(launch), first_move=start)

    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        if choices is None and self.given is not None:
            choices = Choices(self.given)
            launch = self.settled(device, {setting_of(key): x for key, x in choices.items()})
        else:
            is_proven = need is not Need.TRIAL
            launch = (
                self._search(device).under(choices, is_proven) if choices else self.settled(device)
            )
        if need is Need.TRIAL:
            kernel = launch.kernel()
        else:
            kernel = self.kernel(launch, device, is_timed=need is not Need.VERDICT_ALONE)
        if choices is not None:
            sites = {} if self.params is None else self._search(device).sites_under(launch)
            kernel = replace(kernel, choices=choices, sites=sites)
        is_own = choices is None and need is not Need.VERDICT_ALONE and kernel.code
        trace = replace(Trace.of(kernel), again=self.frozen(launch) if is_own else None)
        if not (kernel.code and launch.arguments.has_values) or has_error(kernel.findings):
            return trace
        if need is Need.VERDICT_ALONE and kernel.census:  # Races and stray indices show only now.
            try:
                launch.up_to_date(range(len(launch.arguments.storages)))
                with deferred.paused():
                    compute(kernel, launch.operands.on_copies(launch.written), is_trial=True)
            except SimError as error:
                return Trace.of(with_fault(kernel, error))
        if need is not Need.VALUES:
            return trace
        for hook in launch.named.get("pre_hooks", ()):
            hook(dict(launch.named))
        arrays = _Values({x.name: x.data for x in launch.arguments.storages})
        arrays.launch = launch
        return replace(trace, arrays=arrays)


def _is_beside(one: FunctionType, other: FunctionType) -> bool:
    return one.__code__.co_filename == other.__code__.co_filename


def _with_cells_copied(grid: Any, changed: Mapping[str, Any] | None = None) -> Any:
    """A function that still sees the variables as they are now, but for those `changed`."""
    if not isinstance(grid, FunctionType):
        return grid
    cells = tuple(CellType(x.cell_contents) for x in grid.__closure__ or ())
    names = {
        x: grid.__globals__[x]
        for x in ("__builtins__", *global_names(grid))
        if x in grid.__globals__
    }
    return FunctionType(grid.__code__, names | dict(changed or {}), None, grid.__defaults__, cells)
