"""Where PyPTO's compiler lowers a graph otherwise than the library is written."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from ascendsim.ops.ir.graph import Graph, Node
from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.program import Program
from ascendsim.ops.ir.tensors import Shape, View
from ascendsim.ops.lowering.fusion import Fused, Habits, group_nodes
from ascendsim.ops.lowering.plan import Draft, Plan
from ascendsim.ops.stacks.pypto.tasks.cap import cap_cycles, cut, subgraph_of
from ascendsim.ops.stacks.pypto.tasks.subgraphs import Origin
from ascendsim.ops.stacks.pypto.tasks.writing import with_tasks


class PyptoPlan(Plan):
    habits = Habits(
        promotes=True, shares_loads=False, splits_every_panel=True, streams_tiles=False,
        library_routines=False,
    )  # fmt: skip

    def lower(self, tile: Tile | None = None) -> Program:
        """The cap on a subgraph's cycles follows from all stages, so a first draft has none."""
        self._cap_cycles, self._tiled = inf, list[tuple[Fused, Shape]]()
        draft = self._draft(tile)
        cap = cap_cycles(draft.stages)
        if cap and any(any(subgraph_of(*tiled, cap).values()) for tiled in self._tiled):
            self._cap_cycles = cap
            draft = self._draft(tile)
        origins = [
            Origin(
                nodes[0].scope, frozenset(x.label for x in nodes), spills, draft.pieces.get(n, 1)
            )
            for n, (group, spills) in enumerate(draft.origins)
            for nodes in [self._nodes(group)]
        ]
        return with_tasks(self._program(draft), origins, self.graph.directives, cap, self.device)

    def _grouped(self, graph: Graph) -> list[list[Node]]:
        return [part for nodes in group_nodes(graph) for part in _connected(nodes)]

    def _combines_axes(self) -> bool:
        return self.graph.directives.combines_axes

    def _may_mix(self, cube: Node, vector: Node) -> bool:
        asked = self.graph.directives.mixes or (cube.scope and cube.scope == vector.scope)
        return bool(asked) and self.device.runtime.mixes_cores

    def _parts(self, fused: Fused, tile: Shape, draft: Draft) -> Sequence[Fused]:
        self._tiled.append((fused, tile))
        subgraphs = subgraph_of(fused, tile, self._cap_cycles) if self._cap_cycles < inf else {}
        return cut(fused, subgraphs, draft.allocate) if any(subgraphs.values()) else ()


def _connected(nodes: list[Node]) -> list[list[Node]]:
    """The parts of a group between which no data passes."""

    def window(view: View) -> tuple[int, int]:
        return view.storage, view.offset

    written = {window(view) for node in nodes for view in node.outputs}
    parts: list[tuple[set[tuple[int, int]], list[int]]] = []
    for number, node in enumerate(nodes):
        windows, numbers = set(map(window, (*node.inputs, *node.outputs))) & written, [number]
        for part in [part for part in parts if not part[0].isdisjoint(windows)]:
            parts.remove(part)
            windows, numbers = windows | part[0], numbers + part[1]
        parts.append((windows, numbers))
    return [[nodes[n] for n in numbers] for numbers in sorted(sorted(x) for _, x in parts)]
