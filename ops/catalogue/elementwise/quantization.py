"""quantize and dequantize, with one scale for each row or column.

Each is one tile instruction in PyPTO. Its mix is an estimate: that of the ops it stands for.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import axes_of, axis_keyword, dtype_keyword
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    Axes,
    Call,
    Geometry,
    InKernel,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    declare,
    everywhere,
)
from ascendsim.ops.ir.tensors import Spec, View, with_extent


def _geometry(call: Call) -> Geometry:
    x, *factors = call.tensors
    shape = x.shape or (1,)
    (axis,) = axes_of(call.keywords["axis"], len(shape))
    wanted = shape[:axis] + shape[axis + 1 :] or (1,)
    for name, factor in zip(call.op.operands[1:], factors, strict=False):
        if (factor.shape or (1,)) != wanted:
            raise MeaninglessCallError(
                "broadcast", f"{call.op.name}'s {name} must have the input's shape without axis "
                f"{axis}, which is {wanted}, not {factor.shape}.",
            )  # fmt: skip
    return Geometry((Spec(x.shape, call.keywords["otype"]),), x.shape)


def _along(graph: Builder, factor: View, x: View, axis: int) -> View:
    """`factor` in fp32, with the axis that it lacks put back."""
    shape = with_extent(x.shape, axis % len(x.shape), 1) if x.shape else ()
    return graph.cast(graph.reshape(factor, shape), DType.FP32)


def _quantize(
    graph: Builder, x: View, scale: View, zero_points: View | None, otype: DType, axis: int
) -> View:
    scaled = graph("mul", graph.cast(x, DType.FP32), _along(graph, scale, x, axis))
    if zero_points is not None:
        scaled = graph("add", scaled, _along(graph, zero_points, x, axis))
    return graph("cast", scaled, out_dtype=otype, mode="RINT", satmode="ON")


def _dequantize(
    graph: Builder, x: View, scale: View, zero_points: View | None, otype: DType, axis: int
) -> View:
    wide = graph.cast(x, DType.FP32)
    if zero_points is not None:  # The page adds them; the kernel and its chip test subtract.
        wide = graph("sub", wide, _along(graph, zero_points, x, axis))
    return graph.cast(graph("mul", wide, _along(graph, scale, x, axis)), otype)


def _shared_objections(call: Call) -> Iterator[Objection]:
    x, *factors = call.tensors
    axis, rank = call.keywords["axis"], len(x.shape)
    if -rank <= axis < rank and axis % rank < rank - 2:
        yield Objection("attr", f"{call.op.name}'s axis must be -1 or -2, not {axis}. Transpose.")
    if any(factor.dtype is not DType.FP32 for factor in factors):
        yield Objection("dtype", f"{call.op.name}'s scale and zero_points must be fp32. Cast them.")


def _quantize_objections(call: Call, device: Device) -> Iterator[Objection]:
    yield from _shared_objections(call)
    otype, symmetric = call.keywords["otype"], call.arguments[2] is None
    if otype is not (DType.INT8 if symmetric else DType.UINT8):
        message = f"quantize gives int8, or uint8 with zero_points, not {otype} here. Change otype."
        yield Objection("dtype", message, despite_force=otype.kind not in "iu")


def _dequantize_objections(call: Call, device: Device) -> Iterator[Objection]:
    yield from _shared_objections(call)
    if (otype := call.keywords["otype"]) is not DType.FP32:
        message = f"dequantize gives fp32, not {otype}. Cast after it."
        yield Objection("dtype", message, despite_force=otype.kind != "f")


def _axes(call: Call) -> Axes:
    """The factors lack one axis."""
    rank, factors = len(call.tensors[0].shape), len(call.tensors) - 1
    kept = [axis for axis in range(rank) if axis != call.keywords["axis"] % rank]
    return [[axis, *[n] * factors] for n, axis in enumerate(kept)]


_scaling_op = partial(
    Op, family="quantization", operands=("input", "scale", "zero_points"),
    order=("input", "scale", "otype", "axis", "zero_points"), optional=("zero_points",),
    keywords={"otype": dtype_keyword(required=True), "axis": axis_keyword(None, required=True)},
    geometry=_geometry, in_kernel=InKernel(axes=_axes),
)  # fmt: skip
declare(
    _scaling_op(
        name="quantize", page=Page(dtypes=everywhere("fp32")), kinds="f", expand=_quantize,
        objections=_quantize_objections,
    )
)  # fmt: skip
declare(
    _scaling_op(
        name="dequantize", page=Page(dtypes=everywhere("int8 int16")), kinds="iu",
        expand=_dequantize, objections=_dequantize_objections,
    )
)  # fmt: skip
