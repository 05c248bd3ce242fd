"""Times a trace. Every subject's time is added up here.

Launches run one after another. Where they share storages, L2 carries over from one to the next.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, repeat
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from ascendsim.configs.model import Device
from ascendsim.ops.ir.dataflow import Block, Dataflow, Places
from ascendsim.ops.ir.directives import Dispatch
from ascendsim.ops.ir.graph import Graph
from ascendsim.ops.ir.program import Program
from ascendsim.ops.ir.trace import Kernel, Launch, Storages, Stored, Trace
from ascendsim.ops.stacks.hccl.stack import CollectiveKernel
from ascendsim.ops.stacks.stack import Delays, stack_of
from ascendsim.simulator.pipes.links import LinkTiming, summed, time_exchange
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.schedule.batches import time_batches
from ascendsim.simulator.schedule.code import code_ages_bytes, with_code_state
from ascendsim.simulator.schedule.l2 import l2_states
from ascendsim.simulator.schedule.timing import Batch, Timing, cost_program, time_program

_COLLECTIVES_KEPT = 1024

Programs = Mapping[Kernel, Sequence[Program]]  # For each kernel, a program for each of its blocks.


@dataclass(frozen=True)
class Timed:
    """A trace, with all that lowering and timing have made of it."""

    trace: Trace
    programs: Programs
    timings: Sequence[Timing]  # One for each launch.
    device: Device

    @cached_property
    def whole(self) -> Timing:
        return in_sequence(self.timings, self.trace.counts)


# The search that chose a kernel's tile has timed it alone already.
searched: WeakKeyDictionary[Kernel, Timing] = WeakKeyDictionary()
_in_states: WeakKeyDictionary[Kernel, dict[Hashable, Timing]] = WeakKeyDictionary()


def lowered(trace: Trace, device: Device) -> Programs:
    return {x: stack_of(x.options).lower(x, device) for x in trace.kernels}


def timed(trace: Trace, device: Device, progress: Progress | None = None) -> Timed:
    programs = lowered(trace, device)
    return Timed(trace, programs, time(trace, programs, device, progress), device)


def time(
    trace: Trace, programs: Programs, device: Device, progress: Progress | None = None
) -> list[Timing]:
    """A timing for each launch. Launches of one kernel that meet L2 in one state share theirs."""
    linked = _linked(trace, programs, device) if trace.storages else {}
    record = trace.options.exact and trace.arrays is not None
    alone = cache(lambda kernel: _alone(kernel, programs[kernel], device, record, progress))
    return [linked.get(n) or alone(launch.kernel) for n, launch in enumerate(trace.launches)]


def _alone(
    kernel: Kernel,
    programs: Sequence[Program],
    device: Device,
    record: bool = False,
    progress: Progress | None = None,
) -> Timing:
    """It meets L2 in the state that its `cache` option names."""
    dataflow, options = kernel.dataflow, kernel.options
    assert dataflow is not None, "a kernel that means nothing is refused"
    if kernel in searched and not options.exact:
        return searched[kernel]
    if isinstance(kernel, CollectiveKernel):
        return _on_links(kernel, device)
    if dataflow.instances != 1 or kernel.is_unordered:
        return time_batches(kernel, programs, device)
    rounds = cost_program(programs[0], device, options)
    return time_program(
        programs[0], rounds, device, options, dispatch=dataflow.dispatch, record=record,
        progress=progress,
    )  # fmt: skip


def _on_links(kernel: CollectiveKernel, device: Device) -> Timing:
    links = link_timing(kernel)
    start, wire = (us * device.clock_mhz for us in (links.start_us, links.wire_us))
    # Among one die there is nothing to do, but a time of 0 would have no shares.
    return Timing({}, (), True, False, {}, start, 0, Delays({}), wire, max(1, start + wire), links)


@lru_cache(_COLLECTIVES_KEPT)
def link_timing(kernel: CollectiveKernel) -> LinkTiming:
    return time_exchange(kernel.exchange, kernel.system, kernel.op_call.keywords["stride"])


def _linked(trace: Trace, programs: Programs, device: Device) -> dict[int, Timing]:
    """By their place in the trace, the launches that find what others have left in L2.

    A kernel with loops is left out: L2 carries over between its iterations, but not beyond.
    """
    on_cores = {x for x in trace.kernels if x.graph and not isinstance(x, CollectiveKernel)}
    places = [n for n, launch in enumerate(trace.launches) if launch.kernel in on_cores]
    storages = trace.storages or Storages()
    if len(places) < (1 if storages.weights else 2):  # An op alone tells weights by their role.
        return {}
    launches, found = [trace.launches[n] for n in places], {}
    kernels = list(dict.fromkeys(launch.kernel for launch in launches))
    code = {kernel: (kernel.binary, _moved_bytes(programs[kernel][0])) for kernel in kernels}
    ages_bytes = list(code_ages_bytes(code[launch.kernel] for launch in launches))
    dataflow = _as_dataflow(launches, storages)
    states = l2_states(dataflow, [programs[x][0] for x in kernels], device, trace.options)
    for kernel, block, (met, which) in zip(kernels, dataflow.blocks, states, strict=True):
        program = programs[kernel][0]
        # An op's kernel is made for one die, and may serve many traces.
        known = _in_states.setdefault(kernel, {}) if kernel.is_an_op else {}
        for number, carried in enumerate(met):
            rounds = cache(partial(cost_program, program, device, kernel.options, carried))
            state = tuple(tuple(sorted(shares.items())) for shares in carried)
            for instance in block.order[which == number].tolist():
                options = with_code_state(kernel.options, ages_bytes[instance], device)
                if (key := (state, options.cache)) not in known:
                    known[key] = time_program(program, rounds(), device, options)
                found[places[instance]] = known[key]
    return found


def _moved_bytes(program: Program) -> int:
    return sum(view.size_bytes for view in program.inputs + program.outputs)


def _as_dataflow(launches: Sequence[Launch], storages: Storages) -> Dataflow:
    """Launches of one kernel, such as those of equal layers, become instances of one block."""
    sizes, weights = list(storages.size_bytes), set(storages.weights)
    orders: dict[Kernel, list[int]] = {}
    rows: dict[Kernel, dict[int, list[tuple[int, int]]]] = {}
    for number, (kernel, _, reads, writes, *_) in enumerate(launches):
        graph = kernel.graph
        assert graph is not None
        orders.setdefault(kernel, []).append(number)
        pairs = (
            *zip(graph.outputs, chain(writes, repeat(None)), strict=False),
            *zip(graph.inputs, chain(reads, repeat(None)), strict=False),
        )
        for view, stored in {view.storage: (view, stored) for view, stored in pairs}.values():
            size_bytes = graph.storage_bytes[view.storage]
            if stored is None:  # Such as the scales of a quantised matmul.
                stored = Stored(len(sizes), 0, size_bytes)
                weights.update([len(sizes)] * (view in graph.inputs))
                sizes.append(size_bytes)
            sizes[stored.storage] = max(sizes[stored.storage], size_bytes)
            place = stored.storage, min(stored.offset_bytes, sizes[stored.storage] - size_bytes)
            rows.setdefault(kernel, {}).setdefault(view.storage, []).append(place)
    # A dataflow numbers the caller's storages first.
    given = weights | storages.lasting
    old = np.argsort([n not in given for n in range(len(sizes))], kind="stable")
    new, blocks = np.argsort(old), []
    for kernel, order in orders.items():
        columns = {storage: np.array(places).T for storage, places in rows[kernel].items()}
        places = {storage: Places(new[x[0]], x[1]) for storage, x in columns.items()}
        blocks.append(Block(cast(Graph, kernel.graph), np.array(order), places))
    return Dataflow(
        tuple(blocks), np.array(sizes, np.int64)[old], len(given), {}, np.zeros(0, int), Dispatch(),
        np.isin(old, list(weights)),
    )  # fmt: skip


def in_sequence(launches: Sequence[Timing], counts: Sequence[float] = ()) -> Timing:
    """Many launches as one timing. Each runs once, or as often as `counts` says."""
    counted = list(zip(launches, counts or [1] * len(launches), strict=True))
    if len(launches) == 1 == counted[0][1]:
        return launches[0]
    uses, delays, cores = Counter[Any](), Counter[Any](), Counter[str]()
    batches: list[Batch] = []
    for launch, count in counted:
        uses.update({stage: n * count for stage, n in launch.uses.items()})
        delays.update({key: x * count for key, x in launch.delays.cycles.items()})
        cores |= Counter(launch.cores)
        first = batches[-1].first + batches[-1].instances if batches else 0
        for x in launch.batches:
            lead_cycles = 0 if x.first else launch.startup_cycles
            weight = x.weight * count
            batches.append(
                replace(x, first=first + x.first, weight=weight, lead_cycles=lead_cycles)
            )
    clocks = {
        name: sum(getattr(launch, name) * count for launch, count in counted)
        for name in ("startup_cycles", "handover_cycles", "aicore_cycles", "cycles")
    }
    cause = max(launches, key=lambda launch: launch.handover_cycles).delays.cause
    in_turn, as_tasks = all(x.in_turn for x in launches), any(x.as_tasks for x in launches)
    on_links = [(launch.links, count) for launch, count in counted if launch.links]
    return Timing(
        uses, batches, in_turn, as_tasks, cores, delays=Delays(dict(delays), cause),
        links=summed(on_links) if on_links else None, **clocks,
    )  # fmt: skip


def cycles_alone(kernel: Kernel, device: Device) -> float:
    return timed(Trace.of(kernel), device).whole.cycles
