"""Makes launches of a recording's calls, one for each or fused, and a Dataflow of the launches."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic
from typing import NamedTuple

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.dataflow import Block, Dataflow, Places
from ascendsim.ops.ir.directives import Dispatch
from ascendsim.ops.ir.graph import Builder, Graph
from ascendsim.ops.ir.options import Options, Tile
from ascendsim.ops.ir.program import Program
from ascendsim.ops.ir.tensors import Spec, View, ceil_div, spec
from ascendsim.ops.ir.valid import with_views
from ascendsim.ops.lowering.plan import Plan
from ascendsim.ops.stacks.problem import Problem
from ascendsim.simulator.measured.recording import EagerCall, Recording, Stored
from ascendsim.simulator.measured.workload import Workload
from ascendsim.simulator.schedule.timing import cost_program, time_op
from ascendsim.simulator.search.search import THOROUGH, choose_tile

_FUSED_FAMILIES = ("elementwise", "reduction", "normalisation")
_MOST_FUSED = 24


@dataclass(eq=False)
class Code:
    """What equal launches share."""

    graph: Graph
    program: Program
    problem: Problem  # Of its first call.
    tile: Tile
    key: Hashable  # Equal where the chip runs one binary.

    @cached_property
    def moved_bytes(self) -> int:
        return sum(x.size_bytes for x in self.graph.inputs + self.graph.outputs)

    @cached_property
    def cycles(self) -> float:
        """On its own."""
        device, options = self.problem.device, self.problem.options
        rounds = cost_program(self.program, device, options)
        return time_op(self.program, rounds, device, options).cycles


class Launch(NamedTuple):
    code: Code
    calls: tuple[EagerCall, ...]
    reads: tuple[Stored | None, ...]  # For each input of the graph, if it stands for a tensor.
    writes: tuple[Stored | None, ...]
    missing: str = ""  # Why it is timed as a mere copy.


def _matched(views: Iterable[Spec], tensors: Sequence[Stored]) -> tuple[Stored | None, ...]:
    """A call has its tensors in an order and shapes of its own, so they are told by their size."""
    left = list(tensors)

    def take(size_bytes: int) -> Stored | None:
        at = next((n for n, x in enumerate(left) if x.size_bytes == size_bytes), None)
        return None if at is None else left.pop(at)

    return tuple(take(view.size_bytes) for view in views)


class Launcher:
    def __init__(self, recording: Recording, device: Device, options: Options) -> None:
        self._recording, self._device, self._options = recording, device, options
        self._codes: dict[Workload, Code | str] = {}
        self._fused: dict[Hashable, Code | None] = {}
        self._last_read = {
            x.storage: n for n, call in enumerate(recording.calls) for x in call.reads
        }
        self.eager = list(map(self._launch, recording.calls))

    def _code(self, workload: Workload) -> Code | str:
        if workload not in self._codes:
            try:
                problem, tile = replace(
                    workload, options=replace(self._options, strict=False)
                ).problem(self._device)
                graph, program = problem.rules.graph, problem.program(tile)
                code = Code(graph, program, problem, tile, workload.code_key)
                self._codes[workload] = code
            except InputError as error:
                self._codes[workload] = str(error)
        return self._codes[workload]

    def _launch(self, call: EagerCall) -> Launch:
        code = call.workload if isinstance(call.workload, str) else self._code(call.workload)
        missing = code if isinstance(code, str) else ""
        if missing:
            copied = spec((ceil_div(call.moved_bytes, 4),), "fp16")
            code = self._code(Workload("clone", (copied,), (), self._options))
        if isinstance(code, str):
            raise InputError(f"{call.name} cannot run on {self._device.name}. {missing}")
        reads, writes = code.graph.inputs, code.graph.outputs
        return Launch(
            code, (call,), _matched(reads, call.reads), _matched(writes, call.writes), missing
        )

    def tune(self, budget_s: float) -> None:
        """Gives the calls their best tiles in place of the library's, the costliest first."""
        end, spent = monotonic() + budget_s, dict[Code, float]()
        for launch in self.eager:
            spent[launch.code] = spent.get(launch.code, 0) + launch.code.cycles
        for code in sorted(spent, key=lambda code: -spent[code]):
            best = monotonic() < end and choose_tile(code.problem, THOROUGH)
            if best and best[1].cycles < code.cycles:
                code.program, code.tile, code.cycles = best[0].program, best[0].tile, best[1].cycles

    def fused(self) -> Iterator[Launch]:
        """Vector calls join the launch whose results they read, wherever that is faster."""
        first = 0
        while first < len(self.eager):
            stop = first + 1
            while stop < len(self.eager) and self._joins(self.eager[first:stop], self.eager[stop]):
                stop += 1
            joined = self._joined(first, stop) if stop > first + 1 else None
            if joined is None and self.eager[first].code.problem.rules.on_cube:
                stop = first + 1  # The rest may still fuse among themselves.
            yield from [joined] if joined else self.eager[first:stop]
            first = stop

    @staticmethod
    def _joins(group: Sequence[Launch], launch: Launch) -> bool:
        op = launch.code.problem.call.op
        if op.family not in _FUSED_FAMILIES or launch.missing or group[0].missing:
            return False
        made = {x.storage: x for before in group for x in before.writes if x}
        (call,) = launch.calls
        met = [x for x in call.reads + call.writes if x.storage in made]
        whole = all(x.is_dense and made[x.storage] == x for x in met)
        return whole and len(group) < _MOST_FUSED and any(x in met for x in launch.reads)

    def _joined(self, first: int, stop: int) -> Launch | None:
        group, recording = self.eager[first:stop], self._recording
        reads: list[Stored | None] = []
        made: dict[Stored, tuple[int, int]] = {}  # By which member, and as which of its results.
        sources = []
        for member, launch in enumerate(group):
            sources.append(tuple(x and made.get(x) for x in launch.reads))
            reads += (x for x in launch.reads if x not in made)
            made |= {x: (member, n) for n, x in enumerate(launch.writes) if x}
        lasting = recording.results | recording.inputs | recording.weights
        kept = {
            x: source
            for x, source in made.items()
            if x.storage in lasting
            or not first + source[0] < self._last_read.get(x.storage, -1) < stop
        }
        key = tuple(x.code for x in group), tuple(sources), tuple(kept.values())
        if key not in self._fused:
            self._fused[key] = self._fused_code(*key)
        calls = tuple(call for launch in group for call in launch.calls)
        code = self._fused[key]
        return Launch(code, calls, tuple(reads), tuple(kept)) if code else None

    def _fused_code(
        self,
        codes: Sequence[Code],
        sources: Sequence[Sequence[tuple[int, int] | None]],
        kept: Sequence[tuple[int, int]],
    ) -> Code | None:
        builder, inputs, results = Builder(), list[View](), list[tuple[View, ...]]()
        for code, own in zip(codes, sources, strict=True):
            views = []
            for tensor, source in zip(code.problem.call.tensors, own, strict=True):
                if source is None:
                    inputs.append(builder.allocate(tensor))
                    views.append(inputs[-1])
                elif (result := results[source[0]][source[1]]).dtype is tensor.dtype:
                    views.append(builder.reshape(result, tensor.shape))
                else:
                    return None
            results.append(builder.add(with_views(code.problem.call, views)))
        outputs = tuple(results[member][n] for member, n in kept)
        graph = Graph(tuple(builder.nodes), tuple(builder.storage_bytes), tuple(inputs), outputs)
        plan = Plan(graph, self._device, self._options, merge=True)
        try:
            program = plan.lower(codes[0].tile if plan.on_cube else None)
        except InputError:  # UB cannot hold them all.
            return None
        fused = Code(graph, program, codes[0].problem, codes[0].tile, tuple(codes))
        return fused if fused.cycles < sum(code.cycles for code in codes) else None


def trace_of(recording: Recording, launches: Sequence[Launch]) -> tuple[Dataflow, list[Program]]:
    """Equal launches, such as those of equal layers, are instances of one block."""
    sizes, weights = list(recording.storage_bytes), set(recording.weights)
    orders: dict[Code, list[int]] = {}
    rows: dict[Code, dict[int, list[tuple[int, int]]]] = {}
    for number, (code, _, reads, writes, _) in enumerate(launches):
        orders.setdefault(code, []).append(number)
        pairs = zip((*code.graph.outputs, *code.graph.inputs), writes + reads, strict=True)
        for view, stored in {view.storage: (view, stored) for view, stored in pairs}.values():
            size_bytes = code.graph.storage_bytes[view.storage]
            if stored is None:  # Such as the scales of a quantised matmul.
                stored = Stored(len(sizes), 0, size_bytes)
                weights.update([len(sizes)] * (view in code.graph.inputs))
                sizes.append(size_bytes)
            sizes[stored.storage] = max(sizes[stored.storage], size_bytes)
            place = stored.storage, min(stored.offset_bytes, sizes[stored.storage] - size_bytes)
            rows.setdefault(code, {}).setdefault(view.storage, []).append(place)
    # A Dataflow numbers the caller's storages first.
    given = weights | recording.inputs | recording.results
    old = np.argsort([n not in given for n in range(len(sizes))], kind="stable")
    new = np.argsort(old)
    blocks = []
    for code, order in orders.items():
        columns = {storage: np.array(places).T for storage, places in rows[code].items()}
        places = {storage: Places(new[x[0]], x[1]) for storage, x in columns.items()}
        blocks.append(Block(code.graph, np.array(order), places))
    trace = Dataflow(
        tuple(blocks), np.array(sizes, np.int64)[old], len(given), {}, np.zeros(0, int), Dispatch(),
        np.isin(old, list(weights)),
    )  # fmt: skip
    return trace, [code.program for code in orders]
