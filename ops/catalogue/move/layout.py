"""Ops that reorder, join, stretch and pad tensors."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import UNARY, and_low_precision, axes_of, axis_keyword
from ascendsim.ops.catalogue.move.parts import (
    ANY_RANK,
    UP_TO_32_BITS,
    axis_of,
    copy,
    extents_keyword,
    fill,
    giving,
    number_fits,
    parse_number,
    shape_of,
)
from ascendsim.ops.catalogue.move.views import VALID_SHAPE, valid_part
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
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
    Warn,
    declare,
    everywhere,
    find_op,
    members,
)
from ascendsim.ops.ir.options import parse_choice
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Scalar, Shape, Spec, View, clip, pad_rank, with_extent
from ascendsim.ops.ir.valid import agreed, is_empty, views_of

MOST_CONCATENATED = 128
_TRANSPOSABLE = {4: ((0, 2), (1, 2), (1, 3), (2, 3)), 5: ((3, 4),)}  # Lower ranks swap any pair.


def _swap(rank: int, dim0: int, dim1: int) -> Shape:
    order, (first,), (second,) = list(range(rank)), axes_of(dim0, rank), axes_of(dim1, rank)
    order[first], order[second] = second, first
    return tuple(order)


def _reordered(call: Call, order: Shape) -> Geometry:
    shape = call.tensors[0].shape
    return giving(tuple(shape[axis] for axis in order), call.dtype, shape)


def _transpose_geometry(call: Call) -> Geometry:
    return _reordered(call, _swap(len(shape_of(call)), **call.keywords))


def _permute_geometry(call: Call) -> Geometry:
    rank, perm = len(shape_of(call)), call.keywords["perm"]
    if sorted(axis + rank * (axis < 0) for axis in perm) != list(range(rank)):
        raise MeaninglessCallError("attr", f"perm {perm} must list each of the {rank} axes once.")
    return _reordered(call, perm)


def _permute(graph: Builder, x: View, perm: Shape) -> View:
    """Tiles cut the input, and each is stored through a view of the output in the input's order."""
    order = [axis % len(perm) for axis in perm]
    result = graph.allocate(Spec(x.permuted(order).shape, x.dtype))
    copy(graph, x, result.permuted([order.index(axis) for axis in range(len(order))]))
    return result


def _transpose(graph: Builder, x: View, dim0: int, dim1: int) -> View:
    return _permute(graph, x, _swap(len(x.shape), dim0, dim1))


def _transposable(call: Call, device: Device) -> Iterator[Objection]:
    shape, dims = call.tensors[0].shape, call.keywords.values()
    rank = len(shape)
    if rank in _TRANSPOSABLE and all(-rank <= dim < rank for dim in dims):
        first, second = pair = tuple(sorted(dim % rank for dim in dims))
        trivial = first == second or shape[first] == shape[second] == 1
        if not trivial and pair not in _TRANSPOSABLE[rank]:
            allowed = ", ".join(map(str, _TRANSPOSABLE[rank]))
            message = f"At rank {rank}, transpose swaps only {allowed}, not {pair}. Use permute."
            yield Objection("attr", message)


declare(
    Op(
        name="transpose", family="layout", operands=UNARY, geometry=_transpose_geometry,
        page=Page(dtypes=and_low_precision(UP_TO_32_BITS), rank=(1, 5)), expand=_transpose,
        keywords=dict.fromkeys(("dim0", "dim1"), axis_keyword(None, required=True)),
        objections=_transposable,
    )
)  # fmt: skip
declare(
    Op(
        name="permute", family="layout", operands=UNARY, geometry=_permute_geometry,
        page=Page(dtypes=and_low_precision(f"bool {UP_TO_32_BITS} int64 uint64"), rank=(1, 5)),
        keywords={"perm": extents_keyword("(1, 0, 2)", required=True)}, expand=_permute,
    )
)  # fmt: skip


def _concat_geometry(call: Call) -> Geometry:
    axis, first = axis_of(call), shape_of(call)
    for shape in (tensor.shape for tensor in call.tensors):
        if len(shape) != len(first) or with_extent(shape, axis, first[axis]) != first:
            raise MeaninglessCallError(
                "broadcast", f"The shapes {first} and {shape} must be equal except on axis {axis}."
            )
    length = sum(tensor.shape[axis] for tensor in call.tensors)
    return giving(with_extent(first, axis, length), call.dtype)


def _concat(graph: Builder, *given: View | None, dim: int) -> View:
    parts = [part for part in given if part is not None]
    axis = dim % len(parts[0].shape)
    starts = list(accumulate((part.shape[axis] for part in parts), initial=0))
    result = graph.allocate(Spec(with_extent(parts[0].shape, axis, starts.pop()), parts[0].dtype))
    # Parts of one shape can share a stage if they are neighbours.
    for part, start in sorted(zip(parts, starts, strict=True), key=lambda p: -p[0].shape[axis]):
        copy(graph, part, result.narrowed(axis, start, part.shape[axis]))
    return result


def _valid_parts(nominal: Call, held: Call, warn: Warn) -> Call:
    """Only the parts that hold anything are joined."""
    axis, wholes, views = axis_of(nominal), nominal.tensors, views_of(held)
    holding = [n for n, view in enumerate(views) if 0 not in view.shape]
    for n in range(max(holding, default=0)):
        if n not in holding or views[n].shape[axis] < wholes[n].shape[axis]:
            warn(
                "concat_gap",
                f"Input {n} of concat is valid for only {list(views[n].shape)} of "
                f"{list(wholes[n].shape)}. On the chip the gap before the next input holds "
                "garbage. Use pypto.fillpad.",
                "error",
            )
    if not holding:
        return held
    calls = (make_call(held.op, *(x[n] for n in holding), **held.keywords) for x in (wholes, views))
    others = [[other] * len(holding) for other in range(len(wholes[0].shape)) if other != axis]
    return agreed(next(calls), next(calls), others)


def _several(call: Call, device: Device) -> Iterator[Objection]:
    if len(call.tensors) == 1:
        yield Objection("attr", "concat promises nothing for one tensor. Use clone.", "warning")


_PARTS = members("tensors", MOST_CONCATENATED)
declare(
    Op(
        name="concat", family="layout", operands=_PARTS, optional=_PARTS[1:], uniform=_PARTS,
        variadic="tensors", geometry=_concat_geometry, keywords={"dim": axis_keyword(0)},
        page=Page(dtypes=and_low_precision(f"{UP_TO_32_BITS} int64 uint64"), rank=ANY_RANK),
        expand=_concat, objections=_several, in_kernel=InKernel(adjusted=_valid_parts),
    )
)  # fmt: skip


def _expanded_shape(call: Call) -> Shape:
    old, new = shape_of(call), call.keywords["shape"]
    if len(old) != len(new) or any(b < 1 or a not in (1, b) for a, b in zip(old, new, strict=True)):
        raise MeaninglessCallError(
            "broadcast", f"{old} cannot expand to {new}. Keep the rank, and grow only extents of 1."
        )
    return valid_part(new, call.keywords["valid_shape"])


def _expand_clone(graph: Builder, x: View, shape: Shape, valid_shape: Shape | None) -> View:
    result = graph.allocate(Spec(valid_shape or shape, x.dtype))
    source = x.sliced((0,) * len(shape), clip(x.shape, result.shape))
    graph.place(EXPAND_CLONE, [source], [result], result.shape, shape=result.shape)
    return result


def _stretch(emit: Emitter, call: Call, x: Value) -> Value:
    shape = pad_rank(call.keywords["shape"], len(emit.space))
    mix = "row_expand" if x.shape[-1] != shape[-1] and not emit.in_registers else "copy"
    return x if x.shape == shape else emit.map("expand", None, [x], mix, shape=shape)


def _expand_footprint(at: Footprint) -> list[list[Term]]:
    source = clip(at.tile, at.call.tensors[0].shape)
    return [[at.buffer("input", at.call.dtype, source), at.buffer("output", at.call.dtype)]]


EXPAND_CLONE = declare(
    Op(
        name="expand_clone", family="layout", operands=UNARY, expand=_expand_clone, recipe=_stretch,
        geometry=lambda call: giving(_expanded_shape(call), call.dtype),
        page=Page(dtypes=everywhere(f"bool {UP_TO_32_BITS}")),
        compiler=Compiler(footprint=_expand_footprint),
        keywords={"shape": extents_keyword("(4, 8)", required=True), "valid_shape": VALID_SHAPE},
    )
)  # fmt: skip


def _framed(graph: Builder, x: View, shape: Shape, starts: Shape, value: Scalar) -> View:
    """A tensor of `shape` with `x` at `starts` and `value` around it. Nothing is written twice."""
    result = rest = graph.allocate(Spec(shape, x.dtype))
    if 0 not in x.shape:
        copy(graph, x, result.sliced(starts, x.shape))
    for axis, (start, extent) in enumerate(zip(starts, x.shape, strict=True)):
        fill(graph, rest.narrowed(axis, 0, start), value)
        fill(graph, rest.narrowed(axis, start + extent, shape[axis] - start - extent), value)
        rest = rest.narrowed(axis, start, extent)
    return result


def _padded(shape: Shape, pad: Shape) -> tuple[Shape, Shape]:
    """The new shape and where the old starts in it. `pad` is in pairs, from the last axis on."""
    before, after = (pad_rank(pad[side::2][::-1], len(shape), 0) for side in (0, 1))
    return tuple(map(sum, zip(before, shape, after, strict=True))), before


def _pad_geometry(call: Call) -> Geometry:
    shape, pad = shape_of(call), call.keywords["pad"]
    if len(pad) % 2 or not 0 < len(pad) <= 2 * len(shape) or min(pad) < 0:
        raise MeaninglessCallError(
            "attr", f"pad {pad} must be (0, right) or, from rank 2, (0, right, 0, bottom), and "
            "not negative.",
        )  # fmt: skip
    return giving(_padded(shape, pad)[0], call.dtype)


def _pad(graph: Builder, x: View, pad: Shape, mode: str, value: Scalar) -> View:
    return _framed(graph, x, *_padded(x.shape, pad), value)


def _pad_objections(call: Call, device: Device) -> Iterator[Objection]:
    yield from number_fits("value", call)
    if len(pad := call.keywords["pad"]) > 4 or any(pad[::2]):
        message = f"pad adds only at the right and the bottom, not {pad}. Use concat for the rest."
        yield Objection("attr", message)


def _fillpad_geometry(call: Call) -> Geometry:
    valid_part(shape_of(call), call.keywords["valid_shape"], least=0)
    return giving(shape_of(call), call.dtype)


def _fillpad(graph: Builder, x: View, mode: str, value: Scalar, valid_shape: Shape | None) -> View:
    origin = (0,) * len(x.shape)
    return _framed(graph, x.sliced(origin, valid_shape or x.shape), x.shape, origin, value)


_FILLING = {
    "mode": Keyword("constant", lambda name, given: parse_choice(name, given, ("constant",))),
    "value": Keyword(0, parse_number),
}


def _padding_alone(nominal: Call, held: Call, warn: Warn) -> Call:
    """The padding is valid even where nothing else is."""
    if not is_empty(held):
        return held
    shapes = held.tensors[0].shape, _pad_geometry(nominal).outputs[0].shape, shape_of(nominal)
    size = tuple(valid + new - old for valid, new, old in zip(*shapes, strict=True))
    value = held.keywords["value"]
    return make_call(find_op("full"), size=size, fill_value=value, dtype=held.dtype)


declare(
    Op(
        name="pad", family="layout", operands=UNARY, geometry=_pad_geometry, expand=_pad,
        in_kernel=InKernel(adjusted=_padding_alone),
        page=Page(dtypes=everywhere(UP_TO_32_BITS)), objections=_pad_objections,
        keywords={"pad": extents_keyword("(0, 3)", required=True), **_FILLING},
    )
)  # fmt: skip
declare(
    Op(
        name="fillpad", family="layout", operands=UNARY, geometry=_fillpad_geometry,
        page=Page(dtypes=everywhere(UP_TO_32_BITS), rank=(1, 2)), expand=_fillpad,
        keywords={**_FILLING, "valid_shape": VALID_SHAPE},
        objections=lambda call, device: number_fits("value", call),
    )
)  # fmt: skip
