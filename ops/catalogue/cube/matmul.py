"""matmul: on the cube cores, or as products and sums on the vector cores for other dtypes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, cast

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import dtype_keyword
from ascendsim.ops.catalogue.cube.grouped import grouped_product
from ascendsim.ops.catalogue.cube.numbers import numbers_keyword
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    Argument,
    Axes,
    Call,
    Compiler,
    DTypeTable,
    Geometry,
    InKernel,
    Keyword,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    declare,
)
from ascendsim.ops.ir.options import parse_count, parse_flag
from ascendsim.ops.ir.tensors import Scalar, Shape, Spec, View, broadcast

_EVERYWHERE, _EIGHT_BIT_FLOATS = "int8 fp16 bf16 fp32", dtypes("fp8e4m3 fp8e5m2")
PAGE_DTYPES: DTypeTable = {
    "2201": dtypes(f"{_EVERYWHERE} int4"),
    "3510": dtypes(f"{_EVERYWHERE} fp8e4m3 fp8e5m2 hf8 fp4_e2m1"),
}
CUBE_DTYPES = {dtype for listed in PAGE_DTYPES.values() for dtype in listed}
MAX_ND_COLUMNS = 65535

# From PyPTO's page, by input dtype.
_OUT_DTYPES = {"fp16": "fp16 fp32", "bf16": "bf16 fp32", "fp32": "fp32", "int8": "int32"}
_OUT_DTYPES |= {
    x: "fp16 bf16 fp32" if x.kind == "f" else "int32" for x in DType if x.is_low_precision
}
_BIAS_DTYPES = {"fp16": "fp16 fp32", "bf16": "fp32", "fp32": "fp32", "int8": "int32"}
_BIAS_DTYPES |= {x: names for x, names in _OUT_DTYPES.items() if x not in _BIAS_DTYPES}


class Sizes(NamedTuple):
    batch: Shape
    m: int
    k: int
    n: int


def sizes_of(call: Call) -> Sizes:
    a, b = call.tensors[:2]
    if min(len(a.shape), len(b.shape)) < 2:
        raise MeaninglessCallError("rank", "matmul takes 2 to 4 dimensions. Reshape a 1-D operand.")
    m, k = a.shape[:-3:-1] if call.keywords["a_trans"] else a.shape[-2:]
    other_k, n = b.shape[:-3:-1] if call.keywords["b_trans"] else b.shape[-2:]
    if k != other_k:
        raise MeaninglessCallError(
            "shape", f"K is {k} in {a} but {other_k} in {b}. Check a_trans and b_trans."
        )
    batch = broadcast([a.shape[:-2], b.shape[:-2]])
    if batch is None:
        raise MeaninglessCallError("broadcast", f"The batch axes of {a} and {b} do not broadcast.")
    return Sizes(batch, m, k, n)


def accumulator_dtype(dtype: DType) -> DType:
    return DType.FP32 if dtype.kind == "f" else DType.INT32 if dtype.size_bytes < 4 else dtype


def _is_scaled(call: Call) -> bool:
    return any(x is not None for x in call.arguments[3:5])


def widens_weights(call: Call) -> bool:
    """Whether whole numbers with a scale are the weights of 16-bit activations."""
    narrow = call.tensors[1].dtype in (DType.INT8, DType.INT4) and call.arguments[3] is not None
    return narrow and call.dtype in (DType.FP16, DType.BF16)


def may_mix(call: Call) -> bool:
    return widens_weights(call) or all(x.dtype in _EIGHT_BIT_FLOATS for x in call.tensors[:2])


def out_dtype_of(call: Call) -> DType:
    default = call.dtype
    if default in (DType.INT8, DType.INT4):
        default = DType.FP16 if _is_scaled(call) else DType.INT32
    chosen: DType = call.keywords["out_dtype"] or (
        DType.BF16 if default.is_low_precision else default
    )
    return chosen


def _per_token(shape: Shape, m: int) -> Shape:
    return shape if len(shape) > 1 and shape[-2:] == (m, 1) else (*shape, 1)


def _geometry(call: Call) -> Geometry:
    batch, m, k, n = sizes_of(call)
    for name, tensor in zip(call.op.operands[2:5], call.arguments[2:], strict=False):
        if isinstance(tensor, Spec):
            if (
                name == "scale"
                and widens_weights(call)
                and tensor.shape[1:] == (n,)
                and k % tensor.shape[0] == 0
            ):
                continue  # One for each group of steps along K.
            by_row = name == "token_scale"
            wanted = (*batch, m, 1) if by_row else (*batch, 1, n)
            shape = _per_token(tensor.shape, m) if by_row else tensor.shape
            if broadcast([shape, wanted]) != wanted:
                raise MeaninglessCallError(
                    "broadcast", f"matmul's {name} must have the shape ({m if by_row else n},) or "
                    f"{wanted}, not {tensor.shape}.",
                )  # fmt: skip
    return Geometry((Spec((*batch, m, n), out_dtype_of(call)),), (*batch, m, n))


def _expand(
    graph: Builder,
    a: View,
    b: View,
    bias: View | None,
    scale: View | Scalar | None,
    token_scale: View | None,
    **keywords: Any,
) -> View:
    arguments: tuple[Argument, ...] = (a, b, bias, scale, token_scale)
    call = Call(MATMUL, arguments, keywords)
    keywords["out_dtype"] = out_dtype = out_dtype_of(call)
    if widens_weights(call):
        return _with_narrow_weights(graph, call)
    late_bias = bias if bias and bias.dtype.kind == "f" and a.dtype.kind != "f" else None
    after_parts = keywords["split_k"] and scale is not None
    if a.dtype in CUBE_DTYPES and not (token_scale or late_bias or after_parts):
        return graph("cube_matmul", *arguments, **keywords)
    # The fixpipe scales whole sums by column only, so the rest is left to the vector cores.
    if a.dtype in CUBE_DTYPES:
        plain = keywords | {"out_dtype": accumulator_dtype(a.dtype), "relu": False}
        early = None if late_bias or keywords["split_k"] else bias
        result, bias = graph("cube_matmul", a, b, early, **plain), None if early else bias
    else:
        result = _on_vector_cores(graph, a, b, keywords["a_trans"], keywords["b_trans"])
    if bias and not late_bias:
        result = graph("add", result, graph.cast(bias, result.dtype))
    if token_scale is not None:
        token_scale = graph.reshape(token_scale, _per_token(token_scale.shape, result.shape[-2]))
    for factor in (scale, token_scale):
        if factor is not None:
            wide = graph.cast(factor, DType.FP32) if isinstance(factor, View) else float(factor)
            result = graph("mul", graph.cast(result, DType.FP32), wide)
    if late_bias:
        result = graph("add", graph.cast(result, DType.FP32), graph.cast(late_bias, DType.FP32))
    if keywords["relu"]:
        result = graph("relu", result)
    if result.dtype is out_dtype:
        return result
    # Quantising clamps. A plain product of integers wraps, as all integer arithmetic does.
    satmode = "ON" if result.dtype.kind == "f" else "OFF"
    return graph("cast", result, out_dtype=out_dtype, satmode=satmode)


def _with_narrow_weights(graph: Builder, call: Call) -> View:
    """As a grouped product, with a group for each matrix of weights."""
    (a, b, bias, scale, token_scale), (batch, m, k, n) = (
        cast(tuple[Any, ...], call.arguments),
        sizes_of(call),
    )
    a, b = (
        x.swapped(-1, -2) if call.keywords[f"{name}_trans"] else x
        for name, x in (("a", a), ("b", b))
    )
    groups, rows = prod(b.shape[:-2]), prod(batch) * m

    def by_group(x: Any, steps: int = 1) -> Any:
        if not isinstance(x, View):
            return x
        return graph.reshape(
            x, (x.elements // (steps * x.padded(1).shape[-1]), steps, x.padded(1).shape[-1])
        )

    steps = scale.shape[0] if isinstance(scale, View) and len(scale.shape) == 2 else 1
    a = graph.reshape(a, (rows, k))
    b = graph.reshape(b, (groups, k, n)) if len(b.shape) > 2 else b.unsqueezed(0)
    result = grouped_product(
        graph, a, b, by_group(bias), by_group(scale, steps), token_scale,
        group_sizes=numbers_keyword(1, "").parse("", [rows // groups] * groups),
        out_dtype=call.keywords["out_dtype"], relu=call.keywords["relu"],
    )  # fmt: skip
    return graph.reshape(result, (*batch, m, n))


def _on_vector_cores(graph: Builder, a: View, b: View, a_trans: bool, b_trans: bool) -> View:
    a, b = (x.swapped(-1, -2) if trans else x for x, trans in ((a, a_trans), (b, b_trans)))
    dtype = accumulator_dtype(a.dtype)
    rows, columns = a.unsqueezed(len(a.shape)), b.unsqueezed(len(b.shape) - 2)
    return graph("sum", graph("mul", graph.cast(rows, dtype), graph.cast(columns, dtype)), dim=-2)


def dtype_objections(call: Call, device: Device) -> Iterator[Objection]:
    dtype, out, (bias, scale, token_scale) = call.dtype, out_dtype_of(call), call.arguments[2:]
    scaled = scale is not None or token_scale is not None
    if dtype.is_low_precision and dtype not in device.cube.macs_per_cycle:
        message = f"The cube of {device.product} has no {dtype}. Cast first, or choose another."
        yield Objection("dtype", message, despite_force=True)
    compiles = out in dtypes("fp16 bf16 fp32 int32") and (dtype.kind == "f" or out != "fp16")
    if not compiles and not scaled:
        yield Objection(
            "dtype", f"matmul cannot turn {dtype} into {out} without a scale. Change out_dtype.",
            basis="compiler",
        )  # fmt: skip
    elif dtype in CUBE_DTYPES:
        allowed = _OUT_DTYPES[dtype].split()
        if scaled:
            allowed += ["int8", "fp16", "bf16", "fp32"] if dtype.kind == "i" else ["int8"]
        if out not in allowed and dtype is DType.FP32 and out.kind == "f":
            yield Objection(
                "dtype", f"matmul's page omits fp32 into {out}, but PyPTO takes it.", "warning"
            )
        elif out not in allowed:
            message = f"matmul turns {dtype} into {' or '.join(allowed)}, not {out}. Cast after it."
            yield Objection("dtype", message)
    if isinstance(bias, Spec) and dtype in CUBE_DTYPES:
        allowed = _BIAS_DTYPES[dtype].split()
        if dtype is DType.BF16 and device.vector.has("add", dtype):
            allowed.append(dtype)
        if widens_weights(call) or (scaled and dtype.kind != "f"):
            allowed += ["fp16", "bf16", "fp32"]
        if bias.dtype not in allowed:
            message = f"A {dtype} matmul takes its bias as {' or '.join(allowed)}. Cast it."
            yield Objection(
                "dtype", message, despite_force=dtype.kind != "f" and bias.dtype.kind == "f"
            )
    if any(isinstance(x, Spec) and x.dtype.kind != "f" for x in (scale, token_scale)):
        yield Objection("dtype", "Give matmul's scales as floats.", despite_force=True)
    if call.keywords["hf32"] and dtype is not DType.FP32:
        yield Objection(
            "attr", f"hf32 is a mode of fp32, not {dtype}. Leave it out.", despite_force=True
        )


def _objections(call: Call, device: Device) -> Iterator[Objection]:
    yield from dtype_objections(call, device)
    a, b = call.tensors[:2]
    if widens_weights(call):
        batches = prod(a.shape[:-2]), prod(b.shape[:-2])
        if batches[1] > 1 and a.shape[:-2] != b.shape[:-2]:
            message = "Narrow weights are one matrix, or one for each of the input's. Expand them."
            yield Objection("broadcast", message, despite_force=True)
    elif len(a.shape) != len(b.shape):
        message = "matmul's operands must have equal ranks. Add leading 1s to the shorter."
        yield Objection("rank", message, basis="compiler")
    for tensor in (a, b):
        rows, columns = (1, 1, *tensor.shape)[-2:]
        fractal, block = device.cube.fractal_rows, device.memory.block_bytes
        if tensor.format == "ND" and columns > MAX_ND_COLUMNS:
            message = f"An ND operand's last axis is at most {MAX_ND_COLUMNS:,}: {tensor} is over."
            message += " Store it transposed, or split the call."
            yield Objection("size", message, basis="compiler")
        elif tensor.format == "NZ" and tensor.dtype is DType.FP32:
            yield Objection("format", "matmul does not take fp32 in the NZ format. Pass it as ND.")
        elif tensor.format == "NZ" and (rows % fractal or tensor.dtype.bytes_of(columns) % block):
            message = f"An NZ tensor needs rows in {fractal}s and a last axis of whole {block} B"
            yield Objection("format", f"{message} blocks, unlike {tensor}. Pad it.")
    if call.keywords["split_k"] and not _is_scaled(call):
        if call.keywords["relu"] or any(x is not None for x in call.arguments[2:]):
            yield Objection(
                "attr",
                "split_k takes a bias or relu only with a scale. Apply them after it.",
                despite_force=True,
            )
        if out_dtype_of(call) not in (DType.FP32, DType.INT32):
            yield Objection(
                "attr", "split_k needs out_dtype fp32 or int32. Set it, and cast after."
            )


def _axes(call: Call) -> Axes:
    a_k, b_k = -2 if call.keywords["a_trans"] else -1, -1 if call.keywords["b_trans"] else -2
    extras, batch = len(call.tensors) - 2, range(len(call.tensors[0].shape) - 2)
    return [[a_k, b_k], [None, -3 - b_k, *[-1] * extras], *([axis, axis] for axis in batch)]


def _split_k(name: str, given: Any) -> int:
    """False, True (as many parts as fill the cores), or the number of parts."""
    if isinstance(given, bool):
        return given
    parts = parse_count(name, given, 0)
    return parts if parts > 1 else False


_FLAG = Keyword(False, parse_flag)
MATMUL = declare(
    Op(
        name="matmul",
        family="matmul",
        operands=("input", "mat2", "bias", "scale", "token_scale"),
        optional=("bias", "scale", "token_scale"),
        scalars=("scale",),
        uniform=("input", "mat2"),
        kinds="fiu",
        keywords={
            "out_dtype": dtype_keyword(),
            "a_trans": _FLAG,
            "b_trans": _FLAG,
            "hf32": _FLAG,
            "relu": _FLAG,
            "split_k": Keyword(False, _split_k),
        },
        geometry=_geometry,
        page=Page(dtypes=PAGE_DTYPES, rank=(2, 4), takes_nz=True),
        cube_tiled=True,
        cube_setter="set_cube_tile_shapes",
        mixes=may_mix,
        in_kernel=InKernel(axes=_axes),
        compiler=Compiler(footprint=lambda at: [[]], rank=(2, 4)),
        objections=_objections,
        expand=_expand,
    )
)
_BLOCK_SCALES = ("scale_a", "scale_b")  # Each [batch..., rows or columns, K / 64, 2].
declare(
    replace(
        MATMUL, name="cube_matmul", expand=None, unit="cube", listed=False,
        operands=MATMUL.operands + _BLOCK_SCALES, optional=MATMUL.optional + _BLOCK_SCALES,
    )
)  # fmt: skip
