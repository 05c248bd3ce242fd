"""Finds a legal tile close to one that is not."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.tensors import Shape, round_up, with_extent


def nearest_tile(start: Shape, units: Shape, legal: Callable[[Shape], bool]) -> Shape | None:
    """The largest legal tile that shrinks as few of `start`'s axes as it can.

    Each extent is made a multiple of its axis's unit.
    """
    tile = tuple(map(round_up, start, units))
    if legal(tile):
        return tile
    while tile != units:
        options = [_shrunk(tile, axis, unit, legal) for axis, unit in enumerate(units)]
        if found := [option for option in options if option is not None]:
            # Outer axes are preferred: shrinking them keeps bursts long.
            most = max(map(prod, found))
            return next(option for option in found if prod(option) >= 0.7 * most)
        axis = next(axis for axis, unit in enumerate(units) if tile[axis] > unit)
        tile = with_extent(tile, axis, units[axis])
    return None


def _shrunk(tile: Shape, axis: int, unit: int, legal: Callable[[Shape], bool]) -> Shape | None:
    passes, fails = 1, tile[axis] // unit
    if fails == 1 or not legal(with_extent(tile, axis, unit)):
        return None
    while fails - passes > 1:
        middle = (passes + fails) // 2
        if legal(with_extent(tile, axis, middle * unit)):
            passes = middle
        else:
            fails = middle
    return with_extent(tile, axis, passes * unit)


def nearest_cube_tile(
    start: CubeTile, sizes: Shape, unit: int, legal: Callable[[CubeTile], bool]
) -> CubeTile | None:
    """Mends the L0 extents, then keeps as much of each L1 extent as fits. `sizes` is (M, K, N)."""
    if all(0 < inner <= outer and outer % inner == 0 for inner, outer in start) and legal(start):
        return start
    wanted = [
        (min(max(inner, 1), size), min(max(inner, outer, 1), round_up(size, max(inner, 1))))
        for (inner, outer), size in zip(start, sizes, strict=True)
    ]

    def tile_of(inner: Shape, multiples: Shape = (1, 1, 1)) -> CubeTile:
        return CubeTile(*((n, n * times) for n, times in zip(inner, multiples, strict=True)))

    inner = nearest_tile(tuple(n for n, _ in wanted), (unit,) * 3, lambda t: legal(tile_of(t)))
    if inner is None:
        return None
    asked = tuple(max(1, round(outer / n)) for (_, outer), n in zip(wanted, inner, strict=True))
    return tile_of(inner, nearest_tile(asked, (1, 1, 1), lambda t: legal(tile_of(inner, t))) or ())
