"""The tiles of an op that writes its own stages."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from itertools import islice, product

from ascendsim.ops.ir.algorithm import cube_tile
from ascendsim.ops.ir.options import CubeTile, Tile
from ascendsim.ops.ir.tensors import round_up
from ascendsim.ops.rules.suggestion import nearest_cube_tile
from ascendsim.ops.stacks.problem import Problem

_GRID_TILES = 24
_LOOKED_AT = 200


class AlgorithmSpace:
    def __init__(self, problem: Problem) -> None:
        assert problem.rules.written is not None
        self.problem, self.call = problem, problem.rules.written.call
        self.algorithm, self.unit = self.call.op.algorithm, problem.device.cube.fractal_rows
        self.sizes = tuple(round_up(n, self.unit) for n in self.algorithm.sizes(self.call))

    def likely(self) -> Iterator[CubeTile]:
        tiles = self.algorithm.tiles(self.call, self.problem.device, self.problem.plan().cores)
        return iter(dict.fromkeys(islice(tiles, _LOOKED_AT)))

    def candidates(self) -> list[Tile]:
        """Tiles whose blocks differ from one another."""
        found: dict[Hashable, Tile] = {}
        for tile in self.likely():
            if (
                len(found) < self.algorithm.candidates
                and (tile.m, tile.n) not in found
                and self.problem.is_clean(tile)
            ):
                found[tile.m, tile.n] = tile
        return list(found.values()) or [*filter(None, [self.nearest(cube_tile(128, 128, 128))])]

    def nearest(self, tile: CubeTile | None) -> Tile | None:
        if tile is None:
            return next(iter(self.candidates()), None)
        return nearest_cube_tile(tile, self.sizes, self.unit, self.problem.is_clean)

    def grid(self) -> Iterable[Tile]:
        return islice(self.likely(), _GRID_TILES)

    def _with(self, tile: CubeTile, axis: int, extent: int) -> CubeTile:
        inner = min(self.sizes[axis], round_up(max(1, extent), self.unit))
        pairs = [*tile]
        pairs[axis] = inner, inner * (tile[axis][1] // tile[axis][0])
        return CubeTile(*pairs)

    def neighbours(self, tile: CubeTile) -> Iterator[Tile]:
        for axis, factor in product((0, 2, 1), (0.5, 2, 0.75, 1.5)):
            yield self._with(tile, axis, round(tile[axis][0] * factor))

    def canonical(self, tile: CubeTile) -> Tile:
        return CubeTile(
            *((min(a, n), min(b, n)) for (a, b), n in zip(tile, self.sizes, strict=True))
        )

    def quick_bound_cycles(self, tile: CubeTile) -> float:
        return 0

    def rough_cycles(self, tile: CubeTile) -> float:
        return 0  # The grid is in order already.

    def plane(self, tile: CubeTile) -> tuple[str, str, dict[tuple[int, int], Tile]]:
        near = (
            self._with(self._with(tile, 0, round(tile.m[0] * a)), 2, round(tile.n[0] * b))
            for a, b in product((0.5, 1, 2), repeat=2)
        )
        return "m", "n", {(x.m[0], x.n[0]): x for x in near}
