"""One call on one device: judged by the rules, and lowered, for as many tiles as are asked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from math import prod

import ascendsim.ops.catalogue  # noqa: F401  Declares the ops.
from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.matmul import CUBE_DTYPES, sizes_of
from ascendsim.ops.footprint import Term
from ascendsim.ops.graph import Graph, graph_of
from ascendsim.ops.lowering.candidates import default_tile, vector_candidates
from ascendsim.ops.lowering.cube_candidates import cube_candidates
from ascendsim.ops.lowering.cube_layout import Product, fractal
from ascendsim.ops.lowering.plan import Plan
from ascendsim.ops.lowering.vector import VectorKernel
from ascendsim.ops.op import REGISTRY, Call, Geometry, MeaninglessCallError
from ascendsim.ops.options import CubeTile, Options, Tile
from ascendsim.ops.program import Program
from ascendsim.ops.rules.advice import COMPILE_ADVICE, SPEED_ADVICE, Compiled, Lowered
from ascendsim.ops.rules.cube_tile import CUBE_FORM_RULES, CUBE_RULES, CubeTileOn, cube_footprint
from ascendsim.ops.rules.operands import NODE_RULES, PAGE_RULES, CallOn, objections
from ascendsim.ops.rules.rule import Finding, has_error
from ascendsim.ops.rules.suggestion import nearest_cube_tile, nearest_tile
from ascendsim.ops.rules.vector_tile import (
    FORM_RULES,
    PHYSICAL_RULES,
    VECTOR_RULES,
    TileForm,
    VectorTileOn,
    hungriest,
    total_bytes,
)
from ascendsim.ops.tensors import Shape, ceil_div, pad_rank, round_up

CUBE_CANDIDATES = 6


class Problem:
    def __init__(self, call: Call, device: Device, options: Options) -> None:
        self.call, self.device, self.options = call, device, options
        self.on_cube = call.op.family == "matmul" and (
            call.dtype in CUBE_DTYPES or not options.force
        )
        self.geometry: Geometry | None = None
        self._meaningless: list[Finding] = []
        self._plans: dict[bool, Plan] = {}
        try:
            self.geometry = call.op.geometry(call)
        except MeaninglessCallError as error:
            self._meaningless.append(Finding(error.code, "error", "compiler", str(error), "shapes"))
        self._check_options()

    def __reduce__(self) -> tuple[object, ...]:
        return Problem, (self.call, self.device, self.options)

    def _check_options(self) -> None:
        unit = "cube" if self.on_cube else "vector"
        available = self.device.cores_of(unit)
        if (self.options.cores or 0) > available:
            raise InputError(f"{self.device.name} has {available} {unit} cores. Ask for no more.")
        if self.options.inplace and self.geometry is not None:
            output, inputs = self.geometry.outputs[0], self.call.tensors[:1]
            if self.on_cube or [(x.shape, x.dtype) for x in inputs] != [
                (output.shape, output.dtype)
            ]:
                raise InputError(
                    "inplace needs a vector op whose result has its first operand's shape and "
                    "dtype. Leave it out."
                )

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self.call)

    @cached_property
    def _nodes(self) -> list[tuple[Call, Geometry]]:
        """What the compiler sees: each op of a composite. A matmul is one op to it."""
        if self.geometry is None or any(0 in tensor.shape for tensor in self.call.tensors):
            return []
        if self.call.op.expand is None or self.on_cube:
            return [(self.call, self.geometry)]
        return [(n.call, Geometry(n.outputs, n.space, n.reduced)) for n in self.graph.nodes]

    @cached_property
    def call_findings(self) -> tuple[Finding, ...]:
        """What no tile can mend."""
        at, force = CallOn(self.call, self.geometry, self.device), self.options.force
        found = [*self._meaningless, *objections(at, force), *PAGE_RULES.apply(at, force)]
        for at_node in [CallOn(*node, self.device) for node in self._nodes] or [at]:
            found += NODE_RULES.apply(at_node, force)
        return _distinct(found)

    def tile_findings(self, tile: Tile | None) -> tuple[Finding, ...]:
        return _distinct(self._tile_findings(tile))

    def _tile_findings(self, tile: Tile | None) -> Iterator[Finding]:
        force, founding = self.options.force, self.call.op.page.founding
        if self.on_cube:
            cube_tile = tile if isinstance(tile, CubeTile) else None
            yield from CUBE_FORM_RULES.apply(cube_tile, force)
            if cube_tile and self._nodes and min(min(pair) for pair in cube_tile) > 0:
                at = CubeTileOn(self.call, sizes_of(self.call), cube_tile, self.device)
                yield from CUBE_RULES.apply(at, force)
            return
        assert not isinstance(tile, CubeTile)
        rank = len(self.geometry.space) if self.geometry else len(tile or ())
        form = list(FORM_RULES.apply(TileForm(tile, rank), force, founding))
        yield from form
        if tile is None or any(finding.basis == "compiler" for finding in form):
            return
        if not force:
            for at_node in self._vector_tiles(tile):
                yield from VECTOR_RULES.apply(at_node, force, founding)
        elif not has_error(self.call_findings) and (kernel := self.kernel(tile)):
            fit = kernel.fit(self.plan(tile).fitted(kernel, tile), self.options.buffers)
            yield from PHYSICAL_RULES.apply((fit, kernel), force)

    def _vector_tiles(self, tile: Shape) -> Iterator[VectorTileOn]:
        for call, geometry in self._nodes:
            space = geometry.space or (1,)
            if len(tile) >= len(space):
                yield VectorTileOn(call, space, geometry.reduced, tile[: len(space)], self.device)

    def is_clean(self, tile: Tile) -> bool:
        """Whether `tile` draws neither an error nor a warning from a rule; advice aside."""
        return next(self._tile_findings(tile), None) is None

    def compiler_footprint(self, tile: Tile | None) -> dict[str, tuple[int, list[Term]]]:
        """By memory, its capacity and what PyPTO's compiler would hold in it."""
        if not tile or not self._nodes or self.options.force:
            return {}
        if isinstance(tile, CubeTile):
            if min(map(min, tile)) < 1:
                return {}
            return cube_footprint(CubeTileOn(self.call, sizes_of(self.call), tile, self.device))
        held = [hungriest(at) for at in self._vector_tiles(tile) if min(tile) > 0]
        return (
            {"UB": (self.device.memory.ub_usable_bytes, max(held, key=total_bytes))} if held else {}
        )

    def advice(self, tile: Tile, program: Program) -> tuple[Finding, ...]:
        if not program.stages:
            return ()
        stage = max(program.stages, key=lambda stage: (stage.unit == "cube", stage.tiles))
        at = Lowered(stage, self.device, self.options, lambda: self._most_tiles)
        return (*SPEED_ADVICE.apply(at, force=False), *self.compile_advice(tile))

    @cached_property
    def _most_tiles(self) -> int:
        """How far the work can be shared out. The rows of a softmax, say, stay whole."""
        return max(stage.tiles for stage in self.program(self.smallest_tile).stages)

    def compile_advice(self, tile: Tile) -> tuple[Finding, ...]:
        if self.options.force or self.geometry is None:
            return ()
        if isinstance(tile, CubeTile):
            batch, *sizes = sizes_of(self.call)
            tiles, ub_bytes = (
                prod(batch) * prod(map(ceil_div, sizes, (pair[0] for pair in tile))),
                0,
            )
        else:
            tiles = prod(map(ceil_div, self.geometry.space, tile))
            ub_bytes = max(
                (total_bytes(hungriest(at)) for at in self._vector_tiles(tile)), default=0
            )
        at = Compiled(tiles, len(self.call.tensors), ub_bytes, self.device)
        found, op = list(COMPILE_ADVICE.apply(at, force=False)), self.call.op
        if op.page.tile_faults and not isinstance(tile, CubeTile):
            faults = op.page.tile_faults(self.call, tile[: len(self.geometry.space)])
            found += [Finding("tile", "warning", "docs", fault, op.name) for fault in faults]
        return tuple(found)

    def suggestion(self, tile: Tile | None) -> Tile | None:
        """A clean tile close to `tile`, or None if no tile makes the call legal."""
        if has_error(self.call_findings) or self.geometry is None:
            return None
        if self.on_cube:
            start = (
                tile
                if isinstance(tile, CubeTile)
                else cube_candidates(self.product, self.cores, self.device, 1)[0]
            )
            unit = fractal(self.call.dtype, self.device)
            return nearest_cube_tile(start, sizes_of(self.call)[1:], unit, self.is_clean)
        assert not isinstance(tile, CubeTile)
        if tile and self.is_clean(tile):
            return tile
        kernel = self.kernel(tile)
        space = kernel.space if kernel and self.options.force else self.geometry.space or (1,)
        if tile and len(tile) < len(space):
            tile = pad_rank(tile, len(space))
        if not tile or min(tile) < 1:
            default = default_tile(kernel, self.cores, None) if kernel else space
            given = tile or (0,) * len(space)
            tile = tuple(n if n > 0 else d for n, d in zip(given, default, strict=False))
        units = pad_rank((self.row_unit,), len(space))
        return nearest_tile(tuple(map(min, tile, space)), units, self.is_clean)

    @property
    def smallest_tile(self) -> Tile:
        if self.on_cube:
            unit = (fractal(self.call.dtype, self.device),) * 2
            return CubeTile(unit, unit, unit)
        return pad_rank((self.row_unit,), len(self.geometry.space if self.geometry else ()))

    @property
    def row_unit(self) -> int:
        """What a vector tile's last extent should be a multiple of."""
        sizes = [call.dtype.size_bytes for call, _ in self._nodes]
        return max(1, self.device.memory.block_bytes // min(sizes, default=1))

    @property
    def cores(self) -> int:
        plan = self.plan(None)
        return plan.cube_cores if self.on_cube else plan.vector_cores

    def plan(self, tile: Tile | None) -> Plan:
        """Under `force`, axes are merged unless the tile names them all."""
        rank = len(self.geometry.space) if self.geometry else 0
        merge = self.options.force and not self.on_cube and (tile is None or len(tile) < rank)
        if merge not in self._plans:
            self._plans[merge] = Plan(self.graph, self.device, self.options, merge)
        return self._plans[merge]

    def kernel(self, tile: Tile | None) -> VectorKernel | None:
        """The vector work that the tile is for. A call that only makes a view has none."""
        plan = self.plan(tile)
        return plan.kernel(plan.main) if plan.groups else None

    @cached_property
    def product(self) -> Product:
        plan = self.plan(None)
        return Product.of(self.graph.nodes[plan.main.start])

    def candidates(self, cube_count: int = CUBE_CANDIDATES) -> list[Tile]:
        """Clean tiles worth simulating; empty only if no tile is legal."""
        if self.on_cube:
            blocks = cube_candidates(self.product, self.cores, self.device, cube_count)
            return [tile for tile in blocks if not has_error(self._tile_findings(tile))]
        kernel, found = self.kernel(None), list[Tile]()
        if kernel is not None:
            for tile in vector_candidates(kernel, self.cores, self.options.buffers, self._accepts):
                found.append(self._written(tile))
        fallback = None if found else self.suggestion(None)
        return found + ([fallback] if fallback else [])

    def _written(self, tile: Shape) -> Shape:
        return tile if self.options.force else (*tile[:-1], round_up(tile[-1], self.row_unit))

    def _accepts(self, tile: Shape) -> bool:
        return self.options.force or self.is_clean(self._written(tile))

    def program(self, tile: Tile) -> Program:
        return self.plan(tile).lower(tile)


def _distinct(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """One finding for each rule and code, errors first: a composite's ops often fail alike."""
    first: dict[tuple[str, ...], Finding] = {}
    for finding in findings:
        own = finding.message if finding.rule in REGISTRY else ""
        first.setdefault((finding.rule, finding.code, own), finding)
    return tuple(sorted(first.values(), key=lambda finding: finding.level))
