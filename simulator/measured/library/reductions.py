"""Reductions, scans and sorts."""

from __future__ import annotations

from functools import partial
from itertools import combinations

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import Shape, Spec
from ascendsim.simulator.measured.library.promotion import promoted_call
from ascendsim.simulator.measured.library.request import (
    Request,
    Rules,
    as_tuple,
    axis_in,
    changed_axis,
    read_as,
    with_an_axis,
)
from ascendsim.simulator.measured.workload import Workload

_ALIASES = {
    "sum": "ReduceSum BiasAddGrad", "mean": "ReduceMean GlobalAveragePool",
    "amax": "ReduceMax ReduceAny any", "amin": "ReduceMin ReduceAll all", "prod": "ReduceProd",
    "var": "ReduceVar ReduceStd ReduceStdWithMean",
}  # fmt: skip


def _readings(shape: Shape, result: Shape) -> list[Shape]:
    """Each set of axes, longer than 1, whose reduction gives `result`."""
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    kept = [extent for extent in result if extent != 1]
    return [
        chosen
        for chosen in combinations(axes, max(0, len(axes) - len(kept)))
        if [shape[axis] for axis in axes if axis not in chosen] == kept
        and (len(shape) != len(result) or all(result[axis] == 1 for axis in chosen))
    ]


def _with_an_axis(request: Request) -> Spec:
    return with_an_axis(request.input(0))


def _axes(request: Request) -> Shape:
    """An attribute decides only what the shapes leave open."""
    shape, result = _with_an_axis(request).shape, request.output.shape
    readings = _readings(shape, result)
    need(readings and (readings[0] or 1 in shape), f"{result} is no reduction of {shape}")
    if len(readings) == 1:
        return readings[0] or (shape.index(1),)
    need(
        "dim" in request.attributes,
        f"the axes that reduce {shape} to {result} cannot be told from the shapes. Give them "
        "with --assume TYPE.dim=AXIS",
    )
    given = {axis_in(dim, shape) for dim in as_tuple(request.assume("dim", None, ""))}
    axes = tuple(sorted(axis for axis in given if shape[axis] != 1))
    need(axes in readings, f"that dim does not reduce {shape} to {result}")
    return axes


def last_axis(request: Request, x: Spec) -> int:
    dim = request.assume("dim", -1, "it acts on the last axis")
    need(isinstance(dim, int), f"it acts on one axis, so dim cannot be {dim}")
    axis_in(dim, x.shape)
    return int(dim)


def _reduced(name: str, request: Request) -> Workload:
    x, dtype = _with_an_axis(request), request.output.dtype
    return promoted_call(request, find_op(name), [x], dtype, dim=_axes(request))


def _place_of(name: str, request: Request) -> Workload:
    x, (dim, *others) = _with_an_axis(request), _axes(request)
    if others:
        need(request.output.elements == 1, "it acts on one axis or on all")
        x, dim = read_as(x, (x.elements,)), 0
    return promoted_call(request, find_op(name), [x], dim=dim)


def _vector_norm(request: Request) -> Workload:
    return request.call("vector_norm", _with_an_axis(request), dim=_axes(request))


def _scan(name: str, request: Request) -> Workload:
    x, dtype = _with_an_axis(request), request.output.dtype
    return promoted_call(request, find_op(name), [x], dtype, dim=last_axis(request, x))


def _sorted(request: Request) -> Workload:
    """A sort is a top-k of all. The hardware's keys have at most 32 bits."""
    x, kept = _with_an_axis(request), request.output.shape or (1,)
    need(len(kept) == len(x.shape), f"{x} and its result differ in rank")
    dim = last_axis(request, x) if kept == x.shape else changed_axis(x.shape, kept)
    working = DType.INT32 if x.dtype.bits > 32 else None
    k = request.attributes.get("k", kept[dim])
    return promoted_call(request, find_op("topk"), [x], x.dtype, working, k=k, dim=dim)


RULES: Rules = {
    **{f"{name} {others}": partial(_reduced, name) for name, others in _ALIASES.items()},
    "argmax ArgMaxWithValue": partial(_place_of, "argmax"),
    "argmin ArgMinWithValue": partial(_place_of, "argmin"),
    "LpNorm LpNormReduce SquareSum": _vector_norm,
    "Dot": lambda request: request.call("dot", request.input(0, 1), request.input(1, 1)),
    "cumsum": partial(_scan, "cumsum"),
    "cumprod": partial(_scan, "cumprod"),
    "Sort argsort TopK": _sorted,
}
