"""Signs, classes of floats, leaky rectifiers, clipping and triangles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf, prod

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import FLOATS, NUMBERS, UNARY
from ascendsim.ops.catalogue.elementwise.creation import out_of_range, parse_number
from ascendsim.ops.catalogue.elementwise.declaring import Routine, common_shape, elementwise
from ascendsim.ops.catalogue.elementwise.ub_formulas import in_fp32, padded_elements, tiles
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    BROADCASTS,
    Call,
    Compiler,
    Footprint,
    Geometry,
    InKernel,
    Keyword,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    Term,
    declare,
    everywhere,
)
from ascendsim.ops.ir.options import parse_count
from ascendsim.ops.ir.program import Array, Constant
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import MAX_EXTENT, Scalar, Shape, Spec, View, ceil_div

_SIGNED = everywhere("int8 int16 int32 fp16 bf16 fp32")


def _float_sign(values: Array) -> Array:
    """The difference of two comparisons, so NaN gives 0."""
    return np.subtract(values > 0, values < 0, dtype=np.int8)


def _sign(emit: Emitter, call: Call, x: Value) -> Value:
    if x.dtype.kind != "f":
        return Routine(np.sign, "maxs*2")(emit, call, x)
    return Routine(_float_sign, "cmps*2 dup*2 sel*2 add", scratch_tiles=1)(emit, call, x)


def _sign_temporary_bytes(dtype: DType, tile: Shape) -> int:
    if dtype.kind == "f":
        size = 2 if dtype is DType.FP16 else 4
        return 2 * padded_elements(tile[-2:], 32 // size) * size + 32
    return padded_elements(tile[-2:], 16) * 2 if dtype.size_bytes == 1 else 32


def _sign_page_bytes(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    needed = 2 * prod(tile) * call.dtype.size_bytes + _sign_temporary_bytes(call.dtype, tile)
    return needed, "input, output and a temporary"


def _sign_footprint(at: Footprint) -> list[list[Term]]:
    dtype = at.working_dtype()
    temporary = Term("temporary", _sign_temporary_bytes(dtype, at.tile))
    return [[at.buffer("input", dtype), at.buffer("output", dtype), temporary]]


elementwise(
    "sign", UNARY, Page(dtypes=_SIGNED, ub_bytes=_sign_page_bytes), _sign, _sign_footprint,
    kinds="fiu",
)  # fmt: skip


def _signbit(emit: Emitter, call: Call, x: Value) -> Value:
    """A shift, so a NaN has a sign too, though the page denies it. The casts are an estimate."""
    size = x.dtype.size_bytes
    mix, lanes = (
        "shift cvt" if size == 2 else "shift cvt*2",
        DType.INT16 if size < 4 else DType.INT32,
    )
    return emit.map("signbit", np.signbit, [x], mix, dtype=DType.BOOL, costed_as=lanes)


def _signbit_page_bytes(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    """The page has a formula for fp32 only."""
    return 7 * prod(tile) * (call.dtype is DType.FP32), "input, output and an fp16 temporary"


def _isfinite(emit: Emitter, call: Call, x: Value) -> Value:
    if x.dtype.kind != "f":
        return emit.fill(Constant(1, DType.BOOL, DType.BOOL), x.shape)
    # The exponent bits are tested in 16-bit lanes. The casts of fp32 are an estimate.
    mix = "and adds maxs muls cvt" + " cvt*2" * (x.dtype is DType.FP32)
    return emit.map("isfinite", np.isfinite, [x], mix, dtype=DType.BOOL, costed_as=DType.INT16)


def _isnan_page_bytes(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    needed = prod(tile) * call.dtype.size_bytes + 3 * prod(tile[-2:]) * 4 + 32
    return needed, "the input and 3 fp32 planes"


def _test_footprint(temporary: DType, planes: int, at: Footprint) -> list[list[Term]]:
    """With no `planes`, the temporary is a whole tile."""
    shape = (planes, *at.tile[-2:]) if planes else at.tile
    held = [at.buffer("input", at.call.dtype), at.buffer("output", DType.BOOL)]
    return [[*held, at.buffer("temporary", temporary, shape)]]


def _with_aligned_result(op: Op) -> None:
    """The page wants rows of 32 elements. Cloning the bool result, which is free, asks for that."""
    inner = declare(replace(op, name=f"{op.name}_tile", listed=False))
    declare(replace(op, recipe=None, expand=lambda graph, x: graph("clone", graph(inner.name, x))))


_test = partial(elementwise, result=DType.BOOL, kinds="fiu")
_test(
    "signbit", UNARY, Page(dtypes=_SIGNED, ub_bytes=_signbit_page_bytes), _signbit,
    partial(_test_footprint, DType.FP16, 1),
)  # fmt: skip
_with_aligned_result(
    _test(
        "isfinite", UNARY,
        everywhere("int8 uint8 int16 uint16 int32 uint32 int64 uint64 fp16 bf16 fp32"),
        _isfinite, partial(_test_footprint, DType.FP16, 0),
    )
)  # fmt: skip
_with_aligned_result(
    _test(
        "isnan", UNARY, Page(dtypes=FLOATS, ub_bytes=_isnan_page_bytes),
        Routine(np.isnan, "cmp not dup sel cvt", result=DType.BOOL, name="isnan"),
        partial(_test_footprint, DType.FP32, 3), kinds="f",
    )
)  # fmt: skip


def _leaky(values: Array, slope: Array) -> Array:
    return np.where(values > 0, values, values * slope)


def _lrelu(emit: Emitter, call: Call, x: Value) -> Value:
    """One instruction, costed as a multiply by a scalar."""
    slope = Constant(call.keywords["negative_slope"], DType.FP32, DType.FP32)
    return emit.narrow(
        emit.map("lrelu", _leaky, [emit.cast(x, DType.FP32), slope], "muls"), x.dtype
    )


def _lrelu_objections(call: Call, device: Device) -> Iterator[Objection]:
    slope = call.keywords["negative_slope"]
    yield from out_of_range("negative_slope", slope, DType.FP32)
    if not 0 <= slope < inf:
        yield Objection("attr", f"negative_slope must be finite and at least 0, not {slope}.")


elementwise(
    "lrelu", UNARY, FLOATS, _lrelu, in_fp32(), kinds="f",
    keywords={"negative_slope": Keyword(0.01, parse_number)}, objections=_lrelu_objections,
)  # fmt: skip


def _prelu_geometry(call: Call) -> Geometry:
    x, weight = call.tensors
    if weight.shape != (wanted := x.shape[1:2] or (1,)):
        raise MeaninglessCallError(
            "broadcast", f"prelu of {x} needs a weight of the shape {wanted}, not {weight.shape}."
        )
    return Geometry((Spec(x.shape, x.dtype),), x.shape)


def _prelu(graph: Builder, x: View, weight: View) -> View:
    by_channel = graph.reshape(weight, weight.shape + (1,) * (len(x.shape) - 2))
    return graph("prelu_tile", x, by_channel)


def _prelu_recipe(emit: Emitter, call: Call, x: Value, weight: Value) -> Value:
    """Channels along a row take a compare and a select (an estimate); others an lrelu each."""
    mix = "muls" if weight.shape[-1] == 1 else "cmps mul sel"
    return Routine(_leaky, mix, stretches=True, name="prelu")(emit, call, x, weight)


def _prelu_page_bytes(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    """The page has a formula for rank 2 only."""
    needed = prod(tile) * call.dtype.size_bytes + ceil_div(tile[-1], 8) + 8192
    return needed * (len(tile) == 2), "the input, a mask and 8 KB"


# The weight spans the channels alone, which the rule on stretched axes must not see as a broadcast.
_PRELU_TILE = elementwise(
    "prelu_tile", ("input", "weight"), Page(dtypes=FLOATS, ub_bytes=_prelu_page_bytes),
    _prelu_recipe, tiles("input output"), family="activation", kinds="f", scalars=(), listed=False,
)  # fmt: skip
declare(
    replace(
        _PRELU_TILE,
        name="prelu",
        geometry=_prelu_geometry,
        recipe=None,
        expand=_prelu,
        listed=True,
        in_kernel=InKernel(axes=lambda call: [[1, 0]] * (len(call.tensors[0].shape) > 1)),
    )
)


def onto_first(call: Call) -> Geometry:
    """The geometry of an op whose other operands broadcast to its first."""
    first = call.tensors[0]
    if common_shape(call) != first.shape:
        raise MeaninglessCallError(
            "broadcast", f"{call.op.name} stretches its other operands to {first}, never the "
            f"reverse. Expand {call.op.operands[0]} to {common_shape(call)} first.",
        )  # fmt: skip
    return Geometry((Spec(first.shape, first.dtype),), first.shape)


def _clip(graph: Builder, x: View, low: View | Scalar | None, high: View | Scalar | None) -> View:
    raised = x if low is None else graph("maximum", x, low)
    return raised if high is None else graph("minimum", raised, high)


def _clip_objections(call: Call, device: Device) -> Iterator[Objection]:
    if call.scalar is not None and len(call.tensors) > 1:
        message = "clip's bounds must both be scalars or both tensors. Use maximum, then minimum."
        yield Objection("attr", message)


declare(
    Op(
        name="clip", family="elementwise", operands=("input", "min", "max"),
        optional=("min", "max"), scalars=("min", "max"), uniform=("input", "min", "max"),
        geometry=onto_first, page=Page(dtypes=NUMBERS), expand=_clip, objections=_clip_objections,
        in_kernel=BROADCASTS,
    )
)  # fmt: skip


def _triangle_geometry(call: Call) -> Geometry:
    if len(call.tensors[0].shape) < 2:
        raise MeaninglessCallError("rank", f"{call.op.name} takes 2 to 5 dimensions. Reshape it.")
    return onto_first(call)


def _triangle(keeps: np.ufunc, emit: Emitter, call: Call, x: Value) -> Value:
    """PyPTO writes a mask and multiplies by it. The mask's mix is an estimate: two fills a row."""
    diagonal = np.int64(call.keywords["diagonal"])
    x = emit.cast(x, emit.working_dtype(x.dtype, "mul"))
    mask = emit.map(
        "triangle", lambda row, column: keeps(column - row, diagonal),
        [emit.index(axis, x.shape[axis]) for axis in (-2, -1)],
        "cmp sel" if emit.in_registers else "row_expand*2", dtype=x.dtype, costed_as=x.dtype,
    )  # fmt: skip
    kept = emit.map(call.op.name, lambda ones, values: np.where(ones, values, 0), [mask, x], "mul")
    return emit.narrow(kept, call.dtype)


def _diagonal(name: str, given: object) -> int:
    return min(parse_count(name, given, -MAX_EXTENT), MAX_EXTENT)


for _name, _keeps in (("tril", np.less_equal), ("triu", np.greater_equal)):
    declare(
        Op(
            name=_name, family="elementwise", operands=UNARY, geometry=_triangle_geometry,
            page=Page(
                dtypes=everywhere("int8 int16 int32 fp16 bf16 fp32", "uint16 uint32"), rank=(2, 5)
            ),
            compiler=Compiler(footprint=tiles("input output"), rank=(2, 5)),
            keywords={"diagonal": Keyword(0, _diagonal)}, recipe=partial(_triangle, _keeps),
        )
    )  # fmt: skip
