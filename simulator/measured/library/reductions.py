"""Reductions, scans and sorts."""

from __future__ import annotations

from functools import partial
from itertools import combinations

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import Shape, Spec
from ascendsim.simulator.measured.library.promotion import promoted_call
from ascendsim.simulator.measured.library.request import Request, Rules, changed_axis, need
from ascendsim.simulator.measured.workload import Workload

_ALIASES = {
    "sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax ReduceAny any",
    "amin": "ReduceMin ReduceAll all", "prod": "ReduceProd", "var": "ReduceVar ReduceStd",
}  # fmt: skip


def _inferred_axes(shape: Shape, result: Shape) -> Shape:
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    kept = [extent for extent in result if extent != 1]
    if not axes and not kept:
        return (0,)
    if len(shape) == len(result):
        readings = [tuple(axis for axis in axes if result[axis] == 1)]
    else:
        readings = [
            chosen
            for chosen in combinations(axes, max(0, len(axes) - len(kept)))
            if [shape[axis] for axis in axes if axis not in chosen] == kept
        ]
    need(
        len(readings) == 1 and readings[0],
        f"the axes that reduce {shape} to {result} cannot be told from the shapes",
    )
    return readings[0]


def _with_an_axis(request: Request) -> Spec:
    x = request.input(0)
    return Spec(x.shape or (1,), x.dtype)


def _axes(request: Request) -> Shape:
    shape, dim = _with_an_axis(request).shape, request.attributes.get("dim")
    if dim is None:
        return _inferred_axes(shape, request.output.shape)
    dim = request.assume("dim", None, "")
    return (dim,) if isinstance(dim, int) else tuple(dim) or tuple(range(len(shape)))


def last_axis(request: Request) -> int:
    dim = request.assume("dim", -1, "it acts on the last axis")
    need(isinstance(dim, int), f"it acts on one axis, so dim cannot be {dim}")
    return int(dim)


def _reduced(name: str, request: Request) -> Workload:
    x, dtype = _with_an_axis(request), request.output.dtype
    return promoted_call(request, find_op(name), [x], dtype, dim=_axes(request))


def _place_of(name: str, request: Request) -> Workload:
    x, (dim, *others) = _with_an_axis(request), _axes(request)
    if others:
        need(request.output.elements == 1, "it acts on one axis or on all")
        x, dim = Spec((x.elements,), x.dtype), 0
    return promoted_call(request, find_op(name), [x], dim=dim)


def _vector_norm(request: Request) -> Workload:
    return request.call("vector_norm", _with_an_axis(request), dim=_axes(request))


def _scan(name: str, request: Request) -> Workload:
    x, dtype = _with_an_axis(request), request.output.dtype
    return promoted_call(request, find_op(name), [x], dtype, dim=last_axis(request))


def _sorted(request: Request) -> Workload:
    """A sort is a top-k of all. The hardware's keys have at most 32 bits."""
    x, kept = _with_an_axis(request), request.output.shape or (1,)
    known = kept != x.shape and "dim" not in request.attributes
    dim = changed_axis(x.shape, kept) if known else last_axis(request)
    need(-len(kept) <= dim < len(kept), f"dim {dim} is not an axis of {kept}")
    working = DType.INT32 if x.dtype.bits > 32 else None
    k = request.attributes.get("k", kept[dim])
    return promoted_call(request, find_op("topk"), [x], x.dtype, working, k=k, dim=dim)


RULES: Rules = {
    **{f"{name} {others}": partial(_reduced, name) for name, others in _ALIASES.items()},
    "argmax ArgMaxWithValue": partial(_place_of, "argmax"),
    "argmin ArgMinWithValue": partial(_place_of, "argmin"),
    "LpNorm LpNormReduce": _vector_norm,
    "cumsum": partial(_scan, "cumsum"),
    "cumprod": partial(_scan, "cumprod"),
    "Sort argsort TopK": _sorted,
}
