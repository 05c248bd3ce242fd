"""Times a trace in which each instance is a launch of its own. Only L2 links one to the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ascendsim.configs.model import Device
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program
from ascendsim.simulator.pipes.reuse import accesses
from ascendsim.simulator.schedule.code import with_code_state
from ascendsim.simulator.schedule.l2 import l2_states
from ascendsim.simulator.schedule.ordered import Ordered
from ascendsim.simulator.schedule.timing import Batch, Timing, time_op


def time_launches(
    trace: Dataflow,
    programs: Sequence[Program],
    code_ages_bytes: Sequence[float],
    device: Device,
    options: Options,
) -> list[Timing]:
    """One for each instance. Those of one block that meet L2 in one state share theirs."""
    found = np.empty(trace.instances, object)
    states = l2_states(trace, programs, device, options) if programs else []
    for block, program, (met, which) in zip(trace.blocks, programs, states, strict=True):
        for number, carried in enumerate(met):
            shares = accesses(program, device, options, carried)
            rounds = Ordered(program, options).rounds(shares, device)
            timings: dict[Options, Timing] = {}
            for instance in block.order[which == number].tolist():
                own = with_code_state(options, code_ages_bytes[instance], device)
                if own not in timings:
                    timings[own] = time_op(program, rounds, device, own)
                found[instance] = timings[own]
    return list(found)


def in_sequence(launches: Sequence[Timing]) -> Timing:
    uses, delays, cores = Counter[Any](), Counter[Any](), Counter[str]()
    batches: list[Batch] = []
    for launch in launches:
        uses.update(launch.uses)
        delays.update(launch.delays_cycles)
        cores |= Counter(launch.cores)
        for batch in launch.batches:
            batches.append(replace(batch, first=len(batches), lead_cycles=launch.startup_cycles))
    clocks = {
        name: sum(getattr(launch, name) for launch in launches)
        for name in ("startup_cycles", "handover_cycles", "aicore_cycles", "cycles")
    }
    return Timing(uses, batches, True, cores, delays_cycles=delays, **clocks)
