"""Why a change gains, read from what differs between the two runs."""

from __future__ import annotations

from ascendsim.configs.units import size
from ascendsim.ops.ir.program import DISPATCH, SCALAR
from ascendsim.reports.summary.records import Run
from ascendsim.simulator.search.next_step import Loss

_CLEARLY_LESS = 0.8
_TRANSFERS = "MTE2", "MTE3", "FIXP", "AIV_MTE2"


def _pieces(run: Run) -> tuple[int, str]:
    tasks = sum((run.cores.tasks or {}).values())
    is_triton = run.options.get("runtime") == "triton"
    return tasks or run.cores.tiles, "programs" if is_triton else "tasks"


def cause_of(own: Run, better: Run) -> tuple[Loss, str]:
    saved_us = {key: us - getattr(better.breakdown, key) for key, us in vars(own.breakdown).items()}
    part, (count, pieces) = max(saved_us, key=saved_us.__getitem__), _pieces(own)
    before, after = own.traffic, better.traffic
    if part == "launch_us" or (own.bound == DISPATCH != better.bound):
        return "dispatch", f"its {count:,} {pieces} are too small for their dispatch"
    if part == "uneven_cores_us":
        if _pieces(better)[0] > count:
            return "idle", f"its {count:,} {pieces} do not keep all cores busy"
        if pieces == "tasks":
            return "chain", "a chain of tasks leaves cores idle"
        return "idle", f"its {count:,} {pieces} are not shared evenly among the cores"
    if after.hbm_bytes < _CLEARLY_LESS * before.hbm_bytes:
        return "reread", f"{size(before.hbm_bytes - after.hbm_bytes)} come from HBM again"
    if after.gm_write_bytes < _CLEARLY_LESS * before.gm_write_bytes:
        spilt = size(before.gm_write_bytes - after.gm_write_bytes)
        return "spill", f"{spilt} of intermediate results spill to global memory"
    if after.gm_read_bytes < _CLEARLY_LESS * before.gm_read_bytes:
        return (
            "reload",
            f"small tiles load {size(before.gm_read_bytes - after.gm_read_bytes)} again",
        )
    if own.bound == SCALAR:
        return "scalar", "the scalar unit's work sets the pace"
    if part == "padding_us" and own.bound in _TRANSFERS:
        return "narrow", "its transfers have narrow rows"
    if part in ("padding_us", "ideal_us"):
        return "short", "its instructions are too short for what starting them costs"
    return "overlap", "its pipes wait for memory or for one another"
