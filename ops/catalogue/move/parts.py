"""What ops that move data share: the parts that they expand into, and their keywords."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import isfinite, prod
from numbers import Integral, Real
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import EVERY_DTYPE, axes_of
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    PARTS,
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
)
from ascendsim.ops.ir.program import Constant
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import (
    MAX_RANK,
    Indexed,
    Scalar,
    Shape,
    Spec,
    View,
    integers,
    pad_rank,
    round_up,
)

ANY_RANK = (0, 2 * MAX_RANK)
_SHORT_BYTES = 64
UP_TO_32_BITS = "int8 uint8 int16 uint16 int32 uint32 fp16 bf16 fp32"


def extents_keyword(example: str, required: bool = False) -> Keyword:
    return Keyword(None, lambda name, given: integers(given, name, example), required)


def parse_number(name: str, given: Any) -> Scalar:
    if isinstance(given, Integral) and int(given).bit_length() <= 64:
        return int(given)
    if isinstance(given, Real) and not isinstance(given, Integral):
        return float(given)
    raise InputError(f"{name} must be a number of at most 64 bits, not {excerpt(given)}.")


def number_fits(name: str, call: Call) -> Iterator[Objection]:
    """The keyword `name` takes the tensor's dtype."""
    number, dtype = call.keywords[name], call.dtype
    lowest, highest = dtype.limits
    if dtype.kind != "f" and isinstance(number, float):
        message = f"{name} is the float {number} and the tensor is {dtype}. Give a whole number."
        yield Objection("dtype", message, despite_force=True)
    elif isfinite(number) and not lowest <= number <= highest:
        message = f"{name} is {number}, and {dtype} holds only {lowest:,.12g} to {highest:,.12g}."
        yield Objection("dtype", f"{message} Change it.", despite_force=True)


def shape_of(call: Call) -> Shape:
    """The first operand's shape, for an op that needs it to have an axis."""
    if not (shape := call.tensors[0].shape):
        raise MeaninglessCallError("rank", f"{call.op.name} needs an axis. Reshape to (1,).")
    return shape


def axis_of(call: Call, keyword: str = "dim") -> int:
    dim = call.keywords[keyword]
    return axes_of(-1 if dim is None else dim, len(shape_of(call)))[0]


def not_split(call: Call, tile: Shape, axis: int, extent: int) -> Iterator[str]:
    if tile[axis] < extent:
        yield (
            f"{call.op.name}'s page does not let a tile split axis {axis % len(tile)}. Raise that "
            f"extent from {tile[axis]} to {extent}."
        )


def in_multiples(call: Call, tile: Shape, axis: int, unit: int) -> Iterator[str]:
    if tile[axis] % unit:
        yield (
            f"{call.op.name}'s page wants axis {axis % len(tile)} of the tile in multiples of "
            f"{unit}. Use {round_up(tile[axis], unit)}, not {tile[axis]}."
        )


def giving(shape: Shape, dtype: DType, space: Shape | None = None) -> Geometry:
    return Geometry((Spec(shape, dtype),), shape if space is None else space)


def _placed(call: Call) -> Geometry:
    raise AssertionError(f"{call.op.name} is placed by an op, which gives its geometry")


def part(
    name: str,
    operands: tuple[str, ...],
    recipe: Callable[..., Any],
    footprint: Callable[[Footprint], list[list[Term]]] | None,
    keywords: str = "",
    *,
    ub_bytes: Callable[[Call, Shape, Device], tuple[int, str]] | None = None,
    **fields: Any,
) -> Op:
    """Declares a node that ops expand into. The op itself answers for dtypes and ranks.

    No compiler verdicts exist for these, so a footprint is the tiles that the op's page names.
    """
    PARTS[name] = Op(
        name=name, family="layout", operands=operands, geometry=_placed, recipe=recipe,
        page=Page(dtypes=EVERY_DTYPE, rank=ANY_RANK, ub_bytes=ub_bytes), listed=False, **fields,
        compiler=Compiler(footprint=footprint, rank=ANY_RANK) if footprint else None,
        keywords={keyword: Keyword(None, lambda _, given: given) for keyword in keywords.split()},
    )  # fmt: skip
    return PARTS[name]


def one_tile(at: Footprint) -> list[list[Term]]:
    return [[at.buffer("tile", at.call.dtype)]]


def transposed(emit: Emitter, x: Value, instruction: str = "transpose", times: float = 1) -> Value:
    """Turns a tile over in UB, so that it leaves in the target's order. Values do not change:
    where each element goes is in the strides of the view that it is stored to."""
    if emit.has(instruction, x.dtype):
        return emit.map("transpose", None, [x], f"{instruction}*{times}", scratch_tiles=1)
    words = x.dtype.size_bytes / DType.FP32.size_bytes  # Bits are only moved, so none is emulated.
    mix = f"{instruction}*{words * times}"
    return emit.map("transpose", None, [x], mix, scratch_tiles=words, costed_as=DType.FP32)


def _transpose(emit: Emitter, call: Call, x: Value) -> Value:
    """The library uses the block instruction only for 16-bit data whose rows, before and after,
    are whole blocks, and to change formats. All else goes through its general routine."""
    source, block_bytes = call.tensors[0], emit.device.memory.block_bytes
    rows = (source.shape[axis] for axis in call.keywords["turned"])
    ragged = [n for n in rows if x.dtype.bytes_of(n) % block_bytes]
    in_blocks = (x.dtype.bits == 16 and not ragged) or "by_blocks" in call.keywords
    short = [n for n in ragged if x.dtype.bytes_of(n) < emit.device.transfer.line_bytes]
    # They are loaded together. The scalar unit then steps through them, a block at least for each.
    if in_blocks and short and emit.device.vector.operands_in == "ub":
        issue = emit.device.scalar.issue_ns / emit.device.vector.scalar_element_ns
        row_bytes = x.dtype.bytes_of(max(short))
        x = emit.map("align rows", None, [x], f"scalar*{issue / max(short):.9f}")
        return transposed(emit, x, "reorder", max(1, block_bytes / row_bytes))
    general = emit.library_routines and not in_blocks and emit.has("reorder", DType.FP32)
    return transposed(emit, x, "reorder" if general else "transpose")


def _transpose_temporary(dtype: DType, tile: Shape, device: Device) -> int:
    *outer, rows, columns = pad_rank(tile, max(2, len(tile)))
    size = dtype.size_bytes
    row_bytes = round_up(columns * size, device.memory.block_bytes)
    return prod(outer) * round_up(rows, 32 if size == 1 else 16) * row_bytes


def _transpose_footprint(at: Footprint) -> list[list[Term]]:
    dtype, turned = at.call.dtype, list(at.tile)
    turned.append(turned.pop(at.call.keywords["turned"][1]))
    temporary = Term("temporary", _transpose_temporary(dtype, at.tile, at.device))
    return [[at.buffer("input", dtype), at.buffer("output", dtype, tuple(turned)), temporary]]


def _transpose_page(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    each = prod(tile) * call.dtype.size_bytes
    temporary = _transpose_temporary(call.dtype, tile, device)
    return 2 * each + temporary, f"input and output {each:,} B each + temporary {temporary:,} B"


def _fill(emit: Emitter, call: Call) -> Value:
    dtype, shape = call.dtype, pad_rank(call.keywords["shape"], len(emit.space))
    return emit.fill(Constant(call.keywords["value"], dtype, dtype), shape)


_COPY = part("the copy", ("input",), lambda emit, call, x: x, one_tile)
_FILL = part("the fill", (), _fill, one_tile, "value dtype shape")
_TRANSPOSE = part(
    "the transpose", ("input",), _transpose, _transpose_footprint, "turned",
    ub_bytes=_transpose_page,
)  # fmt: skip
# An estimate: an atomic store is costed as a plain one.
_ATOMIC_ADD = part(
    "the atomic add", ("src",), lambda emit, call, x: emit.scatter(x, (), np.add), one_tile
)


def innermost(view: View) -> int | None:
    """The axis along which the view's elements lie closest."""
    moving = [axis for axis, stride in enumerate(view.strides) if stride]
    return min(moving, key=lambda axis: view.strides[axis], default=None)


def copy(graph: Builder, source: View, target: View | None = None) -> View:
    """Copies to `target`, or to a new tensor."""
    target = target or graph.allocate(Spec(source.shape, source.dtype))
    if source == target:
        return target
    if source.may_overlap(target):
        source = copy(graph, source)
    if innermost(source) == innermost(target):
        graph.place(_COPY, [source], [target], source.shape)
    else:
        axis = innermost(target) or 0
        # Cutting an axis that is short already, such as three channels, would shred the stores.
        kept = (axis,) if source.shape[axis] * source.dtype.size_bytes <= _SHORT_BYTES else ()
        turned = innermost(source) or 0, axis
        graph.place(_TRANSPOSE, [source], [target], source.shape, kept, turned=turned)
    return target


def fill(graph: Builder, target: View, value: Scalar) -> None:
    if 0 not in target.shape:
        shape = target.shape
        graph.place(_FILL, [], [target], shape, value=value, dtype=target.dtype, shape=shape)


def add_into(graph: Builder, source: View, target: View) -> None:
    source = copy(graph, source) if source.may_overlap(target) else source
    window = Indexed(
        target.shape, target.dtype, target.format, target.storage, target.strides, target.offset
    )
    graph.place(_ATOMIC_ADD, [source], [window], source.shape)


def reinterpret(graph: Builder, x: View, dtype: DType) -> View:
    view = x.reinterpreted(dtype) or copy(graph, x).reinterpreted(dtype)
    assert view is not None, "the op's geometry has checked that rows divide"
    return view
