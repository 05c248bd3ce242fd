"""The rules applied to one call on one device, for as many tiles as are asked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from math import prod

import ascendsim.ops.catalogue  # noqa: F401  Declares the ops.
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.cube.matmul import CUBE_DTYPES, sizes_of
from ascendsim.ops.ir.cube import fractal
from ascendsim.ops.ir.graph import Graph, Node, graph_of
from ascendsim.ops.ir.op import REGISTRY, Call, Geometry, MeaninglessCallError, Term
from ascendsim.ops.ir.options import CubeTile, Tile
from ascendsim.ops.ir.tensors import Shape, ceil_div
from ascendsim.ops.rules.advice import COMPILE_ADVICE, Compiled
from ascendsim.ops.rules.cube_tile import (
    ALGORITHM_RULES,
    CUBE_FORM_RULES,
    CUBE_RULES,
    CubeTileOn,
    algorithm_footprint,
    cube_footprint,
)
from ascendsim.ops.rules.operands import NODE_RULES, PAGE_RULES, CallOn, objections
from ascendsim.ops.rules.rule import Finding, has_error
from ascendsim.ops.rules.vector_tile import (
    FORM_RULES,
    VECTOR_RULES,
    TileForm,
    VectorTileOn,
    hungriest,
    total_bytes,
)


class Judge:
    def __init__(self, call: Call, device: Device, force: bool) -> None:
        self.call, self.device, self.force = call, device, force
        self.on_cube = call.op.cube_tiled and (call.dtype in CUBE_DTYPES or not force)
        self.geometry: Geometry | None = None
        self._meaningless: list[Finding] = []
        self._footprints: dict[CubeTile, dict[str, tuple[int, list[Term]]]] = {}
        try:
            self.geometry = call.op.geometry(call)
        except MeaninglessCallError as error:
            self._meaningless.append(Finding(error.code, "error", "compiler", str(error), "shapes"))

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self.call)

    @cached_property
    def _nodes(self) -> list[tuple[Call, Geometry]]:
        """What the compiler sees: each op of a composite. A matmul is one op to it."""
        if self.geometry is None or any(0 in tensor.shape for tensor in self.call.tensors):
            return []
        if self.call.op.expand is None or self.on_cube or self._own_units:
            return [(self.call, self.geometry)]
        return [(n.call, Geometry(n.outputs, n.space, n.reduced)) for n in self.graph.nodes]

    @cached_property
    def written(self) -> Node | None:
        """The node that an algorithm writes, if there is one."""
        sound = self.on_cube and self._nodes and not has_error(self.call_findings)
        return next((x for x in self.graph.nodes if x.call.op.algorithm), None) if sound else None

    def _held(self, tile: CubeTile) -> dict[str, tuple[int, list[Term]]]:
        assert self.written is not None
        if tile not in self._footprints:
            self._footprints[tile] = algorithm_footprint(self.written, tile, self.device)
        return self._footprints[tile]

    @property
    def _is_matmul(self) -> bool:
        """Whether PyPTO's rules on a cube tile apply."""
        return (
            "a_trans" in self.call.keywords
            and self.written is None
            and "group_sizes" not in self.call.keywords
        )

    @cached_property
    def _own_units(self) -> Shape:
        compiler = self.call.op.compiler
        applies = self.geometry is not None and not self.force
        return (
            compiler.tile_units(self.call) if applies and compiler and compiler.tile_units else ()
        )

    def tile_units(self, rank: int) -> Shape:
        """What each extent of a vector tile should be a multiple of."""
        *outer, last = self._own_units or (1,) * max(rank, 1)
        return (*outer, last if last > 1 else self.row_unit)

    @cached_property
    def call_findings(self) -> tuple[Finding, ...]:
        """What no tile can mend."""
        at, force = CallOn(self.call, self.geometry, self.device), self.force
        found = [*self._meaningless, *objections(at, force), *PAGE_RULES.apply(at, force)]
        for at_node in [CallOn(*node, self.device) for node in self._nodes] or [at]:
            found += NODE_RULES.apply(at_node, force)
        return distinct(found)

    def tile_findings(self, tile: Tile | None) -> Iterator[Finding]:
        force, founding = self.force, self.call.op.page.founding
        if self.on_cube:
            cube_tile = tile if isinstance(tile, CubeTile) else None
            yield from CUBE_FORM_RULES.apply(cube_tile, force)
            if cube_tile and self._nodes and min(min(pair) for pair in cube_tile) > 0:
                if self.written:
                    yield from ALGORITHM_RULES.apply(self._held(cube_tile), force)
                elif self._is_matmul:
                    at = CubeTileOn(self.call, sizes_of(self.call), cube_tile, self.device)
                    yield from CUBE_RULES.apply(at, force)
            return
        assert not isinstance(tile, CubeTile)
        rank = len(self.geometry.space) if self.geometry else len(tile or ())
        form = list(FORM_RULES.apply(TileForm(tile, rank), force, founding))
        yield from form
        if tile is not None and not force and all(f.basis != "compiler" for f in form):
            for at_node in self._vector_tiles(tile):
                yield from VECTOR_RULES.apply(at_node, force, founding)

    def _vector_tiles(self, tile: Shape) -> Iterator[VectorTileOn]:
        for call, geometry in self._nodes:
            space = geometry.space or (1,)
            if len(tile) >= len(space):
                yield VectorTileOn(call, space, geometry.reduced, tile[: len(space)], self.device)

    def compiler_footprint(self, tile: Tile | None) -> dict[str, tuple[int, list[Term]]]:
        """By memory, its capacity and what PyPTO's compiler would hold in it."""
        if not tile or not self._nodes or self.force:
            return {}
        if isinstance(tile, CubeTile):
            if min(map(min, tile)) < 1:
                return {}
            if not self._is_matmul:
                return self._held(tile) if self.written else {}
            return cube_footprint(CubeTileOn(self.call, sizes_of(self.call), tile, self.device))
        held = [hungriest(at) for at in self._vector_tiles(tile) if min(tile) > 0]
        return (
            {"UB": (self.device.memory.ub_usable_bytes, max(held, key=total_bytes))} if held else {}
        )

    def compile_advice(self, tile: Tile, on_ub: bool = True) -> tuple[Finding, ...]:
        if self.force or self.geometry is None or (self.on_cube and not self._is_matmul):
            return ()
        if isinstance(tile, CubeTile):
            batch, *sizes = sizes_of(self.call)
            tiles, ub_bytes = (
                prod(batch) * prod(map(ceil_div, sizes, (pair[0] for pair in tile))),
                0,
            )
        else:
            tiles = prod(map(ceil_div, self.geometry.space, tile))
            held = self._vector_tiles(tile) if on_ub else ()
            ub_bytes = max((total_bytes(hungriest(at)) for at in held), default=0)
        at = Compiled(tiles, len(self.call.tensors), ub_bytes, self.device)
        found, op = list(COMPILE_ADVICE.apply(at, force=False)), self.call.op
        if op.page.tile_faults and not isinstance(tile, CubeTile):
            faults = op.page.tile_faults(self.call, tile[: len(self.geometry.space)])
            found += [Finding("tile", "warning", "docs", fault, op.name) for fault in faults]
        return tuple(found)

    @property
    def smallest_tile(self) -> Tile:
        if self.on_cube:
            unit = (fractal(self.call.dtype, self.device),) * 2
            return CubeTile(unit, unit, unit)
        return self.tile_units(len(self.geometry.space if self.geometry else ()))

    @property
    def row_unit(self) -> int:
        """What a vector tile's last extent should be a multiple of."""
        sizes = [call.dtype.size_bytes for call, _ in self._nodes]
        return max(1, self.device.memory.block_bytes // min(sizes, default=1))


def distinct(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """One finding for each rule and code, errors first: a composite's ops often fail alike."""
    first: dict[tuple[str, ...], Finding] = {}
    for finding in findings:
        own = finding.message if finding.rule in REGISTRY else ""
        first.setdefault((finding.rule, finding.code, own), finding)
    return tuple(sorted(first.values(), key=lambda finding: finding.level))
