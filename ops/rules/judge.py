"""The hardware's rules, applied to one call on one device for as many tiles as are asked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

import ascendsim.ops.catalogue  # noqa: F401  Declares the ops.
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.cube.matmul import CUBE_DTYPES, Sizes, sizes_of
from ascendsim.ops.ir.cube import fractal
from ascendsim.ops.ir.finding import Finding, has_error
from ascendsim.ops.ir.graph import Graph, Node, graph_of
from ascendsim.ops.ir.op import REGISTRY, Call, Geometry, MeaninglessCallError, Objection
from ascendsim.ops.ir.options import CubeTile, Tile
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.rules.cube_tile import (
    ALGORITHM_RULES,
    BUFFER_RULES,
    LEVEL_RULES,
    CubeTileOn,
    Held,
    algorithm_footprint,
)
from ascendsim.ops.rules.operands import OPERAND_RULES, CallOn
from ascendsim.ops.rules.vector_tile import EXTENT_RULES


class Judge:
    """These rules hold under every stack, and under `force`. A stack adds its own in a subclass."""

    counts_ub = False  # Whether it has its own rule for UB, in place of counting our buffers.

    def __init__(self, call: Call, device: Device) -> None:
        self.call, self.device = call, device
        self.geometry: Geometry | None = None
        self._meaningless: list[Finding] = []
        self._footprints: dict[Tile, Held] = {}
        try:
            self.geometry = call.op.geometry(call)
        except MeaninglessCallError as error:
            self._meaningless.append(Finding(error.code, "error", "compiler", str(error), "shapes"))

    @cached_property
    def on_cube(self) -> bool:
        """The library multiplies matrices of other dtypes on the vector cores."""
        return self.call.op.cube_tiled and self.call.dtype in CUBE_DTYPES

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self.call)

    @cached_property
    def _own_units(self) -> Shape:
        """What each extent of a tile must be a multiple of, for an op that is judged whole."""
        return ()

    @cached_property
    def _nodes(self) -> list[tuple[Call, Geometry]]:
        """What a compiler sees: each op of a composite. A matmul is one op to it."""
        if self.geometry is None or any(0 in tensor.shape for tensor in self.call.tensors):
            return []
        if self.call.op.expand is None or self.on_cube or self._own_units:
            return [(self.call, self.geometry)]
        return [(n.call, Geometry(n.outputs, n.space, n.reduced)) for n in self.graph.nodes]

    @cached_property
    def written(self) -> Node | None:
        """The node whose stages an algorithm writes, as attention's, if there is one."""
        may_be = self.on_cube or self.call.op.algorithm
        sound = may_be and self._nodes and not has_error(self.call_findings)
        return next((x for x in self.graph.nodes if x.call.op.algorithm), None) if sound else None

    def _held(self, tile: Tile) -> Held:
        assert self.written is not None
        if tile not in self._footprints:
            self._footprints[tile] = algorithm_footprint(self.written, tile, self.device)
        return self._footprints[tile]

    @cached_property
    def _sizes(self) -> Sizes | None:
        """Of a plain matmul, which no algorithm writes."""
        is_plain = "a_trans" in self.call.keywords and "group_sizes" not in self.call.keywords
        return sizes_of(self.call) if is_plain and self._nodes and not self.written else None

    def _on_matmul(self, tile: Tile | None) -> CubeTileOn | None:
        if isinstance(tile, CubeTile) and min(map(min, tile)) > 0 and self._sizes:
            return CubeTileOn(self.call, self._sizes, tile, self.device)
        return None

    @cached_property
    def call_findings(self) -> tuple[Finding, ...]:
        """What no tile can mend."""
        found = distinct(self._call_findings(CallOn(self.call, self.geometry, self.device)))
        # An op that PyPTO lacks checks its own operands, so a general rule would only repeat it.
        own = self._meaningless if self.call.op.page.any_size else []
        return tuple(x for x in found if x in own or all(x.code != y.code for y in own))

    def _call_findings(self, at: CallOn) -> Iterator[Finding]:
        yield from self._meaningless
        op = self.call.op
        for x in op.objections(self.call, self.device) if op.objections else ():
            if self._heeds(x):
                yield Finding(x.code, x.level, x.basis, x.message, x.rule or op.name)
        yield from OPERAND_RULES.apply(at)

    def _heeds(self, objection: Objection) -> bool:
        return objection.despite_force

    def tile_findings(self, tile: Tile | None) -> Iterator[Finding]:
        if isinstance(tile, CubeTile):
            yield from LEVEL_RULES.apply(tile)
            if at := self._on_matmul(tile):
                yield from BUFFER_RULES.apply(at)
            elif self.written and min(map(min, tile)) > 0:
                yield from ALGORITHM_RULES.apply(self._held(tile))
        elif tile is not None:
            yield from EXTENT_RULES.apply(tile)
            if self.written and not self.on_cube and min(tile, default=0) > 0:
                yield from ALGORITHM_RULES.apply(self._held(tile))

    def compiler_footprint(self, tile: Tile | None) -> Held:
        """What the stack's compiler would hold in each memory."""
        return {}

    def compile_advice(self, tile: Tile) -> tuple[Finding, ...]:
        return ()

    def is_too_many(self, tile: Tile) -> bool:
        """Whether it makes more tiles than the stack's compiler copes with."""
        return False

    def tile_units(self, rank: int) -> Shape:
        """What each extent of a vector tile should be a multiple of."""
        *outer, last = self._own_units or (1,) * max(rank, 1)
        return (*outer, last if last > 1 else self.row_unit)

    @property
    def smallest_tile(self) -> Tile:
        if self.on_cube:
            unit = (fractal(self.call.dtype, self.device),) * 2
            return CubeTile(unit, unit, unit)
        return self.tile_units(len(self.geometry.space if self.geometry else ()))

    @cached_property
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
