"""Updates of a running result: axpy_, and the steps of a softmax taken block by block."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import BINARY, FLOATS, parse_real
from ascendsim.ops.catalogue.elementwise.creation import out_of_range
from ascendsim.ops.catalogue.elementwise.declaring import Routine, elementwise
from ascendsim.ops.catalogue.elementwise.piecewise import onto_first
from ascendsim.ops.catalogue.elementwise.ub_formulas import tiles
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    BROADCASTS,
    Call,
    Compiler,
    Footprint,
    Geometry,
    Keyword,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    Term,
    declare,
    everywhere,
)
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Spec, View


def _axpy(emit: Emitter, call: Call, y: Value, x: Value) -> Value:
    """The instruction takes an fp16 x beside an fp32 y as it is, and rounds once."""
    working = emit.working_dtype(y.dtype, "madd")
    alpha = emit.operand(call.keywords["alpha"], y.dtype, working)
    x = emit.stretch(x if x.dtype is DType.FP16 else emit.cast(x, working), y.shape, False)
    total = emit.map(
        "axpy", lambda y, x, alpha: y + np.multiply(alpha, x, dtype=np.float32),
        [emit.cast(y, working), x, alpha], "madd",
    )  # fmt: skip
    return emit.narrow(total, y.dtype)


def _axpy_in_place(graph: Builder, y: View, x: View, alpha: float) -> View:
    graph.write(graph("axpy", y, x, alpha=alpha), y)
    return y


def _axpy_objections(call: Call, device: Device) -> Iterator[Objection]:
    y, x = call.tensors
    if x.dtype not in (y.dtype, DType.FP16):
        yield Objection("dtype", f"axpy_ cannot add {x.dtype} to {y.dtype}. Cast x to {y.dtype}.")
    if len(x.shape) != len(y.shape):
        yield Objection("rank", "axpy_'s operands must have equal ranks. Add leading 1s to x.")
    yield from out_of_range("alpha", call.keywords["alpha"], y.dtype)


def _axpy_footprint(at: Footprint) -> list[list[Term]]:
    y, x = at.call.tensors
    return [[at.buffer("y", y.dtype), at.buffer("x", x.dtype)]]


_AXPY = elementwise(
    "axpy", ("y", "x"), everywhere("fp16 fp32"), _axpy, _axpy_footprint, kinds="f", scalars=(),
    uniform=("y",), keywords={"alpha": Keyword(1.0, parse_real)}, listed=False,
)  # fmt: skip
declare(
    replace(
        _AXPY, name="axpy_", geometry=onto_first, recipe=None, expand=_axpy_in_place,
        objections=_axpy_objections, listed=True, in_kernel=replace(BROADCASTS, updates="y"),
    )
)  # fmt: skip


def _pairwise(emit: Emitter, name: str, ufunc: np.ufunc, mix: str, *operands: Value) -> Value:
    return Routine(ufunc, mix, stretches=True).emit(emit, name, operands[0].dtype, *operands)


def _exp_of_difference(emit: Emitter, x: Value, y: Value) -> Value:
    working = emit.working_dtype(x.dtype, "exp")
    pair = (emit.cast(operand, working) for operand in (x, y))
    difference = _pairwise(emit, "sub", np.subtract, "add", *pair)
    return emit.narrow(emit.map("exp", emit.intrinsic(np.exp), [difference], "exp"), x.dtype)


elementwise(
    "expand_exp_dif", BINARY, FLOATS, lambda emit, call, x, y: _exp_of_difference(emit, x, y),
    tiles("input other"), kinds="f", scalars=(),
)  # fmt: skip


def _matrix(call: Call, operand: int) -> Spec:
    tensor = call.tensors[operand]
    if len(tensor.shape) != 2:
        raise MeaninglessCallError(
            "rank", f"{call.op.name} takes 2 dimensions, and {tensor} has {len(tensor.shape)}. "
            "Reshape it.",
        )  # fmt: skip
    return tensor


def _online_softmax_geometry(call: Call) -> Geometry:
    shape = _matrix(call, 0).shape
    statistic = Spec((1, shape[1]), DType.FP32)
    return Geometry((Spec(shape, DType.BF16), statistic, statistic), shape, (0,))


def _online_softmax(emit: Emitter, call: Call, scores: Value) -> tuple[Value, ...]:
    scale, fp32 = call.keywords["scale"], DType.FP32
    scaled = Routine(np.multiply, "muls").emit(emit, "mul", fp32, scores, scale)
    highest = emit.reduce("amax", np.maximum, scaled)
    powers = _exp_of_difference(emit, scaled, highest)
    return emit.cast(powers, DType.BF16), highest, emit.reduce("sum", np.add, powers)


def _online_softmax_footprint(at: Footprint) -> list[list[Term]]:
    """The temporary is an estimate: the exponentials before they are narrowed."""
    held = [at.buffer("scores", DType.FP32), at.buffer("temporary", DType.FP32)]
    statistics = at.buffer("max and sum", DType.FP32, (2, at.tile[-1]))
    return [[*held, at.buffer("output", DType.BF16), statistics]]


def _update_geometry(call: Call) -> Geometry:
    shape = _matrix(call, 2).shape
    shapes = ((1, shape[1]), (1, shape[1]), shape)
    for name, tensor, wanted in zip(call.op.operands, call.tensors, 2 * shapes, strict=True):
        if tensor.shape != wanted:
            raise MeaninglessCallError(
                "broadcast", f"{name} must have the shape {wanted}, not {tensor.shape}."
            )
    return Geometry(tuple(Spec(wanted, call.dtype) for wanted in shapes), shape)


def _update(emit: Emitter, call: Call, *state: Value) -> tuple[Value, ...]:
    (old_max, *old), (new_max, *new) = state[:3], state[3:]
    highest = _pairwise(emit, "maximum", np.maximum, "max", old_max, new_max)
    weights = [_exp_of_difference(emit, x, highest) for x in (old_max, new_max)]

    def blend(*parts: Value) -> Value:
        pairs = zip(parts, weights, strict=True)
        terms = [_pairwise(emit, "mul", np.multiply, "mul", *pair) for pair in pairs]
        return _pairwise(emit, "add", np.add, "add", *terms)

    return highest, *map(blend, old, new)


def _update_footprint(at: Footprint) -> list[list[Term]]:
    names = ("previous_output", "current_output", "output")
    statistics = at.buffer("maxima and sums", DType.FP32, (6, at.tile[-1]))
    return [[*(at.buffer(name, DType.FP32) for name in names), statistics]]


_ONLINE_PAGE = Page(dtypes={"2201": (), "3510": dtypes("fp32")}, rank=(2, 2))
_STATE = tuple(f"{age}_{x}" for age in ("previous", "current") for x in ("max", "sum", "output"))
declare(
    Op(
        name="experimental.online_softmax", family="normalisation", operands=("scores",),
        kinds="f", keywords={"scale": Keyword(None, parse_real, required=True)},
        geometry=_online_softmax_geometry, page=_ONLINE_PAGE, recipe=_online_softmax,
        compiler=Compiler(footprint=_online_softmax_footprint),
    )
)  # fmt: skip
declare(
    Op(
        name="experimental.online_softmax_update", family="normalisation", operands=_STATE,
        uniform=_STATE, kinds="f", geometry=_update_geometry, page=_ONLINE_PAGE, recipe=_update,
        compiler=Compiler(footprint=_update_footprint), in_kernel=BROADCASTS,
    )
)  # fmt: skip
