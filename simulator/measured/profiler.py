"""One row of msprof's op_summary or torch_npu's kernel_details, as a workload.

Profiles record no attributes, so axes and transposes are inferred from the shapes. A row whose
shapes allow no reading, or several that matter, is refused with the reason.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import combinations, product
from math import prod
from typing import Any

from ascendsim.configs.dtypes import parse_dtype
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.op import REGISTRY, Argument
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import MAX_RANK, Shape, Spec, broadcast, spec
from ascendsim.simulator.measured.workload import Workload

# The library's name for an op, in lower case and without its version, where that is not ours.
_NAMES = {
    "adds": "add", "muls": "mul", "subs": "sub", "realdiv": "div", "divs": "div", "pows": "pow",
    "floordiv": "floor_div", "swish": "silu", "fastgelu": "silu", "leakyrelu": "lrelu",
    "equal": "eq", "notequal": "ne", "less": "lt", "lessequal": "le", "greater": "gt",
    "greaterequal": "ge", "select": "where", "invert": "bitwise_not", "tensormove": "clone",
    "reducesum": "sum", "reducemean": "mean", "reducemax": "amax", "reducemin": "amin",
    "reduceprod": "prod", "inplaceaddrmsnorm": "add_rms_norm", "addrmsnormbias": "add_rms_norm",
    "batchmatmul": "matmul", "quantbatchmatmul": "matmul", "matmulcommon": "matmul",
    "zeroslike": "zeros", "oneslike": "ones", "fill": "ones",
}  # fmt: skip
_READABLE_FAMILIES = ("elementwise", "reduction", "normalisation", "matmul", "creation")
PROFILE_AGAIN = (
    "Profile again with record_shapes=True and profiler_level=ProfilerLevel.Level1 in torch_npu, "
    "or with msprof --task-time=l1."
)
_ABSENT = ("UNDEFINED", "DT_UNDEFINED", "NULL", "")
_SIZES = re.compile(r"\d{1,15}(,\d{1,15})*")

Cells = Mapping[str, str]


def shape_cell(cell: str) -> list[Shape]:
    """Tensors are separated by semicolons and axes by commas. An empty item is a scalar."""
    shapes = []
    for item in re.sub(r'["\s]', "", cell).split(";"):
        if item and not (_SIZES.fullmatch(item) and item.count(",") < 2 * MAX_RANK):
            raise InputError(f"the shape {excerpt(item)} is not a list of sizes")
        shapes.append(tuple(map(int, item.split(","))) if item else ())
    return shapes


def _tensors(cells: Cells, side: str) -> list[Spec | None]:
    shapes = shape_cell(cells.get(f"{side}shapes", ""))
    dtypes, formats = (
        [item.strip(' "').upper() for item in cells.get(f"{side}{what}", "").split(";")]
        for what in ("datatypes", "formats")
    )
    if len(dtypes) < len(shapes):
        raise InputError(f"it has {len(shapes)} {side} shapes but {len(dtypes)} dtypes")
    tensors: list[Spec | None] = []
    for shape, dtype, layout in zip(shapes, dtypes, formats + [""] * len(shapes), strict=False):
        if dtype in _ABSENT:
            tensors.append(None)
            continue
        try:
            known = parse_dtype(dtype)
        except InputError:
            raise InputError(f"the dtype {excerpt(dtype)} is not modelled") from None
        if layout.endswith("NZ") and len(shape) >= 4:  # Stored as (n1, k1, k0, n0).
            *batch, n1, k1, k0, n0 = shape
            tensors.append(spec((*batch, k1 * k0, n1 * n0), known, "NZ"))
        else:
            tensors.append(spec(shape, known))
    return tensors


def _op_name(kernel_type: str) -> str:
    key = re.sub(r"v\d+$", "", re.sub(r"[^a-z0-9]", "", kernel_type.lower()))
    names = {
        n.replace("_", ""): n for n, op in REGISTRY.items() if op.listed and n[-1] != "_"
    } | _NAMES
    op = REGISTRY.get(names.get(key) or names.get(key.removesuffix("d"), ""))
    if op is None or op.family not in _READABLE_FAMILIES:
        raise InputError(f"{excerpt(kernel_type)} is not an op that replay models")
    return op.name


def _reduced_axes(shape: Shape, result: Shape) -> Shape:
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    if len(shape) == len(result):
        readings = [tuple(axis for axis in axes if result[axis] == 1)]
    else:
        kept = [extent for extent in result if extent != 1]
        readings = [
            chosen
            for chosen in combinations(axes, max(0, len(axes) - len(kept)))
            if [shape[axis] for axis in axes if axis not in chosen] == kept
        ]
    if len(readings) != 1 or not readings[0]:
        raise InputError(f"the axes that reduce {shape} to {result} cannot be told from the shapes")
    return readings[0]


def _matmul(
    inputs: list[Spec | None], output: Spec, cells: Cells
) -> tuple[list[Argument], dict[str, Any]]:
    a, b, *extras = [*inputs, None, None, None, None, None]
    if a is None or b is None or min(len(a.shape), len(b.shape), len(output.shape)) < 2:
        raise InputError("a matmul's operands are missing or 1-D")
    m, n = output.shape[-2:]
    # Weights are usually stored transposed, so that reading wins for a square one. NZ ones are not.
    orders = product(
        (False, True), (True, False) if b.format == "ND" and len(b.shape) == 2 else (False, True)
    )
    for a_trans, b_trans in orders:
        rows, k = a.shape[:-3:-1] if a_trans else a.shape[-2:]
        depth, columns = b.shape[:-3:-1] if b_trans else b.shape[-2:]
        slack = 32 if b.format == "NZ" else 1  # Its storage is padded to whole fractals.
        if rows == m and 0 <= depth - k < slack and 0 <= columns - n < slack:
            break
    else:
        raise InputError(f"the shapes {a.shape} and {b.shape} do not multiply to {output.shape}")
    b = spec((*b.shape[:-2], *((n, k) if b_trans else (k, n))), b.dtype, b.format)
    keywords: dict[str, Any] = {"a_trans": a_trans, "b_trans": b_trans, "out_dtype": output.dtype}
    keywords["hf32"] = a.dtype == "fp32" and cells.get("hf32eligible", "").upper() in (
        "YES",
        "TRUE",
    )
    given = [x if x is not None and x.shape else None for x in extras]
    if cells["type"].lower().startswith("quant"):  # Then come scale, offset, bias and token scale.
        keywords["scale"] = spec((n,), "fp32")
        keywords["token_scale"] = given[3] and spec((m,), "fp32")
        given = given[2:]
    keywords["bias"] = given[0] and spec((n,), "int32" if a.dtype.kind != "f" else given[0].dtype)
    return [a, b], keywords


def profiled_workload(cells: Cells) -> Workload:
    """`cells` hold `type`, `engine`, `blocks`, and the profile's own shape and dtype columns."""
    engine = cells["engine"].upper()
    if engine and not re.match(r"AI_?(VECTOR_?)?CORE|MIX|AI[CV]$", engine):
        raise InputError(f"it runs on {excerpt(engine)}, not on the AI cores")
    if not cells.get("inputshapes") or not cells.get("outputshapes"):
        raise InputError(f"the profile records no shapes for it. {PROFILE_AGAIN}")
    name = _op_name(cells["type"])
    op, inputs, output = REGISTRY[name], _tensors(cells, "input"), _tensors(cells, "output")[0]
    if output is None or inputs[0] is None:
        raise InputError("the profile records no dtypes for it")
    first, keywords = inputs[0], dict[str, Any]()
    operands: list[Argument] = [*inputs[: len(op.operands)]]
    if op.family == "matmul":
        operands, keywords = _matmul(inputs, output, cells)
    elif op.family == "creation":
        keywords = {"size": output.shape or (1,), "dtype": output.dtype}
    elif op.family == "reduction":
        keywords = {"dim": _reduced_axes(first.shape, output.shape)}
    elif name == "swiglu":
        halved = [
            a
            for a, pair in enumerate(zip(first.shape, output.shape, strict=False))
            if pair[0] != pair[1]
        ]
        keywords = {"dim": halved[0] if halved else -1}
    elif op.family == "normalisation" and len(operands) > 1:
        operands = _rows_flattened(operands)
    elif op.family == "elementwise":
        operands += [None] * (len(op.operands) - len(operands))
        for place, (operand, role) in enumerate(zip(operands, op.operands, strict=True)):
            if role in op.scalars and place and not (isinstance(operand, Spec) and operand.shape):
                operands[place] = 2 if name == "pow" else 1  # Its value is not recorded.
        shape = broadcast([x.shape for x in operands if isinstance(x, Spec)])
        if shape is None or prod(shape) != output.elements:
            raise InputError(f"its input shapes do not broadcast to {output.shape}")
        keywords = {"out_dtype": output.dtype} if name == "cast" else {}
    blocks = re.fullmatch(r"(\d{1,6})([.,]0*)?", cells["blocks"])
    options = Options(cores=(blocks and int(blocks[1])) or None, cache="in-model", force=True)
    return Workload(name, tuple(operands), tuple(keywords.items()), options)


def _rows_flattened(operands: list[Argument]) -> list[Argument]:
    """A norm's weights may span several axes, which it then treats as one."""
    weights = next((x for x in reversed(operands) if isinstance(x, Spec) and x.shape), None)
    row = (
        weights.elements
        if weights is not None and weights.shape != getattr(operands[0], "shape", ())
        else 0
    )
    return [
        None if not (isinstance(x, Spec) and x.shape)
        else spec((x.elements // row, row), x.dtype) if row and x.elements % row == 0
        else x
        for x in operands
    ]  # fmt: skip
