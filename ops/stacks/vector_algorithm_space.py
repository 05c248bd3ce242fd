"""The tiles of an op that writes its own stage for the vector cores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product

from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.tensors import Shape, ceil_div, clip, pad_rank, with_extent
from ascendsim.ops.rules.suggestion import nearest_tile
from ascendsim.ops.stacks.problem import Problem

_FACTORS = 0.5, 2, 0.75, 1.5


class VectorAlgorithmSpace:
    def __init__(self, problem: Problem) -> None:
        assert problem.rules.written is not None
        self.problem, self.node = problem, problem.rules.written

    def _default(self) -> Shape:
        algorithm, problem = self.node.call.op.algorithm, self.problem
        tile: Shape = algorithm.default_tile(self.node, problem.device, problem.plan().cores)
        return tile

    def candidates(self) -> list[Tile]:
        return [*filter(None, [self.nearest(None)])]

    def nearest(self, tile: Shape | None) -> Tile | None:
        start = self.canonical(tile) if tile and min(tile) > 0 else self._default()
        return nearest_tile(start, (1,) * len(start), self.problem.is_clean)

    def _scaled(self, tile: Shape, axis: int, factor: float) -> Shape:
        """In pieces that are as even as they can be."""
        length = self.node.space[axis]
        pieces = ceil_div(length, max(1, round(tile[axis] * factor)))
        return with_extent(tile, axis, ceil_div(length, pieces))

    def _around(self, tile: Shape) -> list[Shape]:
        found = [tile]
        for axis in range(len(tile)):
            found = [self._scaled(x, axis, factor) for x in found for factor in (1, 0.5, 2, 0.25)]
        return list(dict.fromkeys(found))

    def grid(self) -> Iterable[Tile]:
        return self._around(self._default())

    def neighbours(self, tile: Shape) -> Iterator[Tile]:
        for axis, factor in product(range(len(self.node.space)), _FACTORS):
            yield self._scaled(self.canonical(tile), axis, factor)

    def canonical(self, tile: Shape) -> Shape:
        return clip(pad_rank(tile, len(self.node.space)), self.node.space)

    def quick_bound_cycles(self, tile: Shape) -> float:
        return 0

    def rough_cycles(self, tile: Shape) -> float:
        return 0  # The grid is in order already.

    def plane(self, tile: Shape) -> tuple[str, str, dict[tuple[int, int], Tile]]:
        near = self._around(self.canonical(tile))
        return "first axis", "last axis", {(x[0] if x[1:] else 1, x[-1]): x for x in near}
