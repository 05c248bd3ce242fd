"""A stretch of a kernel as a graph of its own, so that equal stretches share one Program."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.graph import Graph, Node
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program, Region, Stage
from ascendsim.ops.ir.tensors import Indexed, Lookup, View, ceil_div
from ascendsim.ops.lowering.plan import Plan
from ascendsim.simulator.schedule.tasks import Wave
from ascendsim.simulator.schedule.timing import Timing, cost_program, run_stages

MAX_WAVES = 8  # A stage hands its results on in at most this many steps.


class Binding(NamedTuple):
    """Where one of a piece's storages lies in the kernel's."""

    storage: int
    offset_bytes: int


class WaveOf(NamedTuple):
    wave: Wave
    stage: int
    part: int
    parts: int
    reads: list[View]
    writes: list[View]


@dataclass(frozen=True, eq=False)
class Piece:
    program: Program
    timing: Timing
    waves: list[WaveOf]


class Stretch:
    """Nodes with their storages renumbered, and with offsets taken out.

    Each view that is only read becomes a storage of its own, so that iterations which read
    different windows are still equal.
    """

    def __init__(self, nodes: Sequence[Node], lasting: Callable[[int], bool]) -> None:
        """`lasting` tells whether a storage holds data from before, or is read later."""
        self.nodes = nodes
        written = {view.storage for node in nodes for view in node.outputs}
        starts: dict[
            Hashable, list[int]
        ] = {}  # The storage, its lowest offset and its number here.
        placed = []
        for node in nodes:
            for view in (*node.inputs, *node.outputs):
                start = view.offset * view.dtype.size_bytes
                group = view.storage if view.storage in written else (view.storage, start)
                entry = starts.setdefault(group, [view.storage, start, len(starts)])
                entry[1] = min(entry[1], start)
                placed.append((view, entry))
        self.bindings = [Binding(storage, start) for storage, start, _ in starts.values()]
        self._lasting = tuple(s not in written or lasting(s) for s, _ in self.bindings)
        self._placed = [
            (v, n, v.offset - start // v.dtype.size_bytes) for v, (_, start, n) in placed
        ]
        views = [
            (
                v.shape,
                v.dtype,
                v.format,
                number,
                v.strides,
                offset,
                isinstance(v, Indexed) and (v.lookups, v.by_element, v.runs),
            )
            for v, number, offset in self._placed
        ]
        calls = [
            (
                node.call.op.name,
                tuple(
                    [
                        x is not None and (isinstance(x, View) or repr(x))
                        for x in node.call.arguments
                    ]
                ),
                tuple(node.call.keywords.values()),
                node.tile,
                node.source,
            )
            for node in nodes
        ]
        self.key: Hashable = tuple(calls), tuple(views), self._lasting

    def piece(self, device: Device, options: Options) -> Piece:
        views = (replace(view, storage=n, offset=offset) for view, n, offset in self._placed)
        nodes = []
        sizes, lasting = [0] * len(self.bindings), dict[int, View]()
        for node in self.nodes:
            call = node.call
            arguments = tuple(next(views) if isinstance(x, View) else x for x in call.arguments)
            outputs = tuple(next(views) for _ in node.outputs)
            nodes.append(
                replace(node, call=Call(call.op, arguments, call.keywords), outputs=outputs)
            )
            for view in (*nodes[-1].inputs, *outputs):
                spans: tuple[View | Lookup, ...] = (
                    (view, *view.lookups) if isinstance(view, Indexed) else (view,)
                )
                last = sum(
                    (n - 1) * step
                    for x in spans
                    for n, step in zip(x.shape, x.strides, strict=True)
                )
                end_bytes = (view.offset + last + 1) * view.dtype.size_bytes
                sizes[view.storage] = max(sizes[view.storage], end_bytes)
                if self._lasting[view.storage]:
                    lasting[view.storage] = view
        graph = Graph(tuple(nodes), tuple(sizes), tuple(lasting.values()), ())
        program = Plan(graph, device, options, merge=False).lower()
        static = replace(options, runtime="static")  # The kernel's scheduler adds the dispatch.
        timing = run_stages(cost_program(program, device, options), device, static)
        waves = []
        for number, timed in enumerate(timing.stages):
            stage = timed.costed.stage
            axis, parts = _slabs(stage)
            wave = Wave.of(timed.costed, timed.cycles, parts)
            body = [instruction for instruction, _ in stage.instructions()]
            reads = {x.view: None for i in body for x in i.reads if isinstance(x, Region)}
            writes = {i.write.view: None for i in body if isinstance(i.write, Region)}
            for part in range(parts):
                touched = (
                    [_slab(v, stage, axis, part, parts) for v in side] for side in (reads, writes)
                )
                waves.append(WaveOf(wave, number, part, parts, *touched))
        return Piece(program, timing, waves)


def _slabs(stage: Stage) -> tuple[int, int]:
    """The outermost axis that is cut, and how many slabs of it run one after another."""
    counts = stage.counts
    axis = next((axis for axis, count in enumerate(counts) if count > 1), 0)
    return axis, min(MAX_WAVES, counts[axis], ceil_div(stage.tiles, stage.cores))


def _slab(view: View, stage: Stage, axis: int, part: int, parts: int) -> View:
    count, extent = stage.counts[axis], stage.tile[axis]
    if (
        parts == 1
        or isinstance(view, Indexed)
        or len(view.shape) != len(stage.tile)
        or ceil_div(view.shape[axis], extent) != count
    ):
        return view
    start, stop = (n * count // parts * extent for n in (part, part + 1))
    return view.narrowed(axis, start, min(stop, view.shape[axis]) - start)
