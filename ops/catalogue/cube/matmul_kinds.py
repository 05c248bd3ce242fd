"""grouped_matmul and scaled_mm: their operands, in terms of the products that compute them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.ops.catalogue.common import dtype_keyword
from ascendsim.ops.catalogue.cube.grouped import grouped_product
from ascendsim.ops.catalogue.cube.matmul import (
    MATMUL,
    dtype_objections,
    may_mix,
    out_dtype_of,
    sizes_of,
    widens_weights,
)
from ascendsim.ops.catalogue.cube.numbers import numbers_keyword
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.cube import MX_BLOCK
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    Argument,
    Call,
    Geometry,
    InKernel,
    Keyword,
    MeaninglessCallError,
    Op,
    Page,
    Warn,
    declare,
    everywhere,
)
from ascendsim.ops.ir.options import parse_flag
from ascendsim.ops.ir.tensors import Shape, Spec, View, broadcast, ceil_div, pad_rank
from ascendsim.ops.ir.valid import valid_call, views_of, with_views

_FLAG = Keyword(False, parse_flag)
_BLOCK_SCALED = dtypes("fp8e4m3 fp8e5m2 fp4_e2m1")
_W4A8 = dtypes("fp8e4m3 fp4_e2m1"), dtypes("int8 int4")


def _as_matmul(call: Call, *arguments: Argument) -> Call:
    keywords = {name: x for name, x in call.keywords.items() if name in MATMUL.keywords}
    return make_call(MATMUL, *(arguments or call.arguments[: len(MATMUL.operands)]), **keywords)


def _by_group(call: Call, name: str, shape: Shape) -> Shape:
    """A bias or a scale as [G, steps of K, N], where G and the steps may be 1."""
    (_, _, k, n), groups = sizes_of(_as_matmul(call)), call.tensors[1].shape[0]
    laid = (shape[0], 1, shape[1]) if len(shape) == 2 else pad_rank(shape, 3)
    steps_fit = laid[1] == 1 or (name == "scale" and widens_weights(call) and k % laid[1] == 0)
    if len(laid) != 3 or laid[0] not in (1, groups) or laid[2] not in (1, n) or not steps_fit:
        raise MeaninglessCallError(
            "broadcast", f"The {name} must have the shape {groups, n} or ({n},), not {shape}."
        )
    return laid


def _check_block_scales(call: Call) -> None:
    ((groups,), m, k, n), given = sizes_of(_as_matmul(call)), call.arguments[5:]
    if not any(given):
        return
    if call.dtype not in _BLOCK_SCALED:
        raise MeaninglessCallError(
            "dtype", f"Block scales are for fp8 and fp4, not {call.dtype}. Give scale instead."
        )
    pairs = ceil_div(k, 2 * MX_BLOCK)
    of_weights = (n, pairs) if call.keywords["scale_b_trans"] else (pairs, n)
    for name, scales, shape in zip("ab", given, [(m, pairs), (groups, *of_weights)], strict=True):
        wanted = Spec((*shape, 2), DType.FP8E8M0)
        if not isinstance(scales, Spec) or (scales.shape, scales.dtype) != (
            wanted.shape,
            wanted.dtype,
        ):
            raise MeaninglessCallError(
                "shape", f"scale_{name} must be {wanted}, one for each {MX_BLOCK} steps of K, not "
                f"{scales or 'left out'}. Give scale_a and scale_b as quant_mx makes them.",
            )  # fmt: skip


def experts_may_mix(call: Call) -> bool:
    """Experts of 4 bits may also take inputs of 8 bits."""
    return may_mix(call) or tuple(x.dtype for x in call.tensors[:2]) in _W4A8


def _grouped_geometry(call: Call) -> Geometry:
    x, w = call.tensors[:2]
    if (len(x.shape), len(w.shape)) != (2, 3):
        raise MeaninglessCallError(
            "rank", "grouped_matmul takes x [M, K] and w [G, K, N]. Reshape them."
        )
    (_, m, _, n), sizes = sizes_of(_as_matmul(call)), call.keywords["group_sizes"].values
    if len(sizes) != w.shape[0] or sizes.min() < 0 or sizes.sum() != m:
        raise MeaninglessCallError(
            "attr", f"group_sizes must be {w.shape[0]} numbers from 0 up that add up to x's {m:,} "
            f"rows. These {len(sizes)} add up to {sizes.sum():,}; the least is {sizes.min():,}.",
        )  # fmt: skip
    bias, scale, token_scale = call.arguments[2:5]
    for name, given in (("bias", bias), ("scale", scale)):
        if isinstance(given, Spec):
            _by_group(call, name, given.shape)
    if isinstance(token_scale, Spec) and token_scale.shape not in ((m,), (m, 1)):
        raise MeaninglessCallError("broadcast", f"The token_scale must have the shape ({m},).")
    _check_block_scales(call)
    return Geometry((Spec((m, n), out_dtype_of(call)),), (m, n))


def _grouped(graph: Builder, *arguments: Any, **keywords: Any) -> View:
    call = Call(GROUPED_MATMUL, arguments, keywords)
    x, w, bias, scale, token_scale, scale_a, scale_b = arguments
    scale_b = scale_b.swapped(1, 2) if scale_b and keywords["scale_b_trans"] else scale_b
    bias, scale = (
        graph.reshape(given, _by_group(call, name, given.shape))
        if isinstance(given, View)
        else given
        for name, given in (("bias", bias), ("scale", scale))
    )
    x, w = (
        y.swapped(-1, -2) if keywords[f"{name}_trans"] else y for name, y in (("a", x), ("b", w))
    )
    return grouped_product(
        graph, x, w, bias, scale, token_scale, scale_a, scale_b,
        group_sizes=keywords["group_sizes"], out_dtype=out_dtype_of(call), relu=keywords["relu"],
    )  # fmt: skip


_EXTRAS = *MATMUL.optional, "scale_a", "scale_b"
GROUPED_MATMUL = declare(Op(
    name="grouped_matmul", family="matmul", operands=("x", "w", *_EXTRAS), optional=_EXTRAS,
    order=("x", "w", *MATMUL.optional, "group_sizes", "out_dtype", "a_trans", "b_trans", "relu"),
    scalars=("scale",), uniform=("x", "w"), mixes=experts_may_mix, kinds="fi",
    geometry=_grouped_geometry, page=replace(MATMUL.page, rank=(2, 3), any_size=True),
    cube_tiled=True, expand=_grouped,
    objections=lambda call, device: dtype_objections(_as_matmul(call), device),
    keywords={
        "group_sizes": numbers_keyword(1, "[128, 0, 64]", required=True),
        "out_dtype": dtype_keyword(), "a_trans": _FLAG, "b_trans": _FLAG, "relu": _FLAG,
        "scale_b_trans": _FLAG,
    },
))  # fmt: skip


def _unscaled(call: Call) -> Call:
    a, b, _, _, bias, scale = call.arguments
    return _as_matmul(call, a, b, bias, scale)


def _scale_shapes(call: Call) -> list[Shape]:
    """Without their batch axes."""
    _, m, k, n = sizes_of(_unscaled(call))
    pairs = ceil_div(k, 2 * MX_BLOCK)
    return [
        (*(sizes[::-1] if call.keywords[f"scale_{name}_trans"] else sizes), 2)
        for name, sizes in (("a", (m, pairs)), ("b", (pairs, n)))
    ]


def _scaled_geometry(call: Call) -> Geometry:
    geometry, batch = MATMUL.geometry(_unscaled(call)), sizes_of(_unscaled(call)).batch
    for name, scales, wanted in zip("ab", call.tensors[2:], _scale_shapes(call), strict=False):
        fits = scales.shape[-3:] == wanted and broadcast([scales.shape[:-3], batch]) == batch
        if not fits or scales.dtype is not DType.FP8E8M0:
            raise MeaninglessCallError(
                "shape", f"scale_{name} must be fp8e8m0 of shape {wanted}, one for each {MX_BLOCK} "
                f"steps of K, not {scales}.",
            )  # fmt: skip
    return geometry


def _valid_part(nominal: Call, held: Call, warn: Warn) -> Call:
    """Only the scales of what is valid in the matrices count."""
    a, b, *extras = views_of(valid_call(_unscaled(nominal), _unscaled(held), warn))
    scales = views_of(held)[2:4]
    for at, wanted in enumerate(_scale_shapes(with_views(held, (a, b, *scales, *extras)))):
        for axis, extent in enumerate(wanted, len(scales[at].shape) - 3):
            scales[at] = scales[at].narrowed(axis, 0, min(extent, scales[at].shape[axis]))
    return with_views(held, (a, b, *scales, *extras))


def _scaled(graph: Builder, *arguments: Any, **keywords: Any) -> View:
    plain, (scale_a, scale_b) = _unscaled(Call(SCALED_MM, arguments, keywords)), arguments[2:4]
    scale_a = scale_a.swapped(-2, -3) if keywords["scale_a_trans"] else scale_a
    scale_b = scale_b if keywords["scale_b_trans"] else scale_b.swapped(-2, -3)
    chosen = {**plain.keywords, "out_dtype": out_dtype_of(plain)}
    return graph("cube_matmul", *plain.arguments, scale_a, scale_b, **chosen)


SCALED_MM = declare(Op(
    name="scaled_mm", family="matmul", kinds="f",
    operands=("mat_a", "mat_b", "scale_a", "scale_b", "bias", "scale"),
    optional=("bias", "scale"), scalars=("scale",), uniform=("mat_a", "mat_b"),
    order=("mat_a", "mat_b", "out_dtype", "scale_a", "scale_b"), geometry=_scaled_geometry,
    page=Page(dtypes=everywhere("", "fp8e4m3 fp8e5m2 fp4_e2m1"), rank=(2, 5), takes_nz=True),
    mixes=lambda call: may_mix(_unscaled(call)), cube_tiled=True, expand=_scaled,
    cube_setter="set_cube_tile_shapes",
    in_kernel=InKernel(adjusted=_valid_part),
    objections=lambda call, device: dtype_objections(_unscaled(call), device),
    keywords={
        "out_dtype": dtype_keyword(), "a_trans": _FLAG, "b_trans": _FLAG, "scale_a_trans": _FLAG,
        "scale_b_trans": _FLAG, "relu": _FLAG, "split_k": MATMUL.keywords["split_k"],
    },
))  # fmt: skip
