"""Rotary position embedding. It turns pairs of a row's elements, so tiles count pairs."""

from __future__ import annotations

from ascendsim.ops.catalogue.common import FLOATS
from ascendsim.ops.catalogue.fused.composites import float_weights, widened
from ascendsim.ops.catalogue.move.pairs import interleave, neighbours
from ascendsim.ops.catalogue.move.parts import shape_of
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Geometry, Keyword, MeaninglessCallError, Op, Page, declare
from ascendsim.ops.ir.options import parse_flag
from ascendsim.ops.ir.tensors import Spec, View, broadcast


def _geometry(call: Call) -> Geometry:
    *rows, width = shape = shape_of(call)
    if width % 2:
        raise MeaninglessCallError(
            "attr", f"rope turns pairs, and the last axis of {shape} is odd. Make it even."
        )
    for name, table in zip(("cos", "sin"), call.tensors[1:], strict=True):
        fits = table.shape[-1:] in ((width,), (width // 2,))
        if not fits or broadcast([shape[:-1], table.shape[:-1]]) != shape[:-1]:
            raise MeaninglessCallError(
                "broadcast", f"rope's {name} is {table.shape}. It must broadcast to {shape}, with "
                f"a last axis of {width}, or of {width // 2} for one angle a pair.",
            )  # fmt: skip
    return Geometry((Spec(shape, call.dtype),), (*rows, width // 2))


def _halves(x: View) -> tuple[View, View]:
    axis, half = len(x.shape) - 1, x.shape[-1] // 2
    return x.narrowed(axis, 0, half), x.narrowed(axis, half, half)


def _rope(graph: Builder, x: View, cos: View, sin: View, interleaved: bool) -> View:
    def members(of: View) -> list[View]:
        """Each pair's first and second, in fp32."""
        of = of.padded(len(x.shape))
        if of.shape[-1] != x.shape[-1]:
            return [widened(graph, of)] * 2
        return [widened(graph, m) for m in (neighbours(graph, of) if interleaved else _halves(of))]

    (a, b), (cos_a, cos_b), (sin_a, sin_b) = map(members, (x, cos, sin))
    first = graph("sub", graph("mul", a, cos_a), graph("mul", b, sin_a))
    second = graph("add", graph("mul", b, cos_b), graph("mul", a, sin_b))
    turned = graph.cast(first, x.dtype), graph.cast(second, x.dtype)
    if interleaved:
        return interleave(graph, *turned)
    result = graph.allocate(Spec(x.shape, x.dtype))
    for half, target in zip(turned, _halves(result), strict=True):
        graph.write(half, target)
    return result


declare(
    Op(
        name="rope", family="elementwise", operands=("x", "cos", "sin"), uniform=("x",), kinds="f",
        geometry=_geometry, page=Page(dtypes=FLOATS), expand=_rope, objections=float_weights,
        keywords={"interleaved": Keyword(False, parse_flag)},
    )
)  # fmt: skip
