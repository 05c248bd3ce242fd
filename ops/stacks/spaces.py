"""The tiles that tuning can choose from, for the vector cores and for the cube."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, Protocol

from ascendsim.ops.ir.cube import fractal
from ascendsim.ops.ir.finding import has_error
from ascendsim.ops.ir.options import CubeTile, Tile
from ascendsim.ops.ir.tensors import Shape, ceil_div, clip, pad_rank, round_up, with_extent
from ascendsim.ops.lowering.candidates import default_tile, vector_candidates
from ascendsim.ops.lowering.cube_candidates import cube_candidates, with_depth
from ascendsim.ops.lowering.cube_layout import layout_of
from ascendsim.ops.rules.suggestion import nearest_cube_tile, nearest_tile
from ascendsim.ops.stacks.algorithm_space import AlgorithmSpace
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.vector_algorithm_space import VectorAlgorithmSpace

ENUMERATED_TILES = 2500  # A space of no more tiles than this is searched whole.
_GRID_TILES = 4000
_CUBE_CANDIDATES = 6
_CUBE_BLOCKS = 24
# These only order a grid. No time is computed from them.
_ROUGH_STEP_CYCLES, _ROUGH_BURST_CYCLES, _ROUGH_BYTES_A_CYCLE = 60, 4, 48

Plane = tuple[str, str, dict[tuple[int, int], Tile]]


class TileSpace(Protocol):
    def candidates(self) -> list[Tile]:
        """A few clean tiles that are worth simulating; empty only if no tile is legal."""

    def nearest(self, tile: Any) -> Tile | None:
        """A clean tile close to `tile`, which may be None."""

    def grid(self) -> Iterable[Tile]: ...
    def neighbours(self, tile: Any) -> Iterable[Tile]: ...
    def canonical(self, tile: Any) -> Tile:
        """Equal for tiles that give the same program."""

    def quick_bound_cycles(self, tile: Any) -> float:
        """A lower bound that needs no lowering."""

    def rough_cycles(self, tile: Any) -> float:
        """A guess that needs no lowering, good only for choosing what to lower first."""

    def plane(self, tile: Any) -> Plane: ...


def space_of(problem: Problem) -> TileSpace:
    if problem.rules.written:
        return AlgorithmSpace(problem) if problem.rules.on_cube else VectorAlgorithmSpace(problem)
    return CubeSpace(problem) if problem.rules.on_cube else VectorSpace(problem)


def suggestion(problem: Problem, tile: Tile | None) -> Tile | None:
    """A clean tile close to `tile`, or None if no tile makes the call legal."""
    return None if has_error(problem.rules.call_findings) else space_of(problem).nearest(tile)


def shared_suggestion(problems: Sequence[Problem], tile: Tile | None) -> Tile | None:
    """One close to `tile` that all of them pass. The first is the one that fails on `tile`."""
    start = suggestion(problems[0], tile)
    mendable = [problem for problem in problems if not has_error(problem.rules.call_findings)]

    def passes_all(candidate: Tile) -> bool:
        return problems[0].is_clean(candidate) and all(x.passes(candidate) for x in mendable)

    if start is None:
        return None
    if any(problem.rules.written for problem in mendable):
        return start
    if isinstance(start, CubeTile):
        spaces = [CubeSpace(problem) for problem in mendable]
        sizes = tuple(max(getattr(space, axis) for space in spaces) for axis in "mkn")
        return nearest_cube_tile(start, sizes, max(space.unit for space in spaces), passes_all)
    # An op reads as many of the tile's extents as it has axes, from the left.
    ranks = [len(x.rules.geometry.space) if x.rules.geometry else 0 for x in mendable]
    rest = [n for n in (tile or ())[len(start) :] if isinstance(n, int) and n > 0]
    extents = (*start, *rest, *[1] * (max(ranks) - len(start) - len(rest)))
    if passes_all(extents):
        return extents
    units = [1] * len(extents)
    for problem, rank in zip(mendable, ranks, strict=True):
        units[rank - 1] = max(units[rank - 1], problem.rules.row_unit)
    return nearest_tile(extents, tuple(units), passes_all)


def _doublings(length: int, unit: int, most: int = 1 << 17) -> list[int]:
    """Powers of two up to the whole axis."""
    whole = round_up(length, unit)
    extents = [unit << power for power in range(min(whole, most).bit_length())]
    return sorted({min(extent, whole) for extent in extents if min(extent, whole) <= most})


def _even(length: int, extent: int, unit: int, more_pieces: int = 0) -> int:
    """The extent that cuts an axis evenly into as many pieces as `extent` does, or a few more."""
    return round_up(ceil_div(length, max(1, ceil_div(length, extent) + more_pieces)), unit)


def _near(length: int, extent: int, unit: int) -> set[int]:
    extents = {extent + step * unit for step in (-2, -1, 1, 2)}
    extents |= {round_up(round(extent * factor), unit) for factor in (0.5, 0.75, 0.9, 1.1, 1.5, 2)}
    extents |= {_even(length, extent, unit, more) for more in (-1, 0, 1)}
    return {min(n, round_up(length, unit)) for n in extents if n > 0}


class VectorSpace:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.pipeline = problem, problem.plan().pipeline
        self.space = self.pipeline.space if self.pipeline else (1,)
        if not problem.options.force and problem.rules.geometry:
            self.space = problem.rules.geometry.space or (1,)
        self.units = problem.rules.tile_units(len(self.space))

    def candidates(self) -> list[Tile]:
        problem, force = self.problem, self.problem.options.force

        def written(tile: Shape) -> Shape:
            return tile if force else (*tile[:-1], round_up(tile[-1], self.units[-1]))

        def legal(tile: Shape) -> bool:
            return force or problem.is_clean(written(tile))

        cores, buffers = problem.plan().cores, problem.options.buffers
        found = vector_candidates(self.pipeline, cores, buffers, legal) if self.pipeline else []
        return [*map(written, found)] or [*filter(None, [self.nearest(None)])]

    def nearest(self, tile: Shape | None) -> Tile | None:
        problem, geometry = self.problem, self.problem.rules.geometry
        if tile and problem.is_clean(tile):
            return tile
        assert geometry is not None, "a call that means nothing has no tiles"
        pipeline = problem.plan(tile).pipeline
        space = pipeline.space if pipeline and problem.options.force else geometry.space or (1,)
        if tile and len(tile) < len(space):
            tile = pad_rank(tile, len(space))
        if not tile or min(tile) < 1:
            default = default_tile(pipeline, problem.plan().cores, None) if pipeline else space
            default = pad_rank(default, len(space))
            given = tile or (0,) * len(space)
            tile = tuple(n if n > 0 else d for n, d in zip(given, default, strict=False))
        units = problem.rules.tile_units(len(space))
        found = nearest_tile(clip(tile, space), units, problem.is_clean)
        # A part of lower rank reads the tile from the front, so an outer extent is its row.
        as_rows = (problem.rules.row_unit,) * len(space)
        return found or nearest_tile(clip(tile, space), as_rows, problem.is_clean)

    def canonical(self, tile: Shape) -> Tile:
        return tuple(map(min, tile, self.space))

    def quick_bound_cycles(self, tile: Shape) -> float:
        """Two buffers keep at most two tiles in flight, and each pays the latency once."""
        device, cores = self.problem.device, self.problem.plan().cores
        tiles = prod(map(ceil_div, self.space, tile))
        latency = device.cycles(
            min(device.transfer.ub_load.l2_latency_ns, device.transfer.ub_store.l2_latency_ns)
        )
        each = max(
            device.transfer.issue_cycles, latency * (1 - device.transfer.hidden_latency_share) / 2
        )
        return device.cycles(1e3 * device.launch.base_us) + tiles // cores * each

    def rough_cycles(self, tile: Shape) -> float:
        """As if it were one load of the largest operand."""
        problem, tile = self.problem, clip(tile, self.space)
        counts = list(map(ceil_div, self.space, tile))
        reduced = problem.rules.geometry.reduced if problem.rules.geometry else ()
        steps = prod(n for axis, n in enumerate(counts) if axis in reduced)
        cut = max((axis for axis, n in enumerate(counts) if n > 1), default=0)
        padded_bytes = (
            prod(tile[:-1]) * round_up(tile[-1], self.units[-1]) * problem.call.dtype.size_bytes
        )
        step = (
            _ROUGH_STEP_CYCLES
            + padded_bytes / _ROUGH_BYTES_A_CYCLE
            + prod(tile[:cut]) * _ROUGH_BURST_CYCLES
        )
        return (ceil_div(prod(counts) // steps, problem.plan().cores) * steps + 0.5) * step

    def grid(self) -> Iterator[Tile]:
        axes: list[Any] = [
            range(unit, n + unit, unit) for n, unit in zip(self.space, self.units, strict=True)
        ]
        if prod(self.space) <= ENUMERATED_TILES:
            axes[-1] = [*axes[-1], *range(1, self.space[-1])]
        elif prod(map(len, axes)) > ENUMERATED_TILES:
            axes = list(map(_doublings, self.space, self.units))
            for axis, (length, unit) in reversed(
                list(enumerate(zip(self.space, self.units, strict=True)))
            ):
                between = [round_up(3 * n // 2, unit) for n in axes[axis] if 3 * n // 2 < length]
                finer = {*axes[axis], *between, *(_even(length, n, unit) for n in axes[axis])}
                if prod(map(len, axes)) * len(finer) <= _GRID_TILES * len(axes[axis]):
                    axes[axis] = sorted(finer)
            while prod(map(len, axes)) > _GRID_TILES:
                longest = max(range(len(axes)), key=lambda axis: len(axes[axis]))
                axes[longest] = axes[longest][::2]
        most = self.problem.device.memory.ub_bytes
        yield from (tile for tile in product(*axes) if prod(map(min, tile, self.space)) <= most)

    def neighbours(self, tile: Shape) -> Iterator[Tile]:
        if len(tile) != len(self.space):
            return
        cores, counts = self.problem.plan().cores, list(map(ceil_div, self.space, tile))
        for axis, (length, unit) in enumerate(zip(self.space, self.units, strict=True)):
            others = prod(counts) // counts[axis]
            waves = ceil_div(prod(counts), cores)
            filling = {
                round_up(ceil_div(length, max(1, (waves + more) * cores // others)), unit)
                for more in (-1, 0, 1)
            }
            for extent in sorted(_near(length, tile[axis], unit) | filling):
                yield with_extent(tile, axis, extent)
            # One piece more or fewer here, and the same volume made up on another axis.
            for more, other in product((-1, 1), range(len(tile))):
                if other != axis:
                    moved = with_extent(tile, axis, _even(length, tile[axis], unit, more))
                    pieces = waves * cores * counts[other] // prod(map(ceil_div, self.space, moved))
                    extent = round_up(
                        ceil_div(self.space[other], max(1, pieces)), self.units[other]
                    )
                    yield with_extent(moved, other, extent)

    def plane(self, tile: Shape) -> Plane:
        last = len(self.space) - 1
        axis = max(range(last), key=lambda a: (self.space[a], a), default=None)
        columns = sorted({*_doublings(self.space[last], self.units[last])[-12:], tile[-1]})
        if axis is None or len(tile) != len(self.space):
            return "", "tile", {(1, n): with_extent(tile, len(tile) - 1, n) for n in columns}
        rows = sorted({*_doublings(self.space[axis], 1)[:11], tile[axis]})
        tiles: dict[tuple[int, int], Tile] = {
            (m, n): with_extent(with_extent(tile, axis, m), last, n) for m in rows for n in columns
        }
        return f"tile[{axis}]", f"tile[{last}]", tiles


class CubeSpace:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.product, self.device = problem, problem.plan().product, problem.device
        self.unit = fractal(self.product.dtype, self.device)
        self.k, *self.batch, self.m, self.n = self.product.space

    def candidates(self, count: int = _CUBE_CANDIDATES) -> list[Tile]:
        blocks = cube_candidates(self.product, self.problem.plan().cores, self.device, count)
        return [tile for tile in blocks if not has_error(self.problem.rules.tile_findings(tile))]

    def nearest(self, tile: CubeTile | None) -> Tile | None:
        start = tile or cube_candidates(self.product, self.problem.plan().cores, self.device, 1)[0]
        return nearest_cube_tile(start, (self.m, self.k, self.n), self.unit, self.problem.is_clean)

    def canonical(self, tile: CubeTile) -> Tile:
        at = layout_of(self.product, tile, self.device, blocks=True)
        return CubeTile((at.m, at.block_m), (at.k, at.panel_k), (at.n, at.block_n))

    def quick_bound_cycles(self, tile: CubeTile) -> float:
        """The cube's time on the busiest core, counting whole blocks only."""
        m, n = min(tile.m[0], self.m), min(tile.n[0], self.n)
        whole = prod(self.batch) * (self.m // m) * (self.n // n)
        waves = (
            whole / self.problem.plan().cores
            if self.product.split_k
            else ceil_div(whole, self.problem.plan().cores)
        )
        macs = round_up(m, self.device.cube.fractal_rows) * n * self.k
        return self.device.cycles(
            1e3 * self.device.launch.base_us
        ) + waves * macs / self.device.cube.rate(self.product.rate)

    def rough_cycles(self, tile: CubeTile) -> float:
        """The arithmetic or the loads of the busiest core."""
        m, n = min(tile.m[1], self.m), min(tile.n[1], self.n)
        blocks = prod(self.batch) * ceil_div(self.m, m) * ceil_div(self.n, n)
        loads = (m + n) * self.product.dtype.size_bytes / (2 * _ROUGH_BYTES_A_CYCLE)
        each = max(m * n / self.device.cube.rate(self.product.rate), loads)
        return ceil_div(blocks, self.problem.plan().cores) * each * self.k

    def _deepest(self, m: int, n: int) -> Iterator[Tile]:
        tile = with_depth(self.product, m, n, self.device) or with_depth(
            self.product, m, n, self.device, 1
        )
        yield from [tile] if tile else []

    def grid(self) -> Iterator[Tile]:
        yield from self.candidates(_CUBE_BLOCKS)
        rows, columns = (_doublings(length, self.unit, 2048) for length in (self.m, self.n))
        if prod(ceil_div(length, self.unit) for length in (self.m, self.n)) <= 64:
            rows, columns = (
                list(range(self.unit, n + self.unit, self.unit)) for n in (self.m, self.n)
            )
        for m, n in product(rows, columns):
            yield from self._deepest(m, n)

    def neighbours(self, tile: CubeTile) -> Iterator[Tile]:
        (m, _), (k, panel), (n, _) = tile
        depths = _doublings(self.k, self.unit, 8192)
        yield tile._replace(m=tile.n, n=tile.m)
        for other in sorted({*depths, *_near(self.k, panel, self.unit), panel}):
            inner = [d for d in (other, *reversed(depths)) if d <= 2 * k and other % d == 0]
            for depth in inner[: 4 if other == panel else 2]:
                yield tile._replace(k=(depth, other))
        for rows, columns in (
            *((other, n) for other in sorted(_near(self.m, m, self.unit))),
            *((m, other) for other in sorted(_near(self.n, n, self.unit))),
        ):
            yield CubeTile((rows, rows), tile.k, (columns, columns))
            yield from self._deepest(rows, columns)
        for halves in ((2, 1), (1, 2)):  # The same block, multiplied in two halves.
            rows, columns = m // halves[0], n // halves[1]
            if rows % self.unit == columns % self.unit == 0:
                yield CubeTile((rows, tile.m[1]), tile.k, (columns, tile.n[1]))

    def plane(self, tile: CubeTile) -> Plane:
        rows = sorted({*_doublings(self.m, self.unit, 1024), tile.m[0]})
        columns = sorted({*_doublings(self.n, self.unit, 1024), tile.n[0]})
        tiles: dict[tuple[int, int], Tile] = {
            (m, n): CubeTile((m, m), tile.k, (n, n)) for m in rows for n in columns
        }
        return "mL0", "nL0", tiles
