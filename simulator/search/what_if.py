"""What a kernel would gain if one kind of loss were gone, where no setting removes it.

Each is simulated on a chip that does not have that cost. That is no bound: the instructions stay
as they are, and a rewrite also changes those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ascendsim.configs.loader import with_figures
from ascendsim.configs.units import size
from ascendsim.ops.ir.program import DISPATCH, SCALAR, Instruction, VectorWork
from ascendsim.ops.ir.recipes import ON_SCALAR_UNIT
from ascendsim.ops.ir.trace import Trace
from ascendsim.simulator.pipes.costs import Cost
from ascendsim.simulator.schedule.launches import Timed, time
from ascendsim.simulator.schedule.totals import Totals, totals_of
from ascendsim.simulator.search.next_step import Loss, NextStep

_LEAST_SHARE = 0.1  # Of the time on the cores, for a loss to be worth a simulation.
_PATHS = "ub_load", "ub_store", "l1_load", "l0c_store"
_NO_DISPATCH = {
    **dict.fromkeys(
        ("runtime.stitch_us", "runtime.scheduler_cycles_per_task", "runtime.dispatch_cycles"), 0
    ),
    **dict.fromkeys(("runtime.task_start_us", "runtime.task_setup_us", "runtime.completion_us"), 0),
    **dict.fromkeys(("triton.dispatch_ns", "triton.block_setup_ns"), 0),
}
_NO_SHORT_BURSTS = {
    **{f"transfer.{path}.burst_overhead_bytes": 0 for path in _PATHS},
    **{
        f"transfer.{x}": 0
        for x in (
            "padded_row_cycles",
            "misaligned_burst_bytes",
            "short_store_cycles",
            "simt_request_cycles",
        )
    },
    "transfer.request_bytes": 1,
}
_NO_SCALAR_WORK = {
    **{f"scalar.{x}": 0 for x in ("operation_ns", "gm_read_ns", "gm_write_ns")},
    "vector.scalar_element_ns": 1e-3,
    "vector.scalar_read_ns": 0,
}
_FREE_STORES = {
    "transfer.ub_store.bytes_per_cycle": 1e6, "transfer.l0c_store.bytes_per_cycle": 1e6,
    "bandwidth.l2_write_efficiency": 1.7, "bandwidth.hbm_write_cost": 1e-3,
}  # fmt: skip

Weight = Callable[[Instruction, Cost], float]


class _WhatIf(NamedTuple):
    kind: Loss
    share: float  # Of the time on the cores, roughly.
    figures: Mapping[str, float] | None  # None for tasks that do not wait for one another.
    weight: Weight  # It tells which line is most to blame.
    cause: str
    advice: str


def _by_line(own: Timed, weight: Weight) -> Counter[str]:
    found = Counter[str]()
    for stage, uses in own.whole.uses.items():
        for (instruction, cost, *_), times in stage.costed.steps():
            found[instruction.source] += weight(instruction, cost) * times * uses  # type: ignore[assignment]
    return found


def _short_bursts(instruction: Instruction, cost: Cost) -> float:
    return (cost.cycles - cost.ideal_cycles) * bool(cost.demand)


def _scalar(instruction: Instruction, cost: Cost) -> float:
    names = (
        name for work in instruction.work if isinstance(work, VectorWork) for name, _ in work.mix
    )
    return cost.cycles * (instruction.pipe == SCALAR or any(x in ON_SCALAR_UNIT for x in names))


def _what_ifs(own: Timed, totals: Totals) -> Iterator[_WhatIf]:
    timing, device, kernel = own.whole, own.device, own.trace.launches[0].kernel
    assert kernel.dataflow is not None
    flow, cycles = kernel.dataflow, timing.aicore_cycles
    pieces = "tasks" if kernel.uses else "programs"
    core_cycles = cycles * max(1, *timing.cores.values())

    def any_work(instruction: Instruction, cost: Cost) -> float:
        return cost.cycles

    yield _WhatIf(
        "dispatch", max(timing.handover_cycles, totals.busy.get(DISPATCH, 0)) / cycles,
        _NO_DISPATCH, any_work,
        f"its {pieces} are too small for their dispatch", f"give each of its {pieces} more work",
    )  # fmt: skip
    yield _WhatIf(
        "chain", totals.parts[-1] / cycles * bool(kernel.uses), None, any_work,
        "a chain of tasks leaves cores idle", "work on more independent pieces at once",
    )  # fmt: skip
    yield _WhatIf(
        "narrow", _by_line(own, _short_bursts).total() / core_cycles, _NO_SHORT_BURSTS,
        _short_bursts, "its transfers have narrow rows", "move longer runs of elements at once",
    )  # fmt: skip
    yield _WhatIf(
        "scalar", _by_line(own, _scalar).total() / core_cycles, _NO_SCALAR_WORK, _scalar,
        "the scalar unit works element by element", "write it with whole blocks and vector ops",
    )  # fmt: skip
    argument_bytes, written = flow.storage_bytes[: flow.arguments], flow.written_arguments()
    again_bytes = totals.hbm_bytes - argument_bytes.sum()
    per_cycle = device.bytes_per_cycle(device.bandwidth.hbm_peak_gb_s)
    yield _WhatIf(
        "reread", again_bytes / per_cycle / cycles, {"memory.l2_bytes": 1 << 40},
        lambda instruction, cost: cost.hbm_bytes * bool(cost.read_bytes),
        f"{size(max(0, round(again_bytes)))} come from HBM again, as L2 no longer holds them",
        "order the work so that it reuses its data sooner",
    )  # fmt: skip
    spilt_bytes = totals.write_bytes - sum(argument_bytes[n] for n in written)
    storing = max(totals.busy["MTE3"], totals.busy["FIXP"]) / cycles
    yield _WhatIf(
        "spill", storing * spilt_bytes / max(1, totals.write_bytes) * bool(kernel.uses),
        _FREE_STORES, lambda instruction, cost: cost.write_bytes,
        f"{size(max(0, round(spilt_bytes)))} of intermediate results spill to global memory",
        "keep them on the core, with tiles that agree from op to op",
    )  # fmt: skip


def _time_us(own: Timed, figures: Mapping[str, float] | None) -> float:
    """With the programs that it has, so that only the costs differ."""
    kernel = own.trace.launches[0].kernel
    changed = replace(kernel, is_unordered=figures is None)
    device = with_figures(own.device, figures or {}, "a what-if")
    (timing,) = time(Trace.of(changed), {changed: own.programs[kernel]}, device)
    return timing.cycles / device.clock_mhz


def losses(own: Timed, told: Collection[Loss | None]) -> Iterator[NextStep]:
    """For the kinds of loss that are large, and not among those that were `told` already."""
    lines = own.trace.launches[0].kernel.lines
    for x in _what_ifs(own, totals_of(own.whole, own.device)):
        if x.share > _LEAST_SHARE and x.kind not in told:
            blamed = (source for source, _ in _by_line(own, x.weight).most_common())
            where = next((lines[source].where for source in blamed if source in lines), "")
            yield NextStep(
                x.advice, _time_us(own, x.figures), where, x.cause, x.kind, is_bound=True
            )
