"""The jit decorator: traces a kernel on its operands, and launches it."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial, update_wrapper
from types import CodeType
from typing import Any

from ascendsim import launching
from ascendsim.configs.errors import InputError, SimError
from ascendsim.configs.model import Device
from ascendsim.launching import place_of
from ascendsim.ops.ir.op import MeaninglessCallError
from ascendsim.ops.ir.options import Options, parse_options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import View, dense_strides
from ascendsim.ops.rules.traced import Line, Traced, Use
from ascendsim.profiles import current_profile, record
from ascendsim.pypto import settings
from ascendsim.pypto.folding.varying import UnfoldableError
from ascendsim.pypto.parameters import Passed, operands_of
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import Tracer, running
from ascendsim.pypto.traps import check_outputs, check_reads
from ascendsim.reports.text import printable
from ascendsim.simulator.values.memory import as_storage


class Kernel(launching.Traceable):
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options  # Read at each call: scripts edit them.
        self._warned: set[str] = set()
        update_wrapper(self, function)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self
        bound = Kernel(self._function.__get__(instance), self._options)
        bound._warned = self._warned
        return bound

    @property
    def parameters(self) -> Collection[str]:
        return inspect.signature(self._function).parameters

    @cached_property
    def _code(self) -> CodeType:
        code: CodeType = inspect.unwrap(self._function).__code__
        return code

    @cached_property
    def _annotations(self) -> dict[str, Any]:
        try:
            return inspect.get_annotations(inspect.unwrap(self._function), eval_str=True)
        except NameError:  # They name locals that are gone, so the arguments go unchecked.
            return {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if running.get() is not None:  # One kernel calls another: it is inlined.
            return self._function(*arguments, **keywords)
        profile = current_profile()
        device, options = profile.device, parse_options({"runtime": "pypto"} | profile.options)
        rules = launching.KernelRules(device, options)
        inspect.signature(self._function).bind(*arguments, **keywords)
        traced, arrays = self.trace(
            arguments, keywords, device, options, profile.values, rules.insist
        )
        result = launching.launch(traced, rules, arrays)
        record(result)
        for finding in traced.findings:
            if finding.message not in self._warned:
                self._warned.add(finding.message)
                print(f"warning: {printable(finding.message)}", file=sys.stderr)
        return None

    def trace(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        device: Device,
        options: Options,
        values: bool,
        on_use: Callable[[Use], object] = lambda use: None,
    ) -> tuple[Traced, dict[str, Array] | None]:
        """And the memory of each tensor, if `values` are wanted and every one has them.

        Nothing is written yet. For values the body runs once an iteration, as plain Python does.
        """
        signature = inspect.signature(self._function)
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise InputError(f"{self._code.co_name} takes {names}: {error}.") from None
        notes: tuple[str, ...] = ()
        with self._placing_errors():
            operands = operands_of(bound.arguments, self._annotations)
            values = values and all(x.array is not None for x in operands.values())
            if not values:
                try:
                    return self._traced(bound, operands, Tracer(device, options, True, on_use))[
                        0
                    ], None
                except UnfoldableError as obstacle:
                    notes = (f"Its loops were run iteration by iteration, because {obstacle}.",)
            traced, arrays = self._traced(bound, operands, Tracer(device, options, False, on_use))
        return replace(traced, notes=notes + traced.notes), arrays if values else None

    def _traced(
        self, bound: inspect.BoundArguments, operands: Mapping[str, Passed], tracer: Tracer
    ) -> tuple[Traced, dict[str, Array]]:
        outer, token, trace = settings.current.get(), running.set(tracer), None
        try:
            storages, arrays = _bind(tracer, bound, operands)
            settings.set_options(**self._options)
            self._function(*bound.args, **bound.kwargs)
            tracer.note(settings.current.get().options)
            trace, allocations = (tracer.folder or tracer.recorder).trace()
            check_reads(tracer, trace, allocations)
            check_outputs(tracer, trace, self._code, storages)
        except MeaninglessCallError:  # The rules will say what is wrong with the last use.
            pass
        except Exception as error:
            if isinstance(error, SimError) and not error.place:
                error.place = place_of(self._line_of(error, tracer.lines))
            raise
        finally:
            running.reset(token)
            settings.current.set(outer)
        name, unmodelled = self._code.co_name, ", ".join(sorted(tracer.unmodelled))
        return Traced(
            name,
            f"{name}({', '.join(str(operand.spec) for operand in operands.values())})",
            trace,
            tuple(use for use, _ in tracer.uses.values()),
            tracer.lines,
            tuple(tracer.findings.values()),
            (f"Options that were set but are not modelled: {unmodelled}.",) * bool(unmodelled),
        ), arrays

    @contextmanager
    def _placing_errors(self) -> Iterator[None]:
        try:
            yield
        except SimError as error:
            error.place = error.place or place_of(self._line_of(error, {}))
            raise

    def _line_of(self, error: SimError, lines: Mapping[str, Line]) -> Line:
        """The line of the instruction that failed, or else the user's innermost line."""
        line = Line(self._code.co_filename, self._code.co_firstlineno)
        for frame, number in traceback.walk_tb(error.__traceback__):
            if not frame.f_globals.get("__name__", "").startswith(("ascendsim.", "contextlib")):
                line = Line(frame.f_code.co_filename, number)
        return launching.failed_line(error, lines) or line


def _bind(
    tracer: Tracer, bound: inspect.BoundArguments, operands: Mapping[str, Passed]
) -> tuple[dict[str, int], dict[str, Array]]:
    """Puts tensors in the operands' places. Gives each one's storage, and each storage's array."""
    storages, arrays, by_memory = {}, {}, dict[Hashable, int]()
    for name, (own, shape, array) in operands.items():
        memory = name if array is None else (array.ctypes.data, array.nbytes)
        if memory not in by_memory:  # One array passed twice is one storage.
            by_memory[memory] = tracer.recorder.argument(own).storage
            tracer.steering.argument(
                by_memory[memory], name, None if array is None else as_storage(array)
            )
            if array is not None:
                arrays[name] = array
        storages[name] = by_memory[memory]
        view = View(own.shape, own.dtype, own.format, storages[name], dense_strides(own.shape))
        bound.arguments[name] = Tensor._of(view, shape, window=True)
        bound.arguments[name].name = name
    return storages, arrays


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Makes a kernel of a function. It is called with arrays and writes its outputs in place."""
    return partial(jit, **options) if func is None else Kernel(func, options)
