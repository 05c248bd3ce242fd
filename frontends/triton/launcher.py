"""`kernel[grid]`: a script calls it, and the verbs take it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ascendsim.api.calling import accounted_for, launch_or_capture, say_once
from ascendsim.api.deferred import deferred
from ascendsim.api.path import judged, run, verdict_of
from ascendsim.api.profiles import Gate, Profile, current_profile, record
from ascendsim.configs.errors import InputError, SimError, excerpt
from ascendsim.configs.model import Device
from ascendsim.ops.ir.binding import OPTION_NAMES
from ascendsim.ops.ir.options import Options, parse_options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.sites import user_line
from ascendsim.ops.ir.subject import Bindable, Subject
from ascendsim.ops.ir.tensors import Spec
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.ops.rules.rule import WRONG_RESULT
from ascendsim.ops.stacks.triton.launch import TritonKernel
from ascendsim.reports.results.result import Result
from ascendsim.triton.arguments import ShapeOnly
from ascendsim.triton.failures import CompilationError
from ascendsim.triton.subject import BoundLaunch
from ascendsim.triton.tracing import Settled, compute, with_fault

if TYPE_CHECKING:
    from ascendsim.triton.decorators import KernelInterface

_MOST_REMEMBERED = 64  # Timed launches of one function. Scripts repeat a launch to measure it.


def _options(given: Mapping[str, Any]) -> Options:
    options = parse_options({**given, "runtime": "triton"})
    for name in ("buffers", "inplace", "grid"):
        if getattr(options, name):
            raise InputError(f"a Triton kernel's own code and launch decide {name}. Leave it out.")
    return options


class Launcher(Bindable):
    def __init__(self, kernel: KernelInterface, grid: Any) -> None:
        self._kernel, self._grid = kernel, grid

    @property
    def parameters(self) -> Collection[str]:
        return self._kernel.parameters

    def _bound(
        self, operands: Sequence[Any], keywords: Mapping[str, Any], options: Options
    ) -> BoundLaunch:
        source, names = self._kernel.source, self._kernel.arg_names
        if len(operands) > len(names) or (twice := keywords.keys() & set(names[: len(operands)])):
            slip = (
                "too many are given"
                if len(operands) > len(names)
                else f"{min(twice)} is given twice"
            )
            raise InputError(f"{source.function.__name__} takes {', '.join(names)}: {slip}.")
        parameters = source.signature.parameters.values()
        named = {x.name: x.default for x in parameters if x.default is not x.empty}
        named |= dict(zip(names, operands, strict=False)) | dict(keywords)
        for name, x in named.items():
            named[name] = ShapeOnly(x.shape, x.dtype) if isinstance(x, Spec) else x
        return BoundLaunch(self._kernel, self._grid, named, options, user_line())

    def bind(self, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Subject:
        keywords = dict(keywords)
        ours = {
            x: keywords.pop(x)
            for x in (*OPTION_NAMES, "tile")
            if x in keywords and x not in self.parameters
        }
        if ours.get("runtime") not in (None, "triton"):
            raise InputError("a Triton kernel runs only under runtime=triton. Leave runtime out.")
        if not isinstance(choices := ours.pop("tile", None), Mapping | None):
            raise InputError(
                "a Triton kernel's blocks are set by its constexprs, as in BLOCK=1024. Its tile is "
                f"the `best.tile` that `tune` gives, or nothing. It cannot be {excerpt(choices)}."
            )
        return replace(self._bound(operands, keywords, _options(ours)), given=choices)

    def compile(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """`warmup`: it is refused as a launch would be, and nothing runs."""
        opened = current_profile()
        bound = self._bound(arguments, keywords, _options(opened.options))
        _insist(bound.settled(opened.device).bare(), opened)
        return CompiledKernel(self._kernel, bound.named)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with deferred.paused():
            bound = self._bound(arguments, keywords, _options(current_profile().options))
        launch_or_capture(partial(_launch, replace(bound, is_called=True)))
        return CompiledKernel(self._kernel, bound.named)


class CompiledKernel:
    """What a launch gives. It can be launched again with the arguments that are no constexprs."""

    def __init__(self, kernel: KernelInterface, named: Mapping[str, Any]) -> None:
        self._kernel, self.name = kernel, kernel.source.function.__name__
        self._constants = {x: named[x] for x in kernel.source.constexprs if x in named}
        self.metadata = SimpleNamespace(name=self.name, shared=0)

    def _init_handles(self) -> None:
        """There is no binary to load."""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        names = [x for x in self._kernel.arg_names if x not in self._kernel.source.constexprs]
        launcher = self._kernel[grid]
        return lambda *given, stream=None: launcher(
            **dict(zip(names, given, strict=False)), **self._constants
        )


def _refusal(kernel: TritonKernel, judgement: Judgement, opened: Profile) -> CompilationError:
    return CompilationError(verdict_of(Trace.of(kernel), judgement, opened.device))


def _insist(kernel: TritonKernel, opened: Profile) -> Judgement:
    """The script may catch the refusal, so a gate is told of it first."""
    judgement = judged(Trace.of(kernel), opened.device)
    if not judgement.ok:
        if opened.gate:
            opened.gate.judgements.append(judgement)
        raise _refusal(kernel, judgement, opened)
    return judgement


def _launch(bound: BoundLaunch) -> None:
    opened = current_profile()
    with accounted_for():
        if opened.gate and opened.gate.launches is not None:
            bound = bound.searching(
                {x: y for x, y in opened.gate.params.items() if x in bound.searchable}
            )
        if opened.gate and opened.gate.asks_compiler:
            bound = bound.asking_compiler()
        launch = bound.settled(opened.device)
        for hook in launch.named.get("pre_hooks", ()):
            hook(dict(launch.named))
        only_checks = bool(opened.gate and opened.gate.only_checks)
        key = None if only_checks else _likeness(launch, opened.device)
        kernel, result = launch.jit.timed.pop(key, None) or (
            bound.kernel(launch, opened.device, is_timed=not only_checks),
            None,
        )
        opened.consulted |= bool(kernel.mends or kernel.alternatives)
        _need_values(launch, kernel)
        if opened.gate and only_checks:
            _check(bound, launch, kernel, opened.gate)
        else:
            result = _time(bound, launch, kernel, opened, result)
            if key is not None:
                launch.jit.timed[key] = kernel, result
            if len(launch.jit.timed) > _MOST_REMEMBERED:
                del launch.jit.timed[next(iter(launch.jit.timed))]


def _likeness(launch: Settled, device: Device) -> Hashable | None:
    """Equal for launches that take the same time. None if a tensor's values decide that."""
    kernel, arguments = launch.bare(), launch.arguments
    if kernel.code is None or launch.steering or launch.compiled[1].follows_addresses:
        return None
    return (
        kernel.code, kernel.call, kernel.notes, kernel.switches, kernel.options,
        id(device),  # The result that is kept holds the device, so no other can get its id.
        *(x.tobytes() for x in arguments.values),
        *((x.size_bytes, x.data is None) for x in arguments.storages),
    )  # fmt: skip


def _need_values(launch: Settled, kernel: TritonKernel) -> None:
    storages = launch.arguments.storages
    specs = [x.name for x in storages if x.data is None]
    for number in sorted(launch.written - launch.steering) if specs and kernel.code else ():
        if storages[number].data is not None:
            name = storages[number].name
            raise InputError(
                f"{kernel.name} writes {name}, which cannot be computed, since {specs[0]} is given "
                f"by its shape alone. Pass {specs[0]} with values, or {name} as a spec too."
            )


def _check(bound: BoundLaunch, launch: Settled, kernel: TritonKernel, gate: Gate) -> None:
    """The script goes on past a refused kernel only if its true values can be had."""
    opened, number = current_profile(), len(gate.judgements)
    gate.judgements.append(judged(Trace.of(kernel), opened.device))
    gate.checked[kernel.call] = kernel
    if gate.launches is not None:
        gate.launches.append((kernel, bound.frozen(launch, keeps_values=True)))
    has_meaning = kernel.code and all(x.rule != WRONG_RESULT for x in kernel.findings)
    try:
        if has_meaning and launch.arguments.has_values:
            _values(launch, kernel, may_wait=gate.launches is not None)
    except SimError as error:
        kernel, has_meaning = with_fault(kernel, error), False
        gate.judgements[number] = judged(Trace.of(kernel), opened.device)
    if not has_meaning:
        gate.stopped_by = _refusal(kernel, gate.judgements[number], opened)
        raise gate.stopped_by


def _time(
    bound: BoundLaunch, launch: Settled, kernel: TritonKernel, opened: Profile, known: Result | None
) -> Result:
    judgement = _insist(kernel, opened)
    for finding in (x for x in judgement.findings if x.basis == "compiler"):
        say_once("warning", finding, launch.jit.warned)
    result = known or run(
        replace(Trace.of(kernel), again=bound.frozen(launch)), judgement, opened.device
    )
    try:
        if launch.arguments.has_values:
            _values(launch, kernel, may_wait=not (opened.values or kernel.options.exact))
    except SimError as error:
        _insist(with_fault(kernel, error), opened)
    record(result)
    return result


def _values(launch: Settled, kernel: TritonKernel, may_wait: bool) -> None:
    """They wait until they are read only if every read of them would be seen."""
    storages, tensors = launch.arguments.storages, launch.arguments.tensors
    arrays = {x.name: x.data for x in storages if x.data is not None}
    written = {storages[n].name for n in launch.written}
    watched = {name for name in arrays if may_wait and deferred.is_watched(tensors[name][1])}

    def later(now: Mapping[str, Array]) -> None:
        copies = [replace(x, data=now[x.name]) for x in storages]
        compute(kernel, replace(launch.operands, storages=copies))

    if written and watched >= written and not launch.compiled[1].follows_addresses:
        deferred.put_off(later, arrays, written, watched)
    else:
        launch.up_to_date(range(len(storages)))
        compute(kernel, launch.operands)
