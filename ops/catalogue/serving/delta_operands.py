"""What the two forms of the gated delta rule share: their operands, and where a head's lie.

For each token, state = state * exp(g), and then state += beta * (v - state k) k^T. The result is
state q * scale.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from ascendsim.ops.catalogue.common import parse_real
from ascendsim.ops.catalogue.signatures import extents, refuse
from ascendsim.ops.ir.algorithm import spread
from ascendsim.ops.ir.op import Call, Keyword
from ascendsim.ops.ir.program import Region
from ascendsim.ops.ir.tensors import Shape, View, with_extent

BATCH, HEAD, TOKEN, KEY, VALUE = range(RANK := 5)
OPERANDS = "q", "k", "v", "g", "beta", "state"
SCALE = Keyword(None, parse_real)


def checked_extents(call: Call) -> dict[str, int]:
    n = extents(
        call, q="B S Hk Dk", k="B S Hk Dk", v="B S Hv Dv", g="B S Hv", beta="B S Hv",
        state="B Hv Dv Dk",
    )  # fmt: skip
    if n["Hv"] % n["Hk"]:
        refuse(
            f"v has {n['Hv']} heads and k has {n['Hk']}. Make the first a multiple of the other."
        )
    return n


def shape_with(tokens: int = 1, keys: int = 1, values: int = 1) -> Shape:
    """Of a tile of one head of one sequence."""
    return 1, 1, tokens, keys, values


@dataclass(frozen=True)
class DeltaHeads:
    q: View
    k: View
    v: View
    g: View
    beta: View
    state: View
    scale: float

    @staticmethod
    def of(call: Call) -> DeltaHeads:
        q, k, v, g, beta, state = cast(list[View], call.tensors)
        scale = call.keywords["scale"]
        return DeltaHeads(q, k, v, g, beta, state, q.shape[3] ** -0.5 if scale is None else scale)

    def by_token(self, tensor: View, tokens: int, axis: int = VALUE, width: int = 0) -> Region:
        """Of a tensor [B, S, heads] or [B, S, heads, size], whose last axis lies along `axis`.
        A head of q or k serves several neighbouring heads of v."""
        axes = (BATCH, TOKEN, HEAD, axis)[: len(tensor.shape)]
        view, sharing = spread(tensor, RANK, *axes), self.v.shape[2] // tensor.shape[2]
        shape = with_extent(shape_with(tokens), axis, width or view.shape[axis])
        return Region(view, shape, with_extent((1,) * RANK, HEAD, sharing))

    def of_state(self, tensor: View, values: int) -> Region:
        """Of a tensor [B, Hv, Dv, Dk], or with an axis of tokens after B."""
        tokens = (TOKEN,) * (len(tensor.shape) - 4)
        view = spread(tensor, RANK, BATCH, *tokens, HEAD, VALUE, KEY)
        # A whole step has passed since a state was written, so L2 no longer holds it.
        return Region(view, shape_with(1, tensor.shape[-1], values), weights=True)
