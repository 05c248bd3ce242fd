"""Elements that an op drops here, because its other operand is not valid so far.

Here an op works on the part that is valid in all its operands. In PyPTO the result of add and its
like is valid as far as the first operand is, and holds garbage past the end of the second. The two
agree until those elements are reduced over, padded round or written, which is then an error.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ascendsim.ops.ir.op import BROADCASTS, Call
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.ir.valid import views_of

# From BinaryBrcinlineInferFunc in PyPTO's op_infer_shape_impl.cpp.
_FIRST_OPERAND_DECIDES = ("add", "sub", "mul", "div", "maximum", "minimum")


@dataclass(frozen=True)
class Overhang:
    axes: frozenset[int]  # Counted from the end, as -1.
    line: Line  # Of the op that dropped them.
    is_carried: bool  # They belong to a value that a loop hands from one iteration to the next.

    def kept_in(self, before: Shape, after: Shape) -> Overhang | None:
        """In a tensor of the nominal shape `after`, made from one of the shape `before`."""
        rank = min(len(before), len(after))
        axes = frozenset(a for a in self.axes if -a <= rank and before[a] == after[a])
        return replace(self, axes=axes) if axes else None

    def mistake(self, use: str, where: str) -> tuple[str, str, Line]:
        """Its code, message and line, once the line `where` has put it to `use`."""
        code = "carried_value_shrinks" if self.is_carried else "partial_operand"
        message = (
            f"One operand is valid less far than the other, so part of the result is lost or "
            f"garbage, and {where} {use} it. Use pypto.fillpad on the partial operand."
        )
        return code, message, self.line


def of_result(
    held: Call,
    run: Call,
    nominal: Call,
    own: Sequence[Overhang | None],
    carried: Sequence[bool],
    line: Line,
) -> Overhang | None:
    """For an elementwise op. `held` has each operand's valid part, and `run` the part that is
    used. `own` and `carried` have an entry for each tensor."""
    shapes, first_decides = (
        [x.shape for x in nominal.tensors],
        held.op.name in _FIRST_OPERAND_DECIDES,
    )
    for number, (whole, used) in enumerate(zip(views_of(held), views_of(run), strict=False)):
        axes = [a for a in range(-len(whole.shape), 0) if used.shape[a] < whole.shape[a]]
        if axes and (carried[number] or (first_decides and number == 0)):
            return Overhang(frozenset(axes), line, carried[number])
    for number, overhang in enumerate(own):
        # Past the end of a first operand that is cut short too, the chip computes nothing.
        if overhang and (
            number == 0
            or overhang.is_carried
            or any(-a > len(shapes[0]) or shapes[0][a] == 1 for a in overhang.axes)
            or not first_decides
        ):
            return overhang
    return None


def is_elementwise(call: Call) -> bool:
    return call.op.in_kernel is BROADCASTS or call.op.family == "elementwise"


def is_summed_over(overhang: Overhang, nominal: Call) -> bool:
    """Whether the op mixes the elements of its first operand along an axis of `overhang`."""
    rank, geometry = len(nominal.tensors[0].shape), nominal.op.geometry(nominal)
    if nominal.op.cube_tiled:
        depth = -2 if nominal.keywords.get("a_trans") else -1
        return depth in overhang.axes
    return len(geometry.space) == rank and any(a - rank in overhang.axes for a in geometry.reduced)
