"""The jit decorator: binds arrays to a kernel's parameters, runs it and reports the launch."""

from __future__ import annotations

import dis
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cached_property, partial, update_wrapper
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError, SimError
from ascendsim.ops.ir.options import parse_options
from ascendsim.ops.ir.program import Array, Instruction
from ascendsim.ops.ir.tensors import View, spec
from ascendsim.profiles import current_profile, record
from ascendsim.pypto import settings
from ascendsim.pypto.enums import StatusType, own_dtype
from ascendsim.pypto.launch import TRAP, Launch, line_at, running
from ascendsim.pypto.scalars import SymbolicScalar
from ascendsim.pypto.tensors import Tensor
from ascendsim.reports.kernel_summary import report
from ascendsim.reports.result import Result
from ascendsim.reports.text import printable


def _array_of(name: str, given: Any) -> Array | None:
    """The caller's own memory, so that the kernel writes in place. None if it is no tensor."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(given, torch.Tensor):
        dtype, raw = parse_dtype(given.dtype), given.detach()
        given = (raw.view(torch.int16) if dtype is DType.BF16 else raw).numpy().view(dtype.numpy)
    if not isinstance(given, np.ndarray):
        return None
    if not (given.flags.c_contiguous and given.dtype.isnative):
        raise InputError(
            f"{name} must be contiguous and in this machine's byte order. Pass {name}.contiguous() "
            f"or np.ascontiguousarray({name})."
        )
    return given


def _shape_of(name: str, array: Array, declared: Tensor) -> list[int]:
    """Dynamic axes become symbolic. What the annotation fixes must match."""
    wanted, dtype = declared.shape or [...], parse_dtype(array.dtype)
    if ... not in wanted and any(isinstance(n, StatusType) for n in wanted):
        wanted.append(...)  # Such an annotation speaks only of the leading axes.
    if ... in wanted:
        at = wanted.index(...)
        wanted[at : at + 1] = [StatusType.STATIC] * (array.ndim - len(wanted) + 1)
    fixed = (
        (n, m) for n, m in zip(wanted, array.shape, strict=False) if isinstance(n, int) and n >= 0
    )
    if (
        len(wanted) != array.ndim
        or any(n != m for n, m in fixed)
        or (declared._dtype is not None and own_dtype(declared._dtype) is not dtype)
    ):
        raise InputError(
            f"{name} is annotated {declared}, but {dtype} of shape {list(array.shape)} was passed."
        )
    dynamic = [n is StatusType.DYN or n == -1 for n in wanted]
    return [SymbolicScalar(n) if free else n for n, free in zip(array.shape, dynamic, strict=True)]


class Kernel:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options  # Read at each call: scripts edit them.
        self._warned: set[str] = set()
        update_wrapper(self, function)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else partial(self, instance)

    @cached_property
    def _code(self) -> Any:
        return inspect.unwrap(self._function).__code__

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
        launch = Launch(profile.device, parse_options({"runtime": "pypto"} | profile.options))
        bound = inspect.signature(self._function).bind(*arguments, **keywords)
        annotations, outer, token = self._annotations, settings.current.get(), running.set(launch)
        try:
            views = self._bind(launch, bound.arguments, annotations)
            settings.set_options(**self._options)
            launch.unmodelled |= settings.current.get().options
            self._function(*bound.args, **bound.kwargs)
            unwritten = _unwritten(launch, views)
            launch.recording.run(set())
            self._look_for_traps(launch, views, unwritten)
        except SimError as error:
            error.place = error.place or self._place_of(launch, error)
            raise
        finally:
            running.reset(token)
            settings.current.set(outer)
        self._report(launch, views)
        return None

    def _bind(
        self, launch: Launch, arguments: dict[str, Any], annotations: dict[str, Any]
    ) -> dict[str, View]:
        views, by_memory = {}, dict[tuple[int, int], View]()
        for name, given in arguments.items():
            declared = annotations.get(name)
            if (array := _array_of(name, given)) is None:
                if isinstance(declared, Tensor) and given is not None:
                    raise InputError(
                        f"{name} must be an array or a torch tensor, not {type(given).__name__}."
                    )
                continue
            declared = declared if isinstance(declared, Tensor) else Tensor()
            shape, own = (
                _shape_of(name, array, declared),
                spec(array.shape, array.dtype, declared.format.name),
            )
            memory = array.ctypes.data, array.nbytes
            if memory in by_memory:  # One array passed twice is one storage.
                view = View(
                    own.shape,
                    own.dtype,
                    own.format,
                    by_memory[memory].storage,
                    launch.builder.allocate(own).strides,
                )
            else:
                view = by_memory[memory] = launch.recording.argument(
                    own, array.reshape(-1).view(np.uint8)
                )
                launch.track(view)
            views[name], arguments[name] = view, Tensor._of(view, shape, window=True)
            arguments[name].name = name
        return views

    def _look_for_traps(
        self, launch: Launch, views: dict[str, View], unwritten: dict[str, float]
    ) -> None:
        code = self._code
        head, warned = line_at(code.co_filename, code.co_firstlineno)._replace(text=""), False
        for name, view in views.items():
            if 0 < unwritten[name] < 1 and view.storage not in launch.read:
                message = f"{unwritten[name]:.0%} of the output {name} is never written."
                launch.trap(
                    "unwritten_output", f"{message} Check the loop bounds and offsets.", head
                )
            elif unwritten[name] == 1 and view.storage not in launch.recording.needed:
                for number in _assigned_at(code, name):
                    line = line_at(code.co_filename, number)
                    views_itself = (view.storage, line.where) in launch.viewed
                    if line.where in launch.computing or not views_itself:
                        message = f"{name} = ... rebinds a name and writes nothing."
                        launch.trap("rebound_output", f"{message} Write {name}[:] = ...", line)
                        warned = True
                        break
        if views and not warned and all(share == 1 for share in unwritten.values()):
            message = "The kernel writes none of its arguments. Use out[:] = ..., not return."
            launch.trap("nothing_written", message, head)

    def _place_of(self, launch: Launch, error: SimError) -> str:
        """The line of the instruction that failed, or else the user's innermost line."""
        filename, number = self._code.co_filename, self._code.co_firstlineno
        for frame, at in traceback.walk_tb(error.__traceback__):
            if not frame.f_globals.get("__name__", "").startswith("ascendsim."):
                filename, number = frame.f_code.co_filename, at
            # Values are computed long after their line has run. Only the executor knows which.
            elif isinstance(instruction := frame.f_locals.get("instruction"), Instruction):
                filename, number = launch.position(instruction.source) or (filename, number)
        return f"{printable(filename)}:{number}: {printable(line_at(filename, number).text)}"

    def _report(self, launch: Launch, views: dict[str, View]) -> None:
        name, findings = self._code.co_name, tuple(launch.findings.values())
        call = f"{name}({', '.join(map(str, views.values()))})"
        unmodelled = ", ".join(sorted(launch.unmodelled))
        notes = (f"Options that were set but are not modelled: {unmodelled}.",) * bool(unmodelled)
        run, explainer = report(launch.recording, name, call, launch.lines, findings, notes)
        record(Result(run, None, explainer))
        for finding in findings:
            if finding.rule == TRAP and finding.message not in self._warned:
                self._warned.add(finding.message)
                print(f"warning: {printable(finding.message)}", file=sys.stderr)


def _unwritten(launch: Launch, views: dict[str, View]) -> dict[str, float]:
    """The share of each argument that no op writes."""
    shares = {name: launch.written[x.storage].unmarked_share(x) for name, x in views.items()}
    for name, view in views.items():
        if shares[name] < 1 and not launch.recording.storages[view.storage].flags.writeable:
            raise InputError(f"the kernel writes {name}, but that array is read-only. Pass a copy.")
    return shares


def _assigned_at(code: Any, name: str) -> Iterator[int]:
    for instruction in dis.get_instructions(code):
        names = (
            instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        )
        stores = instruction.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        if stores and name in names[: instruction.opname.count("STORE")] and instruction.positions:
            yield instruction.positions.lineno or code.co_firstlineno


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Makes a kernel of a function. It is called with arrays and writes its outputs in place."""
    return partial(jit, **options) if func is None else Kernel(func, options)
