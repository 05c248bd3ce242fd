"""Times a kernel batch by batch. A long one repeats itself, so few batches are scheduled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain
from math import inf

import numpy as np

from ascendsim.configs.model import Device
from ascendsim.ops.ir.cells import Touch, ranges
from ascendsim.ops.ir.dataflow import Dataflow, Places
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array, Program
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.stacks.stack import Handover, stack_of
from ascendsim.simulator.pipes.stage import Folding, StageTiming, run_stage
from ascendsim.simulator.pipes.steps import Costed
from ascendsim.simulator.schedule.dependences import dependences, distinct_pairs
from ascendsim.simulator.schedule.l2 import l2_states
from ascendsim.simulator.schedule.ordered import Ordered
from ascendsim.simulator.schedule.scheduler import Schedule, Scheduler
from ascendsim.simulator.schedule.tasks import Wave
from ascendsim.simulator.schedule.timing import Batch, Timing, add_up, cost_program, refuse_endless

# So many tasks are scheduled, and further batches are scaled from those nearest in their work.
SCHEDULED_TASKS = 24_000
_TRIAL_TASKS = 1000
_REPEAT_COST = 0.2  # Finding that a batch was scheduled before costs this share of scheduling it.
_LEAST_EFFORT = 40  # In tasks, for a batch however small.


def time_batches(kernel: Kernel, programs: Sequence[Program], device: Device) -> Timing:
    """Under `exact`, every batch is scheduled and every instruction kept as an event."""
    dataflow, options = kernel.dataflow, kernel.options
    assert dataflow is not None
    handover = stack_of(options).handover(device, dataflow.dispatch)
    if not dataflow.instances:
        return add_up({}, [], programs, handover, device, options)
    timer = _Timer(dataflow, programs, handover, device, options, kernel.is_unordered)
    most_tasks = _TRIAL_TASKS if kernel.is_trial else SCHEDULED_TASKS
    batches = _sampled(timer, inf if options.exact else most_tasks)
    return add_up(timer.uses, batches, programs, handover, device, options)


class _Timer:
    def __init__(
        self,
        dataflow: Dataflow,
        programs: Sequence[Program],
        handover: Handover,
        device: Device,
        options: Options,
        is_unordered: bool,
    ) -> None:
        self._dataflow, self._device, self._options = dataflow, device, options
        self._handover, self._is_unordered = handover, is_unordered
        self._ordered = [Ordered(program, options) for program in programs]
        self._blocks, self._rows = dataflow.sequence()
        self._stages: dict[Hashable, StageTiming] = {}
        self._schedules: dict[tuple[bytes, bytes], Schedule] = {}
        self._known_pairs: dict[tuple[bytes, bytes], Array] = {}
        self._written = np.zeros(len(dataflow.storage_bytes), bool)
        self.uses = defaultdict[StageTiming, float](float)
        # A variant is a block in one state of L2.
        self._waves: list[list[Wave]] = []
        self._events: list[list[list[StageTiming]]] = []
        self._variants = np.empty(dataflow.instances, np.int32)
        if options.exact:
            refuse_endless(programs)
        states = l2_states(dataflow, programs, device, options)
        for number, (block, program) in enumerate(zip(dataflow.blocks, programs, strict=True)):
            (met, which), ordered = states[number], self._ordered[number]
            self._variants[block.order] = len(self._waves) + which
            for carried, count in zip(met, np.bincount(which).tolist(), strict=True):
                rounds = cost_program(program, device, options, carried)
                every = list(chain.from_iterable(rounds))
                timings = [self._timed(costed) for costed, _ in every]
                self._waves.append(ordered.waves(rounds, timings, device))
                self._events.append(ordered.whole_stages(timings, device) if options.exact else [])
                for timed, one in zip(timings, every, strict=True):
                    self.uses[timed] += count * one.times
            for storage in program.written & block.lasting.keys():
                self._written[block.lasting[storage].storages] = True
        submits, each = stack_of(options).batching(dataflow)
        edges = np.unique([0, *submits, dataflow.instances])
        counts = -(-np.diff(edges) // each)
        steps, spans = ranges(np.zeros_like(counts), counts)
        self.starts = edges[spans] + steps * each
        self._ends = np.append(self.starts[1:], dataflow.instances)
        self._wave_counts = np.array([len(waves) for waves in self._waves])

    def _timed(self, costed: Costed) -> StageTiming:
        """Stages that cost the same, such as those of an unrolled loop, are timed once."""
        if self._options.exact:
            return run_stage(costed, self._device, Folding.NOTHING, record=True)
        if (key := costed.likeness()) not in self._stages:
            self._stages[key] = run_stage(costed, self._device, Folding.CORES_AND_LOOPS)
        return self._stages[key]

    def work_cycles(self) -> Array:
        """For each batch, the cycles of all its tasks together."""
        each = self._handover.scheduling + self._handover.start + self._handover.setup
        work = [
            sum(x.tasks * x.repeats * (x.cycles + each) for wave in waves for x in wave.bundles)
            for waves in self._waves
        ]
        return np.add.reduceat(np.array(work, float)[self._variants], self.starts)

    def kind(self, batch: int) -> bytes:
        """Batches of one kind have the same tasks."""
        return self._variants[self.starts[batch] : self._ends[batch]].tobytes()

    def scheduled(self, batch: int) -> tuple[Batch, float]:
        """The batch with its schedule, and the effort of scheduling it, counted in tasks."""
        own = slice(int(self.starts[batch]), int(self._ends[batch]))
        counts, variants = self._wave_counts[self._variants[own]], self._variants[own].tolist()
        blocks, rows = self._blocks[own], self._rows[own]
        if (layout := (self.kind(batch), self._layout(blocks, rows))) not in self._known_pairs:
            self._known_pairs[layout] = self._pairs(blocks, rows, np.cumsum(counts) - counts)
        pairs = self._known_pairs[layout][: 0 if self._is_unordered else None]
        key = layout[0], pairs.tobytes()
        if (schedule := self._schedules.get(key)) is not None:
            effort = max(_LEAST_EFFORT, _REPEAT_COST * len(schedule.waves))
        else:
            waves = [wave for n in variants for wave in self._waves[n]]
            schedule = Scheduler(waves, pairs.tolist(), self._device, self._handover).run()
            self._schedules[key], effort = schedule, max(_LEAST_EFFORT, len(schedule.placements))
        owners = np.repeat(np.arange(len(counts)), counts).tolist()
        events = [stages for n in variants for stages in self._events[n]]
        return Batch(own.start, owners, schedule, events=events), effort

    def _layout(self, blocks: Array, rows: Array) -> bytes:
        """Equal for batches that touch the same places, but for a shift within each storage."""
        touched = [
            (storages[own], offsets[own])
            for number in np.flatnonzero(np.bincount(blocks)).tolist()
            for own in [rows[blocks == number]]
            for storages, offsets in self._dataflow.blocks[number].lasting.values()
        ]
        if not touched:
            return b""
        storages, offsets = map(np.concatenate, zip(*touched, strict=True))
        _, firsts, which = np.unique(storages, return_index=True, return_inverse=True)
        return np.stack([firsts[which], offsets - offsets[firsts[which]]]).tobytes()

    def _pairs(self, blocks: Array, rows: Array, first_waves: Array) -> Array:
        pairs, touches = [], []
        for number in np.unique(blocks).tolist():
            own, ordered = blocks == number, self._ordered[number]
            firsts, places = first_waves[own], {}
            inner = np.array(ordered.pairs, int).reshape(-1, 2)
            pairs.append((firsts[:, None, None] + inner).reshape(-1, 2))
            for storage, (storages, offsets) in self._dataflow.blocks[number].lasting.items():
                if self._written[here := storages[rows[own]]].any():
                    places[storage] = Places(here, offsets[rows[own]])
            touches += [
                Touch(view, places[view.storage], firsts + wave, writes)
                for wave, view, writes in ordered.windows
                if view.storage in places
            ]
        if len(blocks) > 1:
            pairs.append(dependences(touches, self._dataflow.families))
        return distinct_pairs(np.concatenate(pairs))


def _spread(items: list[int]) -> list[int]:
    """In bit-reversed order, so that any prefix samples the list evenly."""
    places = sorted(
        range(len(items) - 1), key=lambda n: (-(n & -n) if n else -inf, f"{n:032b}"[::-1])
    )
    return items[-1:] + [items[n] for n in places]


def _sampled(timer: _Timer, budget: float) -> list[Batch]:
    work = timer.work_cycles()
    by_kind: dict[bytes, list[int]] = {}
    for batch in np.argsort(work, kind="stable").tolist():
        by_kind.setdefault(timer.kind(batch), []).append(batch)
    kinds = list(by_kind.values())
    # The first batch is the one that is drawn. Then come the commonest kinds, and then repeats.
    examples = sorted(_spread(list(range(len(kinds)))), key=lambda n: -len(kinds[n]).bit_length())
    repeats = _spread([batch for kind in kinds for batch in kind[1:]])
    done: dict[int, Batch] = {}
    for batch in dict.fromkeys([0, *(kinds[n][0] for n in examples), *repeats]):
        done[batch], effort = timer.scheduled(batch)
        if (budget := budget - effort) < 0 and len(done) > 2:
            break

    weights = dict.fromkeys(done, 0.0)
    known = sorted(done, key=lambda batch: work[batch])
    for kind in kinds:
        if same := [batch for batch in kind if batch in done]:
            for batch in same:
                weights[batch] += len(kind) / len(same)
        else:
            nearest = known[int(np.abs(work[known] - work[kind[0]]).argmin())]
            weights[nearest] += len(kind) * float(work[kind[0]] / work[nearest])
    return [replace(done[batch], weight=weights[batch]) for batch in sorted(done)]
