"""Ops that look at a tensor's bytes in another way, or write into a window on it.

A result holds only its valid part: what lies within `valid_shape` and within the source.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import (
    EVERY_DTYPE,
    FULL_PRECISION,
    UNARY,
    axis_keyword,
    dtype_keyword,
)
from ascendsim.ops.catalogue.move.parts import (
    ANY_RANK,
    UP_TO_32_BITS,
    add_into,
    copy,
    extents_keyword,
    giving,
    in_multiples,
    reinterpret,
    shape_of,
)
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    Call,
    Geometry,
    InKernel,
    Keyword,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    declare,
    everywhere,
)
from ascendsim.ops.ir.options import parse_flag
from ascendsim.ops.ir.tensors import Shape, Spec, View, clip
from ascendsim.ops.ir.valid import in_whole_groups

VALID_SHAPE = extents_keyword("(3, 8)")
_ANY_TENSOR = Page(dtypes=EVERY_DTYPE, rank=ANY_RANK)
_ANY_FORMAT = replace(_ANY_TENSOR, takes_nz=True)
_OFFSETS = extents_keyword("(0, 16)", required=True)


def _layout(
    name: str, geometry: Callable[[Call], Geometry], expand: Callable[..., View], **fields: Any
) -> None:
    defaults: dict[str, Any] = {"operands": UNARY, "page": _ANY_TENSOR}
    declare(Op(name=name, family="layout", geometry=geometry, expand=expand, **defaults | fields))


def valid_part(shape: Shape, valid: Shape | None, least: int = 1) -> Shape:
    if valid is None:
        return shape
    if len(valid) != len(shape) or not all(
        least <= part <= whole for part, whole in zip(valid, shape, strict=True)
    ):
        raise MeaninglessCallError(
            "attr", f"valid_shape {valid} must give each axis of {shape} an extent from {least} "
            "up to its own.",
        )  # fmt: skip
    return valid


def _resolved(x: Spec, shape: Shape) -> Shape:
    known = prod(extent for extent in shape if extent != -1)
    full = tuple(x.elements // max(known, 1) if extent == -1 else extent for extent in shape)
    if shape.count(-1) > 1 or min(full, default=0) < 0 or prod(full) != x.elements:
        raise MeaninglessCallError(
            "attr", f"The shape {shape} cannot hold the {x.elements:,} elements of {x}. Keep "
            "their number; one extent may be -1.",
        )  # fmt: skip
    return full


def _reshape_geometry(call: Call) -> Geometry:
    shape = _resolved(call.tensors[0], call.keywords["shape"])
    return giving(valid_part(shape, call.keywords["valid_shape"]), call.dtype)


def _reshape(
    graph: Builder, x: View, shape: Shape, valid_shape: Shape | None, inplace: bool
) -> View:
    shape = _resolved(x, shape)
    reshaped = x.reshaped(shape) or graph.reshape(copy(graph, x), shape)
    return reshaped.sliced((0,) * len(shape), valid_shape or shape)


def _unsqueeze_geometry(call: Call) -> Geometry:
    shape, dim = call.tensors[0].shape, call.keywords["dim"]
    if not -len(shape) - 1 <= dim <= len(shape):
        raise MeaninglessCallError(
            "attr", f"dim {dim} is no place for a new axis. Use {-len(shape) - 1} to {len(shape)}."
        )
    axis = dim % (len(shape) + 1)
    return giving((*shape[:axis], 1, *shape[axis:]), call.dtype)


_layout(
    "reshape", _reshape_geometry, _reshape, page=_ANY_FORMAT,
    keywords={
        "shape": extents_keyword("(4, -1)", required=True),
        "valid_shape": VALID_SHAPE,
        "inplace": Keyword(False, parse_flag),
    },
)  # fmt: skip
_layout(
    "unsqueeze", _unsqueeze_geometry, lambda graph, x, dim: x.unsqueezed(dim % (len(x.shape) + 1)),
    keywords={"dim": axis_keyword(None, required=True)},
)  # fmt: skip


def _window(outer: Shape, shape: Shape, offsets: Shape) -> Shape:
    """The part of a window that lies inside `outer`."""
    if not len(outer) == len(shape) == len(offsets):
        raise MeaninglessCallError(
            "rank", f"The window {shape} and its offsets {offsets} must have the rank of {outer}."
        )
    if not all(0 <= start < whole for start, whole in zip(offsets, outer, strict=True)):
        raise MeaninglessCallError(
            "attr", f"The offsets {offsets} lie outside {outer}. Keep each from 0 to below its "
            "axis's extent.",
        )  # fmt: skip
    if min(shape, default=1) < 1:
        raise MeaninglessCallError("size", f"Every extent of the window {shape} must be 1 or more.")
    return tuple(min(n, whole - at) for n, whole, at in zip(shape, outer, offsets, strict=True))


def _viewed(
    x: Spec, shape: Shape | None, offsets: Shape | None, valid_shape: Shape | None
) -> tuple[Shape, Shape]:
    shape = x.shape if shape is None else shape
    offsets = (0,) * len(x.shape) if offsets is None else offsets
    return offsets, _window(x.shape, valid_part(shape, valid_shape), offsets)


def _rescaled(shape: Shape, old: DType, new: DType) -> Shape:
    if (old.bits < 8) != (new.bits < 8):
        message = f"A view of {old} as {new} is not modelled: 4-bit types are held unpacked. Cast."
        raise MeaninglessCallError("dtype", message)
    if old.size_bytes == new.size_bytes:
        return shape
    if not shape or shape[-1] * old.size_bytes % new.size_bytes:
        raise MeaninglessCallError(
            "attr", f"The last axis of {Spec(shape, old)} is not a whole number of {new} "
            f"elements. Make it a multiple of {new.size_bytes} B.",
        )  # fmt: skip
    return (*shape[:-1], shape[-1] * old.size_bytes // new.size_bytes)


def _view_geometry(call: Call) -> Geometry:
    keywords = dict(call.keywords)
    dtype = keywords.pop("dtype") or call.dtype
    _, shape = _viewed(call.tensors[0], **keywords)
    return giving(_rescaled(shape, call.dtype, dtype), dtype)


def _view(graph: Builder, x: View, dtype: DType | None, **window: Shape | None) -> View:
    return reinterpret(graph, x.sliced(*_viewed(x, **window)), dtype or x.dtype)


_layout(
    "view", _view_geometry, _view, page=_ANY_FORMAT,
    keywords={
        "shape": extents_keyword("(4, 16)"),
        "offsets": extents_keyword("(0, 16)"),
        "valid_shape": VALID_SHAPE,
        "dtype": dtype_keyword(),
    },
)  # fmt: skip


def _assemble_geometry(call: Call) -> Geometry:
    source, target = call.tensors
    inside = _window(target.shape, source.shape, call.keywords["offsets"])
    return giving(target.shape, target.dtype, inside)


def _assemble(graph: Builder, x: View, out: View, offsets: Shape, parallel: bool) -> View:
    inside = _window(out.shape, x.shape, offsets)
    copy(graph, x.sliced((0,) * len(inside), inside), out.sliced(offsets, inside))
    return out


def _overhang(call: Call, device: Device) -> Iterator[Objection]:
    (source, target), offsets = call.tensors, call.keywords["offsets"]
    axes = zip(offsets, source.shape, target.shape, strict=False)
    if any(start < whole < start + extent for start, extent, whole in axes):
        message = f"{source} at {offsets} overhangs {target}, so only the part inside is written."
        yield Objection("attr", message, "warning")


def _atomic_add_geometry(call: Call) -> Geometry:
    geometry, (source, target) = _assemble_geometry(call), call.tensors
    if geometry.space != source.shape:
        raise MeaninglessCallError(
            "attr", f"{source} at {call.keywords['offsets']} overhangs {target}. Move it inside."
        )
    return geometry


def _without_overhang(nominal: Call, held: Call) -> Call:
    """Of a source that is partly valid, only that part must lie inside."""
    (src, dst), rank = nominal.tensors, len(nominal.keywords["offsets"])
    if held.tensors[0].shape == src.shape or not len(src.shape) == len(dst.shape) == rank:
        return nominal
    inside = replace(src, shape=clip(src.shape, dst.shape))
    return Call(nominal.op, (inside, dst), {"offsets": (0,) * rank})


def _atomic_add(graph: Builder, src: View, dst: View, offsets: Shape) -> View:
    add_into(graph, src, dst.sliced(offsets, src.shape))
    return dst


_layout(
    "assemble", _assemble_geometry, _assemble, operands=("input", "out"), uniform=("input", "out"),
    order=("input", "offsets", "out"), objections=_overhang, page=_ANY_FORMAT,
    keywords={"offsets": _OFFSETS, "parallel": Keyword(False, parse_flag)},
)  # fmt: skip
_layout(
    "atomic_add", _atomic_add_geometry, _atomic_add, operands=("src", "dst"), kinds="fiu",
    uniform=("src", "dst"), order=("src", "offsets", "dst"), keywords={"offsets": _OFFSETS},
    page=Page(dtypes=FULL_PRECISION, rank=ANY_RANK),
    in_kernel=InKernel(judged=_without_overhang, updates="dst", in_memory="dst"),
)  # fmt: skip


def _pack(graph: Builder, x: View) -> View:
    return reinterpret(graph, graph.reshape(copy(graph, x), (x.elements,)), DType.UINT8)


def _unpack_geometry(call: Call) -> Geometry:
    shape, dtype = shape_of(call), call.keywords["dstDataType"]
    return giving(_rescaled(shape, call.dtype, dtype), dtype, shape)


def _unpack(graph: Builder, x: View, **keywords: DType) -> View:
    return reinterpret(graph, copy(graph, x), keywords["dstDataType"])


def _unpackable(call: Call, device: Device) -> Iterator[Objection]:
    if call.keywords["dstDataType"] not in dtypes(_PACKED):
        yield Objection("dtype", "unpack gives integers and floats, not bool. Choose one of them.")


def _whole_elements(call: Call, tile: Shape) -> Iterator[str]:
    return in_multiples(call, tile, -1, call.keywords["dstDataType"].size_bytes)


_PACKED = f"{UP_TO_32_BITS} int64 uint64"
_layout(
    "pack", lambda call: giving((call.tensors[0].size_bytes,), DType.UINT8, call.tensors[0].shape),
    _pack, operands=("self",), page=Page(dtypes=everywhere(_PACKED)),
)  # fmt: skip
_layout(
    "unpack", _unpack_geometry, _unpack, operands=("self",), objections=_unpackable,
    page=Page(dtypes=everywhere("uint8"), rank=(1, 1), tile_faults=_whole_elements),
    keywords={"dstDataType": dtype_keyword(required=True)},
    in_kernel=InKernel(adjusted=in_whole_groups(lambda c: c.keywords["dstDataType"].size_bytes)),
)  # fmt: skip
