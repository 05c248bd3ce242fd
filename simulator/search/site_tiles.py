"""The tiles that are worth trying at a kernel's sites. Each must suit every op under them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, permutations, product, zip_longest
from math import prod
from typing import Any

from ascendsim.ops.catalogue.cube.matmul import sizes_of
from ascendsim.ops.ir.cube import fractal
from ascendsim.ops.ir.options import CubeTile, Tile
from ascendsim.ops.ir.tensors import Shape, ceil_div, round_up, with_extent
from ascendsim.ops.stacks.problem import Problem

_VECTOR_ELEMENTS = [1 << power for power in range(9, 17)]
_SHORTEST_ROW_BYTES = 128
_LONGEST_CUBE_EXTENT = 1024


def _halvings(length: int, unit: int, most: int) -> list[int]:
    """Powers of two, and the axis cut into 1, 2, 4 and so on."""
    powers = (unit << power for power in range(length.bit_length()))
    cuts = (round_up(ceil_div(length, 1 << power), unit) for power in range(4))
    return sorted({n for n in chain(powers, cuts) if n <= min(most, round_up(length, unit))})


def _for_cores(length: int, unit: int, cores: int) -> set[int]:
    """Extents that cut the axis into a few times as many pieces as there are cores."""
    return {round_up(ceil_div(length, cores * rounds), unit) for rounds in (1, 2, 3, 4)}


def _steps(extent: int, length: int, unit: int, cores: int) -> list[int]:
    near = {round_up(round(extent * factor), unit) for factor in (0.5, 0.75, 1.5, 2)}
    even = _for_cores(length, unit, cores)
    near |= {
        max((n for n in even if n < extent), default=0),
        min((n for n in even if n > extent), default=0),
    }
    return sorted({min(n, round_up(length, unit)) for n in near if n} - {extent})


def _orders(
    tiles: Iterable[Any], rough: Callable[[Any, int], float], cores: int
) -> list[list[Tile]]:
    """The best first if the op has all cores to itself, and the best first if a loop fills them."""
    listed = list(dict.fromkeys(tiles))
    return [sorted(listed, key=lambda tile: rough(tile, n)) for n in (cores, 1)]


class VectorTiles:
    def __init__(self, problems: Sequence[Problem], rank: int) -> None:
        """An op reads as many of a tile's extents as it has axes, from the left."""
        spaces = [x.rules.geometry.space[:rank] or (1,) for x in problems if x.rules.geometry]
        self._space = tuple(map(max, zip_longest(*spaces, (1,) * rank, fillvalue=1)))
        self._cores, units = problems[0].device.vector_cores, [1] * rank
        for problem, space in zip(problems, spaces, strict=False):
            units[len(space) - 1] = max(units[len(space) - 1], problem.rules.row_unit)
        self._units = tuple(units)

    def _within(self, tile: Iterable[int]) -> Shape:
        axes = zip(tile, self._space, self._units, strict=True)
        return tuple(round_up(max(1, min(n, whole)), unit) for n, whole, unit in axes)

    def far(self) -> list[list[Tile]]:
        length, unit = self._space[-1], self._units[-1]
        least = min(length, unit * _SHORTEST_ROW_BYTES // 32)
        widths = [n for n in _halvings(length, unit, _VECTOR_ELEMENTS[-1]) if n >= least]
        tiles = []
        for width, elements in product(widths, _VECTOR_ELEMENTS):
            tile = [width]
            for whole in self._space[-2::-1]:
                tile.insert(0, min(whole, max(1, elements // prod(tile))))
            tiles.append(self._within(tile))
        return _orders(tiles, self._rough, self._cores)

    def pieces(self, tile: Shape) -> int:
        return prod(map(ceil_div, self._space, tile))

    def _rough(self, tile: Shape, cores: int) -> float:
        """In elements, with a task's own cost and that of each row counted as so many."""
        rows = prod(tile[:-1]) * (tile[-1] < self._space[-1])
        return ceil_div(self.pieces(tile), cores) * (prod(tile) + 8192 + 64 * rows)

    def near(self, tile: Shape) -> Iterator[Tile]:
        tile = self._within(tile)
        for axis, (whole, unit) in enumerate(zip(self._space, self._units, strict=True)):
            for extent in _steps(tile[axis], whole, unit, self._cores):
                yield with_extent(tile, axis, extent)
        for up, down in permutations(range(len(tile)), 2):
            yield self._within(
                with_extent(with_extent(tile, up, 2 * tile[up]), down, tile[down] // 2)
            )


class CubeTiles:
    def __init__(self, problems: Sequence[Problem]) -> None:
        self._sizes = [sizes_of(problem.call) for problem in problems]
        self._m, self._k, self._n = (max(getattr(x, axis) for x in self._sizes) for axis in "mkn")
        self._device = device = problems[0].device
        self._unit = max(fractal(problem.call.dtype, device) for problem in problems)
        self._bytes = max(problem.call.dtype.size_bytes for problem in problems)

    def _deep(self, m: int, n: int) -> CubeTile:
        """With as much of k as leaves room for two buffers in L0, and for four in L1."""
        memory, depths = (
            self._device.memory,
            _halvings(self._k, self._unit, 2 * _LONGEST_CUBE_EXTENT),
        )
        fitting = (k for k in depths if 2 * max(m, n) * k * self._bytes <= memory.l0a_bytes)
        inner = max(fitting, default=depths[0])
        outer = (
            k for k in depths if k % inner == 0 and 4 * (m + n) * k * self._bytes <= memory.l1_bytes
        )
        return CubeTile((m, m), (inner, max(outer, default=inner)), (n, n))

    def far(self) -> list[list[Tile]]:
        cores, rows, columns = self._device.cube_cores, set[int](), set[int]()
        for _, m, _, n in self._sizes:
            rows.update(_halvings(m, self._unit, _LONGEST_CUBE_EXTENT))
            columns.update(
                _halvings(n, self._unit, _LONGEST_CUBE_EXTENT), _for_cores(n, self._unit, cores)
            )
        room = self._device.memory.l0c_bytes // 4
        tiles = (
            self._deep(m, n) for m, n in product(sorted(rows), sorted(columns)) if m * n <= room
        )
        return _orders(tiles, self._rough, cores)

    def pieces(self, tile: CubeTile) -> int:
        m, n = tile.m[0], tile.n[0]
        return sum(ceil_div(x.m, m) * ceil_div(x.n, n) for x in self._sizes)

    def _rough(self, tile: CubeTile, cores: int) -> float:
        """In elements loaded, with a task's own cost counted as so many."""
        m, n = tile.m[0], tile.n[0]
        return sum(
            ceil_div(prod(batch) * ceil_div(rows, m) * ceil_div(columns, n), cores)
            * ((min(m, rows) + min(n, columns)) * k + 32768)
            for batch, rows, k, columns in self._sizes
        )

    def near(self, tile: CubeTile) -> Iterator[Tile]:
        (m, _), (inner, outer), (n, _) = tile
        cores, whole = self._device.cube_cores, round_up(self._k, self._unit)
        pairs = [
            (other, n)
            for other in _steps(min(m, round_up(self._m, self._unit)), self._m, self._unit, cores)
        ]
        pairs += [
            (m, other)
            for other in _steps(min(n, round_up(self._n, self._unit)), self._n, self._unit, cores)
        ]
        for rows, columns in pairs:
            yield CubeTile((rows, rows), tile.k, (columns, columns))
            yield self._deep(rows, columns)
        yield tile._replace(m=tile.n, n=tile.m)
        for first, second in product(
            (inner // 2, inner, 2 * inner), (outer // 2, outer, 2 * outer)
        ):
            if 0 < first <= second <= round_up(whole, first) and first % self._unit == 0:
                yield tile._replace(k=(first, second))
