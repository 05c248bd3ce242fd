"""Ops that read or write a table at places that another tensor names.

Only the elements named are moved, so time does not grow with the table. Costs are estimates:
each pick is one burst, and a store that adds or multiplies costs what a plain one does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import and_low_precision, axis_keyword
from ascendsim.ops.catalogue.move.indexed_parts import (
    MOST_INDICES,
    load_indexed,
    store_indexed,
    too_long_to_hold,
)
from ascendsim.ops.catalogue.move.parts import (
    UP_TO_32_BITS,
    axis_of,
    copy,
    giving,
    not_split,
    number_fits,
    parse_number,
    shape_of,
)
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    Axes,
    Call,
    Geometry,
    InKernel,
    Keyword,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    Warn,
    declare,
    everywhere,
    find_op,
    members,
)
from ascendsim.ops.ir.options import parse_choice, parse_flag
from ascendsim.ops.ir.tensors import Indexed, Scalar, Shape, Spec, View, indexed, with_extent
from ascendsim.ops.ir.valid import is_empty, views_of, with_views

_DIM = {"dim": axis_keyword(None, required=True)}
_SIGNED = "int16 int32 fp16 bf16 fp32"

Objections = Callable[[Call, Device], Iterator[Objection]]


def _index_op(name: str, *rules: Objections, indices: str = "int32 int64", **fields: Any) -> None:
    def objections(call: Call, device: Device) -> Iterator[Objection]:
        for operand, index in zip(call.op.operands, call.arguments, strict=True):
            is_index = operand.startswith(("index", "indices"))
            if is_index and isinstance(index, Spec) and index.dtype not in dtypes(indices):
                allowed = ", ".join(dtypes(indices))
                message = f"{name} takes indices in {allowed}, not {index.dtype}. Cast them."
                yield Objection("dtype", message, despite_force=index.dtype.kind not in "iu")
        for rule in rules:
            yield from rule(call, device)

    defaults: dict[str, Any] = {"order": ("input", "dim", "index"), "keywords": _DIM}
    if too_long_to_hold not in rules:  # The others hold an axis of the table in UB.
        fields["in_kernel"] = replace(fields.get("in_kernel", InKernel()), in_memory="input")
    declare(Op(name=name, family="index", objections=objections, **defaults | fields))


def _mismatch(message: str) -> MeaninglessCallError:
    return MeaninglessCallError("broadcast", message)


def _spanning(index: View, first_axis: int, rank: int) -> View:
    """`index` in a space of `rank` axes, from `first_axis` on."""
    for _ in range(rank - first_axis - len(index.shape)):
        index = index.unsqueezed(len(index.shape))
    return index.padded(rank)


def _index_within(call: Call, tensor: Spec, name: str, except_axis: int | None) -> None:
    index = call.tensors[1].shape
    pairs = enumerate(zip(index, tensor.shape, strict=False))
    if len(index) != len(tensor.shape) or any(a > b and n != except_axis for n, (a, b) in pairs):
        where = "any axis" if except_axis is None else f"any axis but {except_axis}"
        raise _mismatch(
            f"The index {index} must have the rank of {name}, {tensor.shape}, and be no larger on "
            f"{where}."
        )


def _by_element(table: View, dim: int, index: View) -> Indexed:
    axis = dim % len(table.shape)
    reached = table.sliced(
        (0,) * len(table.shape), with_extent(index.shape, axis, table.shape[axis])
    )
    return indexed(reached, range(axis, axis + 1), (index.shape[axis],), by_element=True)


def _index_cut(nominal: Call, held: Call, warn: Warn) -> Call:
    """An index counts only where the source is valid, and off `dim`, where the table is."""
    (table, index, *source), axis = views_of(held), axis_of(held)
    reach = with_extent(table.shape, axis, index.shape[axis])
    shape = tuple(map(min, index.shape, reach, *(view.shape for view in source)))
    return with_views(held, [table, index.sliced((0,) * len(shape), shape), *source])


def _copying(in_place: InKernel) -> InKernel:
    """For an op that updates a copy, which is all that it gives if there is nothing to put in."""

    def adjusted(nominal: Call, held: Call, warn: Warn) -> Call:
        held = in_place.adjusted(nominal, held, warn) if in_place.adjusted else held
        return make_call(find_op("clone"), held.tensors[0]) if is_empty(held) else held

    return InKernel(axes=in_place.axes, adjusted=adjusted)


def _put_axes(shared: int, call: Call) -> Axes:
    """The indices and the source go together, as do the last axes of the table and the source."""
    others = len(call.tensors) - 1
    return [
        [None, *[0] * others],
        *([-n, *[None] * (others - 1), -n] for n in range(1, shared + 1)),
    ]


def _gather_geometry(call: Call) -> Geometry:
    _index_within(call, call.tensors[0], "input", axis_of(call))
    return giving(call.tensors[1].shape, call.dtype)


def _gather(graph: Builder, x: View, index: View, dim: int) -> View:
    return load_indexed(graph, _by_element(x, dim, index), index, held_axis=dim % len(x.shape))


def _index_rank(most: int, call: Call, device: Device) -> Iterator[Objection]:
    if (rank := len(call.tensors[1].shape)) > most:
        message = f"{call.op.name}'s index has at most {most} dimensions, not {rank}. Reshape it."
        yield Objection("rank", message)


def _index_select_geometry(call: Call) -> Geometry:
    shape, axis = shape_of(call), axis_of(call)
    if not call.tensors[1].shape:
        raise MeaninglessCallError("rank", "The index needs an axis. Reshape it to (1,).")
    return giving((*shape[:axis], *call.tensors[1].shape, *shape[axis + 1 :]), call.dtype)


def _index_select(graph: Builder, x: View, index: View, dim: int) -> View:
    axis = dim % len(x.shape)
    table = indexed(x, range(axis, axis + 1), index.shape)
    return load_indexed(graph, table, _spanning(index, axis, len(table.shape)))


_index_op(
    "gather", partial(_index_rank, 4), too_long_to_hold, operands=("input", "index"),
    page=Page(dtypes=everywhere("int16 uint16 int32 uint32 fp16 bf16 fp32"), rank=(1, 5)),
    geometry=_gather_geometry, expand=_gather, in_kernel=InKernel(adjusted=_index_cut),
)  # fmt: skip
_index_op(
    "index_select", partial(_index_rank, 2), operands=("input", "index"), expand=_index_select,
    page=Page(dtypes=and_low_precision(UP_TO_32_BITS, "bool")), geometry=_index_select_geometry,
)  # fmt: skip


def _on_a_copy(
    in_place: Callable[..., View], graph: Builder, x: View, *rest: Any, **keywords: Any
) -> View:
    return in_place(graph, copy(graph, x), *rest, **keywords)


def _scatter_geometry(call: Call) -> Geometry:
    _index_within(call, call.tensors[0], "input", axis_of(call))
    for src in call.tensors[2:]:
        _index_within(call, src, "src", None)
    return giving(shape_of(call), call.dtype)


def _scatter(
    graph: Builder, x: View, index: View, src: View | Scalar, dim: int, reduce: str | None
) -> View:
    data = src.sliced((0,) * len(x.shape), index.shape) if isinstance(src, View) else src
    table = _by_element(x, dim, index)
    store_indexed(graph, table, [index], data, reduce, held_axis=dim % len(x.shape))
    return x


def _whole_dim(call: Call, tile: Shape) -> Iterator[str]:
    axis = axis_of(call)
    return not_split(call, tile, axis, max(tensor.shape[axis] for tensor in call.tensors[::2]))


def _finite_src(call: Call, device: Device) -> Iterator[Objection]:
    if isinstance(call.scalar, float) and not np.isfinite(call.scalar):
        yield Objection("attr", f"A scalar src must be finite, not {call.scalar}. Pass a tensor.")


_REDUCE = Keyword(None, lambda name, given: parse_choice(name, given, ("add", "multiply")))
_SCATTER_PAGE = Page(dtypes=everywhere(f"int8 uint8 {_SIGNED}"), tile_faults=_whole_dim)
_SCATTERS = InKernel(adjusted=_index_cut, updates="input")
for _name, _expand, _in_kernel in (
    ("scatter_", _scatter, _SCATTERS),
    ("scatter", partial(_on_a_copy, _scatter), _copying(_SCATTERS)),
):
    _index_op(
        _name, _finite_src, too_long_to_hold, operands=("input", "index", "src"), scalars=("src",),
        uniform=("input", "src"), page=_SCATTER_PAGE, in_kernel=_in_kernel,
        keywords={**_DIM, "reduce": _REDUCE}, geometry=_scatter_geometry, expand=_expand,
    )  # fmt: skip


def _scatter_update_geometry(call: Call) -> Geometry:
    shape, index, src = (tensor.shape for tensor in call.tensors)
    if len(shape) not in (2, 4) or len(index) != 2:
        raise MeaninglessCallError(
            "rank", f"scatter_update takes an input of 2 or 4 dimensions and an index of 2, not "
            f"{shape} and {index}. Reshape them.",
        )  # fmt: skip
    if call.keywords["dim"] != -2:
        raise MeaninglessCallError("attr", "scatter_update takes only dim=-2. Pass that.")
    wanted = (index[0] * index[1], shape[1]) if len(shape) == 2 else (*index, *shape[2:])
    if src != wanted:
        raise _mismatch(f"For the index {index}, src must have the shape {wanted}, not {src}.")
    return giving(shape, call.dtype, src)


def _scatter_update(graph: Builder, x: View, index: View, src: View, dim: int) -> View:
    """A paged cache: at rank 4, an index counts through blocks and the rows in them."""
    paged = len(x.shape) // 2
    table = indexed(x, range(paged), src.shape[:paged])
    rows = _spanning(graph.reshape(index, src.shape[:paged]), 0, len(x.shape))
    store_indexed(graph, table, [rows], src)
    return x


def _whole_rows(call: Call, tile: Shape) -> Iterator[str]:
    yield from not_split(call, tile, -1, shape_of(call)[-1])
    if len(tile) == 2 and (width := call.tensors[1].shape[1]) % tile[0]:
        yield f"scatter_update's page wants the tile's {tile[0]} rows to divide {width}. Try 1."


def _one_head(call: Call, device: Device) -> Iterator[Objection]:
    if len(shape := call.tensors[0].shape) == 4 and shape[2] != 1:
        yield Objection("size", f"Axis 2 of {shape} must be 1. Merge it into the last.")


_index_op(
    "scatter_update", _one_head, indices="int16 int32 int64", operands=("input", "index", "src"),
    page=Page(dtypes=everywhere(_SIGNED, "fp8e4m3 fp8e5m2 hf8"), tolerated=dtypes("int8"),
              rank=(2, 4), tile_faults=_whole_rows),
    uniform=("input", "src"), geometry=_scatter_update_geometry, expand=_scatter_update,
    in_kernel=InKernel(axes=partial(_put_axes, 1), updates="input"),
)  # fmt: skip


def _index_add_geometry(in_ub: bool, call: Call) -> Geometry:
    axis, (shape, index, source) = axis_of(call), (tensor.shape for tensor in call.tensors)
    if len(index) != 1:
        raise MeaninglessCallError("rank", f"The index {index} must have one axis. Reshape it.")
    if source != (wanted := with_extent(shape, axis, index[0])):
        raise _mismatch(f"For {index[0]:,} indices, source must be {wanted}, not {source}.")
    return giving(shape, call.dtype, shape if in_ub else source)


def _index_add(
    in_ub: bool, graph: Builder, x: View, index: View, source: View, dim: int, alpha: Scalar
) -> View:
    axis = dim % len(x.shape)
    table, rows = (
        indexed(x, range(axis, axis + 1), index.shape),
        _spanning(index, axis, len(x.shape)),
    )
    store_indexed(graph, table, [rows], source, "add", alpha, axis if in_ub else None)
    return x


def _alpha_fits(call: Call, device: Device) -> Iterator[Objection]:
    return number_fits("alpha", call)


def _index_add_axes(call: Call) -> Axes:
    axes = range(len(shape_of(call)))
    return [[None, 0, axis] if axis == axis_of(call) else [axis, None, axis] for axis in axes]


def _declare_index_add(copying: str, in_place: str, names: str, in_ub: bool) -> None:
    expand = partial(_index_add, in_ub)
    rules = (_alpha_fits, too_long_to_hold) if in_ub else (_alpha_fits,)
    page = Page(dtypes=everywhere(names), rank=(1, 5), tile_faults=_whole_dim if in_ub else None)
    adds = InKernel(axes=_index_add_axes, updates="input")
    for name, how, in_kernel in (
        (in_place, expand, adds),
        (copying, partial(_on_a_copy, expand), _copying(adds)),
    ):
        _index_op(
            name, *rules, operands=("input", "index", "source"), uniform=("input", "source"),
            page=page, kinds="fiu", geometry=partial(_index_add_geometry, in_ub), expand=how,
            keywords={**_DIM, "alpha": Keyword(1, parse_number)}, in_kernel=in_kernel,
        )  # fmt: skip


_declare_index_add("index_add", "index_add_", f"int8 {_SIGNED}", in_ub=False)
_declare_index_add("index_add_ub", "index_add__ub", _SIGNED, in_ub=True)


def _index_put_geometry(call: Call) -> Geometry:
    shape, *indices, values = (tensor.shape for tensor in call.tensors)
    if len(set(indices)) > 1 or len(indices[0]) != 1 or len(indices) > len(shape):
        raise _mismatch(
            f"indices must be at most {len(shape)} tensors of one axis and one length, not "
            f"{', '.join(map(str, indices))}."
        )
    if values != (wanted := (*indices[0], *shape[len(indices) :])):
        raise _mismatch(f"For these indices, values must have the shape {wanted}, not {values}.")
    return giving(shape, call.dtype, values)


def _index_put(graph: Builder, x: View, *rest: View | None, accumulate: bool) -> View:
    *indices, values = filter(None, rest)
    table = indexed(x, range(len(indices)), values.shape[:1], len(indices))
    rows = [_spanning(index, 0, len(values.shape)) for index in indices]
    store_indexed(graph, table, rows, values, "add" if accumulate else None)
    return x


def _accumulates(call: Call, device: Device) -> Iterator[Objection]:
    if call.keywords["accumulate"] and call.dtype not in (allowed := dtypes(f"int8 {_SIGNED}")):
        message = f"accumulate=True takes {', '.join(allowed)}, not {call.dtype}. Cast first."
        yield Objection("dtype", message)


_INDICES = members("indices", MOST_INDICES)
_index_op(
    "index_put_", _accumulates, indices="int8 uint8 int16 uint16 int32 uint32 int64 uint64",
    operands=("input", *_INDICES, "values"), optional=_INDICES[1:], variadic="indices", order=(),
    uniform=("input", "values"), page=Page(dtypes=everywhere(f"{UP_TO_32_BITS} int64 uint64")),
    keywords={"accumulate": Keyword(False, parse_flag)}, geometry=_index_put_geometry,
    expand=_index_put,
    in_kernel=InKernel(
        axes=lambda call: _put_axes(len(call.tensors[-1].shape) - 1, call), updates="input",
        short_tile=True,
    ),
)  # fmt: skip
