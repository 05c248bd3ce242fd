"""The small kernels round a gated delta rule: its gates, and the norms before and after it."""

from __future__ import annotations

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.fused.composites import divided, normalised, widened
from ascendsim.ops.catalogue.library.activations import wide_softplus
from ascendsim.ops.catalogue.move.parts import shape_of
from ascendsim.ops.catalogue.signatures import (
    EPSILON,
    FLOAT_PAGE,
    all_floats,
    extents,
    refuse,
)
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Geometry, Op, declare
from ascendsim.ops.ir.tensors import Spec, View


def _gates_geometry(call: Call) -> Geometry:
    extents(call, a="T Hv", b="T Hv", a_log="Hv", dt_bias="Hv")
    shape = call.tensors[0].shape
    return Geometry((Spec(shape, DType.FP32), Spec(shape, call.dtype)), shape)


def _gates(graph: Builder, a: View, b: View, a_log: View, dt_bias: View) -> tuple[View, View]:
    step = wide_softplus(graph, graph("add", widened(graph, a), widened(graph, dt_bias, 2)))
    rate = graph("mul", graph("exp", widened(graph, a_log, 2)), -1.0)
    return graph("mul", step, rate), graph("sigmoid", b)


def _row_geometry(call: Call) -> Geometry:
    shape = shape_of(call)
    return Geometry((Spec(shape, call.dtype),), shape, (len(shape) - 1,))


def _l2_norm(graph: Builder, x: View, epsilon: float) -> View:
    wide = widened(graph, x)
    total = graph("sum", graph("mul", wide, wide), dim=-1, keepdim=True)
    factor = divided(graph, 1.0, graph("sqrt", graph("add", total, epsilon)))
    return graph.cast(graph("mul", wide, factor), x.dtype)


def _gated_geometry(call: Call) -> Geometry:
    shape, gate = shape_of(call), call.tensors[1]
    if gate.shape != shape:
        refuse(f"gated_rms_norm's gate must have x's shape {shape}, not {gate.shape}. Reshape it.")
    extents(call, {"D": shape[-1]}, gamma="D")
    return _row_geometry(call)


def _gated_rms_norm(graph: Builder, x: View, gate: View, gamma: View, epsilon: float) -> View:
    normed = normalised(graph, widened(graph, x), gamma, epsilon)
    return graph.cast(graph("mul", normed, graph("silu", widened(graph, gate))), x.dtype)


declare(Op(
    name="delta_gates", family="elementwise", operands=("a", "b", "a_log", "dt_bias"),
    uniform=("a", "b"), kinds="f", geometry=_gates_geometry, page=FLOAT_PAGE, expand=_gates,
    objections=all_floats,
))  # fmt: skip
declare(Op(
    name="l2_norm", family="normalisation", operands=("x",), uniform=("x",), kinds="f",
    geometry=_row_geometry, page=FLOAT_PAGE, expand=_l2_norm, keywords={"epsilon": EPSILON},
))  # fmt: skip
declare(Op(
    name="gated_rms_norm", family="normalisation", operands=("x", "gate", "gamma"), uniform=("x",),
    kinds="f", geometry=_gated_geometry, page=FLOAT_PAGE, expand=_gated_rms_norm,
    objections=all_floats, keywords={"epsilon": EPSILON},
))  # fmt: skip
