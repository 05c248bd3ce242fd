"""Holds each call in a loop against the same call of earlier iterations: see compiler/once.py."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from enum import Enum
from numbers import Real
from typing import Any

from ascendsim.ops.ir.folding.varying import leading
from ascendsim.ops.ir.sites import user_frame
from ascendsim.pypto.scalars import is_run_time, shadow_of
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import Tracer


def _as_compiled(tracer: Tracer, given: Any) -> Hashable:
    """What the compiler knows of an argument. It does not know a run-time scalar's value."""
    if isinstance(given, Tensor):
        return _which_tensor(tracer, given)
    if isinstance(given, int):
        return ("run time", shadow_of(given)) if is_run_time(given) else leading(given)
    if isinstance(given, list | tuple):
        return tuple([_as_compiled(tracer, x) for x in given])
    if isinstance(given, slice):
        return _as_compiled(tracer, (given.start, given.stop))
    if isinstance(given, Mapping):
        return _as_compiled(tracer, list(given.values()))
    return repr(given) if isinstance(given, Real) else given if isinstance(given, Enum) else None


def _which_tensor(tracer: Tracer, tensor: Tensor) -> Hashable:
    """Only tensors from before the loops are told apart, unless a loop rebinds their names."""
    if tensor._made_in is None:
        return None if tensor in tracer.start_values else tensor._number
    loop, iteration = tensor._made_in
    if iteration not in tracer.passes and any(x.number == loop for x in tracer.parallel.loops):
        tracer.rebinds_across_iterations()
    return None


def note_call(tracer: Tracer, name: str, *arguments: Any) -> None:
    frame = user_frame()
    known = _as_compiled(tracer, arguments)
    tracer.compare_call((name, frame.f_code, frame.f_lineno, known))
