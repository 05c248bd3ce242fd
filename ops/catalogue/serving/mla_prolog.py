"""All of MLA before its attention, in one launch: the projections, their norms and the rotation."""

from __future__ import annotations

from dataclasses import replace

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.cube.attention_operands import CACHE_CODES
from ascendsim.ops.catalogue.cube.attention_quantised import lacked_dtypes
from ascendsim.ops.catalogue.fused.composites import normalised, widened
from ascendsim.ops.catalogue.move.pairs import neighbours
from ascendsim.ops.catalogue.signatures import EPSILON, extents, floats, operand, refuse
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Geometry, Op, Page, declare, everywhere, find_op
from ascendsim.ops.ir.tensors import Spec, View

_SCALE_OF = {
    "x": "x_scale",
    "w_dq": "dq_scale",
    "w_uq_qr": "uq_qr_scale",
    "w_dkv_kr": "dkv_kr_scale",
}


def _check_dtypes(call: Call) -> None:
    dtypes = {name: x.dtype for name in _SCALE_OF if (x := operand(call, name))}
    floats(call, "gamma_q", "gamma_kv", "cos", "sin", *_SCALE_OF.values())
    if call.dtype.bits != 16:
        refuse(f"mla_prolog's w_uk must be fp16 or bf16, not {call.dtype}. Cast it.", "dtype")
    for name, dtype in dtypes.items():
        if dtype not in (call.dtype, *CACHE_CODES):
            message = f"mla_prolog's {name} must be {call.dtype} as w_uk is, int8 or fp8e4m3"
            refuse(f"{message}, not {dtype}. Cast it.", "dtype")
        if operand(call, _SCALE_OF[name]) and dtype is call.dtype:
            refuse(f"{name} is not quantised, so leave {_SCALE_OF[name]} out.", "dtype")
    if len({dtypes[name] for name in ("x", "w_dq", "w_dkv_kr")}) > 1:
        refuse("x, w_dq and w_dkv_kr must share a dtype. Quantise all of them or none.", "dtype")


def _geometry(call: Call) -> Geometry:
    n = extents(
        call, x="T hidden", w_dq="hidden Cq", w_uk="N D Ckv", gamma_q="Cq", gamma_kv="Ckv",
        cos="T R", sin="T R", x_scale="T", dq_scale="Cq",
    )  # fmt: skip
    n |= {"N*(D+R)": n["N"] * (n["D"] + n["R"]), "Ckv+R": n["Ckv"] + n["R"]}
    extents(
        call,
        n,
        w_uq_qr="Cq N*(D+R)",
        w_dkv_kr="hidden Ckv+R",
        uq_qr_scale="N*(D+R)",
        dkv_kr_scale="Ckv+R",
    )
    if any(n[axis] % 2 for axis in ("R", "D", "Ckv")):
        refuse("mla_prolog turns pairs, so R, D and Ckv must be even. Pad the odd one.")
    _check_dtypes(call)
    shapes = ((n["T"], *heads, n[last]) for heads in ([n["N"]], []) for last in ("Ckv", "R"))
    outputs = tuple(Spec(shape, call.dtype) for shape in shapes)
    return Geometry(outputs, outputs[0].shape)


def _turned(graph: Builder, x: View, cos: View, sin: View) -> View:
    """Neighbours are a pair. The result has all the first of them, and then all the second."""
    axis, half = len(x.shape) - 1, x.shape[-1] // 2
    result, (a, b) = graph.allocate(Spec(x.shape, x.dtype)), neighbours(graph, x)
    a, b = widened(graph, a), widened(graph, b)
    for start, own, other, join in ((0, a, b, "sub"), (half, b, a, "add")):
        c, s = (widened(graph, table.narrowed(axis, start, half)) for table in (cos, sin))
        turned = graph(join, graph("mul", own, c), graph("mul", other, s))
        graph.write(graph.cast(turned, x.dtype), result.narrowed(axis, start, half))
    return result


def _projected(
    graph: Builder, x: View, token_scale: View | None, w: View, scale: View | None, dtype: DType
) -> View:
    by_column = 1.0 if scale is None and w.dtype is DType.INT8 else scale
    w = replace(w, format="NZ")  # The library takes them in no other format.
    return graph("matmul", x, w, None, by_column, token_scale, out_dtype=dtype)


def _quantised(graph: Builder, x: View, codes: DType) -> tuple[View, View | None]:
    """Each row by its own peak. A normalised row is within fp8's range as it is."""
    if codes is not DType.INT8:
        return graph.cast(x, codes), None
    found, scales = graph.add(make_call(find_op("dynamic_quant"), x))
    return found, scales


def _mla_prolog(
    graph: Builder, x: View, w_dq: View, w_uq_qr: View, w_uk: View, w_dkv_kr: View, gamma_q: View,
    gamma_kv: View, cos: View, sin: View, x_scale: View | None, dq_scale: View | None,
    uq_qr_scale: View | None, dkv_kr_scale: View | None, epsilon: float,
) -> tuple[View, ...]:  # fmt: skip
    (heads, depth, latent), (tokens, rotary), dtype = w_uk.shape, cos.shape, w_uk.dtype
    low_q = _projected(graph, x, x_scale, w_dq, dq_scale, dtype)
    low_kv = _projected(graph, x, x_scale, w_dkv_kr, dkv_kr_scale, dtype)
    low_q = normalised(graph, widened(graph, low_q), gamma_q, epsilon)
    low_q, token_scale = _quantised(graph, low_q, w_uq_qr.dtype)
    kv = normalised(graph, widened(graph, low_kv.narrowed(1, 0, latent)), gamma_kv, epsilon)
    kv = graph.cast(kv, dtype)
    k_rotary = _turned(graph, low_kv.narrowed(1, latent, rotary), cos, sin)

    q = _projected(graph, low_q, token_scale, w_uq_qr, uq_qr_scale, dtype)
    q = graph.reshape(q, (tokens, heads, depth + rotary))
    absorbed = graph.allocate(Spec((tokens, heads, latent), dtype))
    by_head = q.narrowed(2, 0, depth).swapped(0, 1), w_uk
    target = absorbed.swapped(0, 1)
    graph.place(find_op("cube_matmul"), by_head, [target], target.shape, out_dtype=dtype)
    q_rotary = _turned(graph, q.narrowed(2, depth, rotary), cos.unsqueezed(1), sin.unsqueezed(1))
    return absorbed, q_rotary, kv, k_rotary


_REQUIRED = "x", "w_dq", "w_uq_qr", "w_uk", "w_dkv_kr", "gamma_q", "gamma_kv", "cos", "sin"
declare(Op(
    name="mla_prolog", family="matmul", operands=(*_REQUIRED, *_SCALE_OF.values()),
    optional=tuple(_SCALE_OF.values()), uniform=("w_uk",), kinds="f", geometry=_geometry,
    page=Page(dtypes=everywhere("fp16 bf16"), rank=(1, 3), takes_nz=True, any_size=True),
    cube_tiled=True, expand=_mla_prolog, objections=lacked_dtypes, keywords={"epsilon": EPSILON},
    takes_first_tile=True,
))  # fmt: skip
