"""matmul: on the cube cores, or as products and sums on the vector cores for other dtypes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import dtype_keyword
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    Argument,
    Axes,
    Call,
    Compiler,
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
from ascendsim.ops.ir.options import parse_count, parse_flag
from ascendsim.ops.ir.tensors import Scalar, Shape, Spec, View, broadcast

CUBE_DTYPES = dtypes("int8 fp16 bf16 fp32")
MAX_ND_COLUMNS = 65535

# From PyPTO's page, by input dtype.
_OUT_DTYPES = {"fp16": "fp16 fp32", "bf16": "bf16 fp32", "fp32": "fp32", "int8": "int32"}
_BIAS_DTYPES = {"fp16": "fp16 fp32", "bf16": "fp32", "fp32": "fp32", "int8": "int32"}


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


def out_dtype_of(call: Call) -> DType:
    dtype, scaled = call.dtype, any(x is not None for x in call.arguments[3:])
    default = dtype if dtype is not DType.INT8 else DType.FP16 if scaled else DType.INT32
    chosen: DType = call.keywords["out_dtype"] or default
    return chosen


def _per_token(shape: Shape, m: int) -> Shape:
    return shape if len(shape) > 1 and shape[-2:] == (m, 1) else (*shape, 1)


def _geometry(call: Call) -> Geometry:
    batch, m, _, n = sizes_of(call)
    for name, tensor in zip(call.op.operands[2:], call.arguments[2:], strict=True):
        if isinstance(tensor, Spec):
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
    if a.dtype in CUBE_DTYPES and token_scale is None:
        return graph("cube_matmul", *arguments, **keywords)
    # The fixpipe scales by column only, so scales by row are left to the vector cores.
    if a.dtype in CUBE_DTYPES:
        plain = keywords | {"out_dtype": accumulator_dtype(a.dtype), "relu": False}
        result = graph("cube_matmul", a, b, bias, **plain)
    else:
        result = _on_vector_cores(graph, a, b, keywords["a_trans"], keywords["b_trans"])
        result = result if bias is None else graph("add", result, graph.cast(bias, result.dtype))
    if token_scale is not None:
        token_scale = graph.reshape(token_scale, _per_token(token_scale.shape, result.shape[-2]))
    for factor in (scale, token_scale):
        if factor is not None:
            wide = graph.cast(factor, DType.FP32) if isinstance(factor, View) else float(factor)
            result = graph("mul", graph.cast(result, DType.FP32), wide)
    if keywords["relu"]:
        result = graph("relu", result)
    if result.dtype is out_dtype:
        return result
    # Quantising clamps. A plain product of integers wraps, as all integer arithmetic does.
    satmode = "ON" if result.dtype.kind == "f" else "OFF"
    return graph("cast", result, out_dtype=out_dtype, satmode=satmode)


def _on_vector_cores(graph: Builder, a: View, b: View, a_trans: bool, b_trans: bool) -> View:
    a, b = (x.swapped(-1, -2) if trans else x for x, trans in ((a, a_trans), (b, b_trans)))
    dtype = accumulator_dtype(a.dtype)
    rows, columns = a.unsqueezed(len(a.shape)), b.unsqueezed(len(b.shape) - 2)
    return graph("sum", graph("mul", graph.cast(rows, dtype), graph.cast(columns, dtype)), dim=-2)


def _dtype_objections(call: Call, device: Device) -> Iterator[Objection]:
    dtype, out, (bias, scale, token_scale) = call.dtype, out_dtype_of(call), call.arguments[2:]
    scaled = scale is not None or token_scale is not None
    compiles = out in dtypes("fp16 bf16 fp32 int32") and (dtype.kind == "f" or out != "fp16")
    if not compiles and not scaled:
        yield Objection(
            "dtype", f"matmul cannot turn {dtype} into {out} without a scale. Change out_dtype.",
            basis="compiler",
        )  # fmt: skip
    elif dtype in CUBE_DTYPES:
        allowed = _OUT_DTYPES[dtype].split()
        if scaled:
            allowed += ["int8", "fp16", "bf16", "fp32"] if dtype is DType.INT8 else ["int8"]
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
    yield from _dtype_objections(call, device)
    a, b = call.tensors[:2]
    if len(a.shape) != len(b.shape):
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
        elif tensor.format == "NZ" and (rows % fractal or columns * a.dtype.size_bytes % block):
            message = f"An NZ tensor needs rows in {fractal}s and a last axis of whole {block} B"
            yield Objection("format", f"{message} blocks, unlike {tensor}. Pad it.")
    if call.keywords["split_k"]:
        if call.keywords["relu"] or any(x is not None for x in call.arguments[2:]):
            yield Objection(
                "attr",
                "split_k takes no bias, scale or relu. Apply them after it.",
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
        page=Page(dtypes=everywhere(" ".join(CUBE_DTYPES)), rank=(2, 4), takes_nz=True),
        cube_tiled=True,
        in_kernel=InKernel(axes=_axes),
        compiler=Compiler(footprint=lambda at: [[]], rank=(2, 4)),
        objections=_objections,
        expand=_expand,
    )
)
declare(replace(MATMUL, name="cube_matmul", expand=None, unit="cube", listed=False))
