"""Lowers a whole graph. What does not depend on the tile is done once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from math import prod

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.algorithm import Job
from ascendsim.ops.ir.graph import Graph, Node
from ascendsim.ops.ir.options import CubeTile, Options, Tile
from ascendsim.ops.ir.program import Program, Stage
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, dense_strides
from ascendsim.ops.ir.vector_algorithm import VectorAlgorithm, VectorJob
from ascendsim.ops.lowering.candidates import cut_into, default_tile, halved
from ascendsim.ops.lowering.cube import CubeWriter
from ascendsim.ops.lowering.cube_candidates import cube_candidates
from ascendsim.ops.lowering.cube_layout import Product, layout_of, shrunk_to_fit
from ascendsim.ops.lowering.fusion import Fused, Habits, fuse, group_nodes, merge_axes
from ascendsim.ops.lowering.splitting import (
    can_split,
    chunk_of,
    k_chunk_of,
    pays_in_rounds,
    rounds,
    split,
    sum_of_parts,
)
from ascendsim.ops.lowering.vector import Fit, Pipeline

_SPILLS = "A row spans several tiles, so it spills: it is read from GM {} times."


def _placed(note: str, node: Node) -> str:
    return f"{node.source}: {note}" if node.source else note


@dataclass(slots=True)
class Draft:
    """A program under way."""

    storage_bytes: list[int]
    stages: list[Stage] = field(default_factory=list)
    # For each stage, its group of nodes, and whether its results spill to the rest of that group.
    origins: list[tuple[range, bool]] = field(default_factory=list)
    pieces: dict[int, int] = field(default_factory=dict)  # By stage: its tiles for each one asked.
    notes: list[str] = field(default_factory=list)

    def note_origin(self, group: range, spills: bool = False) -> None:
        """Of the stages that have none yet."""
        self.origins += [(group, spills)] * (len(self.stages) - len(self.origins))

    def allocate(self, spec: Spec) -> View:
        self.storage_bytes.append(spec.host_bytes)
        storage = len(self.storage_bytes) - 1
        return View(spec.shape, spec.dtype, spec.format, storage, dense_strides(spec.shape))


class Plan:
    """With `merge`, neighbouring axes are merged first, as a library kernel does.

    A stack whose compiler does otherwise overrides `lower`, `habits` and the six hooks after it.
    """

    habits = Habits()

    def __init__(self, graph: Graph, device: Device, options: Options, merge: bool) -> None:
        self.device, self.options, self.merge = device, options, merge
        self.groups: list[range] = []
        grouped = self._grouped(graph)
        self.graph = graph = replace(graph, nodes=tuple(chain.from_iterable(grouped)))
        for nodes in grouped:
            start = self.groups[-1].stop if self.groups else 0
            self.groups.append(range(start, start + len(nodes)))
        self._pipelines: dict[range, Pipeline] = {}
        self._last_read = {v.storage: n for n, node in enumerate(graph.nodes) for v in node.inputs}
        self._last_read |= {
            view.storage: len(graph.nodes) for view in (*graph.inputs, *graph.outputs)
        }

    @cached_property
    def main(self) -> range:
        """The group that the caller's tile is for: the one on the cube, or else the largest."""

        def weight(group: range) -> tuple[bool, int]:
            nodes = self._nodes(group)
            return nodes[0].call.op.unit == "cube", max(prod(node.space) for node in nodes)

        return max(self.groups, key=weight)

    @cached_property
    def on_cube(self) -> bool:
        return any(node.call.op.unit == "cube" for node in self.graph.nodes)

    @property
    def vector_cores(self) -> int:
        asked = None if self.on_cube else self.options.cores
        return asked or self.device.vector_cores

    @property
    def _cores_for_a_row(self) -> int:
        form = self.options.form
        return self.vector_cores if form is None or form.shares_rows else 1

    @property
    def cube_cores(self) -> int:
        return self.options.cores or self.device.cube_cores

    @property
    def cores(self) -> int:
        return self.cube_cores if self.on_cube else self.vector_cores

    @property
    def pipeline(self) -> Pipeline | None:
        """The vector work that the caller's tile is for. A call that only makes a view has none,
        and nor has one that writes its own stage."""
        if not self.groups or self.graph.nodes[self.main.start].call.op.algorithm:
            return None
        return self._pipeline(self.main)

    @cached_property
    def product(self) -> Product:
        return Product.of(self.graph.nodes[self.main.start])

    def _pipeline(self, group: range) -> Pipeline:
        if group not in self._pipelines:
            fused = self._fuse(group)
            self._pipelines[group] = self._pipeline_of(merge_axes(fused) if self.merge else fused)
        return self._pipelines[group]

    def fitted(self, pipeline: Pipeline, tile: Shape) -> Shape:
        """`tile` with the pipeline's rank. A longer one is read from the front, as PyPTO does, and
        a shorter one stands for that many contiguous elements."""
        if len(tile) >= len(pipeline.space):
            return tile[: len(pipeline.space)]
        return cut_into(pipeline, ceil_div(prod(pipeline.space), prod(tile)))

    def lower(self, tile: Tile | None = None) -> Program:
        """`tile` is for the main group. The others take their nodes' own, or a default."""
        return self._program(self._draft(tile))

    def _grouped(self, graph: Graph) -> list[list[Node]]:
        return group_nodes(graph)

    def _combines_axes(self) -> bool:
        return True

    def _may_mix(self, cube: Node, vector: Node) -> bool:
        """Whether one stage may hold both, with vector cores helping each cube core."""
        return True

    def _parts(self, fused: Fused, tile: Shape, draft: Draft) -> Sequence[Fused]:
        """The parts into which the compiler cuts a fused group, if it cuts it."""
        return ()

    def _chunk(self, fused: Fused, tile: Shape) -> Shape | None:
        """The part of a reduction that one core takes, or None if it takes whole rows."""
        return chunk_of(fused, tile, self._cores_for_a_row)

    def _combine(self, partial_results: Pipeline, draft: Draft) -> None:
        self._lower_whole_rows(partial_results, draft)
        draft.notes.append(
            "The reduced axis is split over cores; their partial results meet through GM."
        )

    def _program(self, draft: Draft) -> Program:
        graph = self.graph
        stages = (replace(x, general=True) if graph.general else x for x in draft.stages)
        if self.options.form and self.options.form.is_paced:
            stages = (replace(x, is_paced=True) if x.unit == "cube" else x for x in stages)
        if self.options.form and self.options.form.splits_ragged_rows:
            stages = (replace(x, splits_ragged_rows=True) for x in stages)
        return Program(
            tuple(stages), tuple(draft.storage_bytes), graph.inputs, graph.outputs,
            tuple(dict.fromkeys(draft.notes)), uncached=graph.uncached,
        )  # fmt: skip

    def _draft(self, tile: Tile | None) -> Draft:
        draft = Draft(list(self.graph.storage_bytes))
        for group in self.groups:
            node, told = self.graph.nodes[group.start], len(draft.notes)
            chosen = tile if node.tile is None and group == self.main else node.tile
            if isinstance(node.call.op.algorithm, VectorAlgorithm):
                self._lower_vector_algorithm(node, chosen, draft)
            elif node.call.op.algorithm:
                self._lower_algorithm(node, chosen, draft)
            elif node.call.op.unit == "cube":
                self._lower_cube(group, chosen if isinstance(chosen, CubeTile) else None, draft)
            elif group.start - 1 not in self._epilogues:
                self._lower_vector(group, None if isinstance(chosen, CubeTile) else chosen, draft)
            draft.note_origin(group)
            draft.notes[told:] = [_placed(note, node) for note in draft.notes[told:]]
        return draft

    def _nodes(self, group: range) -> tuple[Node, ...]:
        return self.graph.nodes[group.start : group.stop]

    def _fuse(self, group: range, rank: int = 1) -> Fused:
        needed = {storage for storage, n in self._last_read.items() if n >= group.stop}
        nodes = self._nodes(group)
        return fuse(nodes, needed, self.device, self.habits, rank, self._combines_axes())

    @cached_property
    def _epilogues(self) -> dict[int, Pipeline]:
        """By matmul node, the elementwise group after it that can take its blocks as they come."""
        found = {}
        for before, group in pairwise(self.groups):
            node, nodes = self.graph.nodes[before.start], self._nodes(group)
            if (
                node.call.op.unit != "cube"
                or node.call.op.algorithm
                or nodes[0].call.op.algorithm
                or nodes[0].call.op.unit == "cube"
            ):
                continue
            if not self._may_mix(node, nodes[0]):
                continue
            result = node.outputs[0]
            fused = self._fuse(group, len(node.space) + 1)
            read = {v.view for v in fused.values if v.view and v.view.storage == result.storage}
            if (
                read == {result.padded(len(fused.space))}
                and fused.space == (1, *node.space)
                and self._last_read[result.storage] < group.stop
                and not (fused.reduced or node.call.keywords["split_k"])
                and not {v.storage for _, v in fused.stores} & {v.storage for v in node.inputs}
            ):
                found[before.start] = self._pipeline_of(fused)
        return found

    def _lower_algorithm(self, node: Node, tile: Tile | None, draft: Draft) -> None:
        algorithm, cores = node.call.op.algorithm, self.cube_cores
        if not isinstance(tile, CubeTile):
            tile = next(iter(algorithm.tiles(node.call, self.device, cores)))
        draft.notes += node.call.reading
        draft.stages += algorithm.write(
            Job(node, tile, self.device, cores, self.options.buffers, draft.allocate)
        )

    def _lower_vector_algorithm(self, node: Node, tile: Tile | None, draft: Draft) -> None:
        algorithm, cores = node.call.op.algorithm, self.vector_cores
        if tile is None or isinstance(tile, CubeTile):
            tile = algorithm.default_tile(node, self.device, cores)
        job = VectorJob.of(node, tile, self.device, cores, self.options.buffers)
        draft.stages.append(algorithm.write(job))

    def _lower_cube(self, group: range, tile: CubeTile | None, draft: Draft) -> None:
        product, device = Product.of(self.graph.nodes[group.start]), self.device
        cores, buffers = self.cube_cores, self.options.buffers
        tile = tile or cube_candidates(product, cores, device, 1)[0]
        asked = layout_of(product, tile, device, blocks=self.habits.shares_loads)
        layout = shrunk_to_fit(asked, product, device)
        if layout != asked:
            draft.notes.append(
                f"The tile overflows {asked.overflowing(product, device)[0]} as one block, so it "
                f"is subdivided into blocks of {layout.block_m} x {layout.block_n}, with kL1 = "
                f"{layout.panel_k}."
            )
        k_chunk = k_chunk_of(product, layout, cores, self.habits)
        result = product.c
        if k_chunk is not None:
            parts = (ceil_div(product.space[0], k_chunk), *result.shape[1:])
            product = replace(product, c=draft.allocate(Spec(parts, product.accumulator)))
        epilogue = self._epilogues.get(group.start)
        own = epilogue and self.graph.nodes[group.stop].tile
        helpers_tile = (
            own[: len(result.shape) - 1] if own and not isinstance(own, CubeTile) else None
        )
        writer = CubeWriter(product, layout, device, buffers, epilogue, helpers_tile)
        writer.streams_sums = self.options.form is not None
        draft.stages.append(writer.stage(cores, k_chunk))
        if writer.single:
            draft.notes.append(f"Single buffers in {', '.join(writer.single)}: two do not fit.")
        if k_chunk is not None:
            total = sum_of_parts(product.c, result, device)
            self._lower_whole_rows(self._pipeline_of(merge_axes(total)), draft)
            draft.notes.append(
                f"K is split in {product.c.shape[0]}; the parts are added through GM."
            )

    def _lower_whole_rows(self, pipeline: Pipeline, draft: Draft) -> None:
        fit = pipeline.fit(default_tile(pipeline, self.vector_cores, None), self.options.buffers)
        draft.stages.append(
            pipeline.stage(self._subdivided(pipeline, fit, draft), self.vector_cores)
        )

    def _pipeline_of(self, fused: Fused) -> Pipeline:
        memory = self.device.memory
        capacity_bytes = memory.ub_bytes if self.options.force else memory.ub_usable_bytes
        return Pipeline(fused, self.device, capacity_bytes, self.options.form)

    def _lower_vector(self, group: range, asked: Shape | None, draft: Draft) -> None:
        pipeline, cores, buffers = self._pipeline(group), self.vector_cores, self.options.buffers
        if not pipeline.fused.stores:
            return
        tile = self.fitted(pipeline, asked) if asked else default_tile(pipeline, cores, buffers)
        fit = pipeline.fit(tile, buffers)
        too_large = fit.ub_bytes > pipeline.capacity_bytes and len(group) == 1
        stays_whole = too_large or self.graph.nodes[group.start].scope
        if parts := () if stays_whole else self._parts(pipeline.fused, tile, draft):
            for part in map(self._pipeline_of, parts):
                self._lower_pipeline(part, part.fit(tile, buffers), draft)
            return
        if fit.ub_bytes > pipeline.capacity_bytes and len(group) > 1 and not self.merge:
            middle = group.start + len(group) // 2
            draft.notes.append(
                f"The fused ops need {fit.ub_bytes:,} B of UB for this tile, so intermediates "
                "spill through GM."
            )
            self._lower_vector(range(group.start, middle), tile, draft)
            draft.note_origin(group, spills=True)
            self._lower_vector(range(middle, group.stop), tile, draft)
            return
        self._lower_pipeline(pipeline, fit, draft)

    def _lower_pipeline(self, pipeline: Pipeline, fit: Fit, draft: Draft) -> None:
        asked, fit = fit.tile, self._subdivided(pipeline, fit, draft)
        dealt = (axis for axis in range(len(asked)) if axis not in pipeline.swept)
        draft.pieces[len(draft.stages)] = prod(ceil_div(asked[a], fit.tile[a]) for a in dealt)
        cores, buffers = self._cores_for_a_row, self.options.buffers
        if can_split(pipeline.fused) or not pays_in_rounds(
            pipeline.fused, fit.tile, cores, self.device
        ):
            self._lower_fit(pipeline, fit, draft)
            return
        parts = rounds(pipeline.fused, draft.allocate)
        draft.notes.append(_SPILLS.format(len(parts)))
        for part in map(self._pipeline_of, parts):
            self._lower_fit(part, self._subdivided(part, part.fit(fit.tile, buffers), draft), draft)

    def _lower_fit(self, pipeline: Pipeline, fit: Fit, draft: Draft) -> None:
        cores, buffers = self.vector_cores, self.options.buffers
        chunk = self._chunk(pipeline.fused, fit.tile) if can_split(pipeline.fused) else None
        if chunk is not None:
            partial, final = map(self._pipeline_of, split(pipeline.fused, chunk, draft.allocate))
            draft.stages.append(partial.stage(partial.fit(fit.tile, buffers), cores, chunk))
            self._combine(final, draft)
            return
        stage = pipeline.stage(fit, cores)
        draft.stages.append(stage)
        in_passes = sum(block.looped for block in fit.ordering.blocks)
        if in_passes > 1:
            draft.notes.append(_SPILLS.format(in_passes))
        in_turn = stage.tiles > cores and self.habits.streams_tiles
        if fit.slots < (buffers or 2) and (in_turn or in_passes):
            draft.notes.append("Single buffers: UB has no room for two of this tile.")

    def _subdivided(self, pipeline: Pipeline, fit: Fit, draft: Draft) -> Fit:
        first = fit
        while fit.ub_bytes > pipeline.capacity_bytes:
            tile = halved(pipeline, fit.tile)
            if tile is None:
                raise InputError(
                    f"even a tile of one element needs {fit.ub_bytes:,} B, and UB has "
                    f"{pipeline.capacity_bytes:,}. Use a device with a larger UB."
                )
            fit = pipeline.fit(tile, self.options.buffers)
        if fit is not first:
            draft.notes.append(
                f"The tile's buffers need {first.ub_bytes:,} B of UB, so it is subdivided "
                f"into {fit.tile}."
            )
        return fit
