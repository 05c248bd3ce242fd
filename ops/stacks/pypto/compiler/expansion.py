"""The graphs that PyPTO makes of a kernel, and their sizes once each op is cut into its tiles.

There is a graph for the code between the edges of loops, for each unroll factor and each path.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ascendsim.ops.ir.bodies import LoopBodies, Stretch
from ascendsim.ops.ir.graph import Node, graph_of
from ascendsim.ops.ir.op import Call, Geometry, MeaninglessCallError
from ascendsim.ops.ir.options import CubeTile, Tile
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.stacks.pypto.tile_counts import cube_tiles, vector_tiles

_MOST_PATHS, _MOST_COPIES = 2.0**40, 24  # Far past any patience. They keep the sums finite.


class Size(NamedTuple):
    """Of one graph. Each op counts once for each of its tiles."""

    ops: float = 0
    panels: float = 0  # The loads of matmuls into L1.
    gathers: float = 0  # The tiles of vector results that those panels are pieced together from.
    widest: float = 0  # The tiles of the vector op that has most. About so many are stored.
    rows: float = 0  # In a loop, each row of tiles has an address that g++ compiles code for.

    def then(self, other: Size) -> Size:
        return Size(
            self.ops + other.ops, self.panels + other.panels, self.gathers + other.gathers,
            max(self.widest, other.widest), max(self.rows, other.rows),
        )  # fmt: skip


class Totals(NamedTuple):
    """Sums over graphs."""

    graphs: float = 0
    ops: float = 0
    gathers: float = 0
    rows: float = 0
    pairs: float = 0  # Of an op and a subgraph. A large graph costs more than its parts would.

    @staticmethod
    def of(size: Size) -> Totals:
        ops, subgraphs = size.ops + size.widest, size.widest + size.panels
        return Totals(ops > 0, ops, size.gathers, size.rows, ops * subgraphs)


def _plus(a: Sequence[float], b: Sequence[float], times: float = 1) -> list[float]:
    return [x + times * y for x, y in zip(a, b, strict=True)]


class _Rest(NamedTuple):
    """A body from some stretch on. Sizes are those of its mean path."""

    paths: float = 1
    forks: float = 1  # The factor by which each further unrolled copy multiplies the paths.
    first: Size = Size()  # Up to the next loop.
    first_within: Size = Size()  # The same in an iteration that is neither the first nor the last.
    later: Totals = Totals()


def _of_matmul(call: Call, tile: CubeTile, fed_on: Tile | None) -> Size:
    """A multiply takes two moves into L0, so it is three ops."""
    panels, pieces = cube_tiles(call, tile, in_l1=True), 0
    if fed_on and not isinstance(fed_on, CubeTile) and min(fed_on) > 0:
        pieces = vector_tiles((tile.m[0], tile.k[1]), fed_on[: len(call.tensors[0].shape)][-2:])
    return Size(3 * cube_tiles(call, tile) + panels, panels, panels * pieces)


def _of_vector_op(call: Call, tile: Shape, loads: int, in_loop: bool) -> Size:
    """A load is an op, and so is a broadcast. A reduction takes two."""
    ops = widest = rows = 0
    parts: Sequence[Node | Geometry]
    parts = graph_of(call).nodes if call.op.expand else [call.op.geometry(call)]
    for part in parts:
        own = part.call if isinstance(part, Node) else call
        tiles = vector_tiles(part.space, tile)
        broadcasts = sum(x.shape != part.space for x in own.tensors)
        ops += tiles * (1 + broadcasts + bool(part.reduced))
        widest, rows = max(widest, tiles), max(rows, vector_tiles(part.space[:-1], tile))
    return Size(ops + loads * widest, widest=widest, rows=rows * in_loop)


def _size(stretch: Stretch) -> Size:
    size = Size()
    for call, tile, loads, fed_on in stretch.calls:
        if isinstance(tile, CubeTile):
            if "a_trans" in call.keywords and min(map(min, tile)) > 0:
                size = size.then(_of_matmul(call, tile, fed_on))
        elif tile and min(tile) > 0:
            size = size.then(_of_vector_op(call, tile, loads, stretch.in_loop))
    return size


def _unrolled(body: _Rest, copies: int) -> Totals:
    paths = min(body.paths * body.forks ** min(copies - 1, _MOST_COPIES), _MOST_PATHS)
    first = Totals.of(Size(*_plus(body.first, body.first_within, copies - 1)))
    one = Totals(*_plus(first, body.later, copies))
    # Paths share their addresses.
    return Totals(*(paths * x for x in one))._replace(rows=one.rows)


def _of_loop(loop: LoopBodies, rests: dict[int, _Rest]) -> Totals:
    totals = Totals()
    for factor in loop.factors if loop.starts else ():
        traced = min(loop.starts, key=lambda x: max(x / factor, factor / x))
        body = rests[loop.starts[traced]]
        if loop.in_chunks:  # A factor that never ran is scaled from the nearest that did.
            body = body._replace(first=Size(*(x * factor / traced for x in body.first)))
        totals = Totals(*_plus(totals, _unrolled(body, 1 if loop.in_chunks else factor)))
    return totals


def _of_branch(stretch: Stretch, rests: dict[int, _Rest]) -> _Rest:
    """A side that never ran is taken to be like the other."""
    taken = next(iter(stretch.sides.values()))
    no, yes = (rests[stretch.sides.get(side, taken)] for side in (False, True))
    share = yes.paths / (no.paths + yes.paths)

    def mean(a: Sequence[float], b: Sequence[float]) -> list[float]:
        return [x + share * (y - x) for x, y in zip(a, b, strict=True)]

    # Only the first copy can begin a loop, and only the last can end it.
    if stretch.tests_an_end:
        forks, within = no.forks, no.first_within
    else:
        in_each_copy = len(stretch.conditions) > 1
        forks = no.forks + yes.forks if in_each_copy else max(no.forks, yes.forks)
        within = Size(*mean(no.first_within, yes.first_within))
    return _Rest(
        min(no.paths + yes.paths, _MOST_PATHS), min(forks, _MOST_PATHS),
        Size(*mean(no.first, yes.first)), within, Totals(*mean(no.later, yes.later)),
    )  # fmt: skip


def expanded(stretches: Sequence[Stretch]) -> Totals | None:
    """None if one of its calls means nothing."""
    rests: dict[int, _Rest] = {}
    for place, stretch in reversed(list(enumerate(stretches))):
        rest = _Rest()
        if loop := stretch.loop:
            after = rests[loop.after]
            later = _plus(_of_loop(loop, rests), _plus(Totals.of(after.first), after.later))
            rest = _Rest(after.paths, after.forks, later=Totals(*later))
        elif stretch.sides:
            rest = _of_branch(stretch, rests)
        try:
            own = _size(stretch)
        except MeaninglessCallError:
            return None
        rests[place] = rest._replace(
            first=own.then(rest.first), first_within=own.then(rest.first_within)
        )
    return _unrolled(rests[0], 1)
