"""Mistakes that show only in the whole dataflow: data that is read or left, but never written."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Mapping
from itertools import accumulate
from types import CodeType

import numpy as np

from ascendsim.ops.ir.cells import Touch, history, unique
from ascendsim.ops.ir.dataflow import Dataflow, Places
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.rules.rule import ASIDE, TRAP
from ascendsim.pypto.garbage import reaches_an_output
from ascendsim.pypto.tracer import Tracer, read_too_soon

_LOSES_WRITES = ("rebound_output", "rebound_view", "out_of_range", "return")


def _percent(share: float) -> str:
    return "Under 1%" if share < 0.01 else "Over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _touches(dataflow: Dataflow, chosen: Array, reads: bool) -> Iterator[tuple[Node, Touch]]:
    """Of every op on the `chosen` storages."""
    for block in dataflow.blocks:
        picked = {s: np.flatnonzero(chosen[at.storages]) for s, at in block.places.items()}
        for number, node in enumerate(block.graph.nodes):
            for writes, views in ((False, node.inputs * reads), (True, node.outputs)):
                for view in views:
                    if len(rows := picked.get(view.storage, ())):
                        storages, offsets = block.places[view.storage]
                        when = block.order[rows].astype(np.int64) << 20 | number
                        yield node, Touch(view, Places(storages[rows], offsets[rows]), when, writes)


def check_reads(tracer: Tracer, dataflow: Dataflow, allocations: Array) -> None:
    declared = np.zeros(len(tracer.builder.storage_bytes), bool)
    declared[list(tracer.declared)] = True
    found = list(_touches(dataflow, declared[allocations], reads=True))
    if all(touch.writes for _, touch in found):
        return
    past = history([touch for _, touch in found], dataflow.families)
    unwritten = (past.last_before(past.writes) < 0) & ~past.writes
    shares = np.bincount(past.rows, past.cell_bytes * unwritten) / np.bincount(
        past.rows, past.cell_bytes
    )
    ends = list(accumulate(len(touch.when) for _, touch in found))
    told = []
    for (node, touch), own in zip(found, np.split(shares, ends[:-1]), strict=True):
        if not (share := float(own.max())):
            continue
        line = tracer.lines[node.source]
        name = tracer.declared[int(allocations[touch.places.storages[own.argmax()]])].name
        if name and share == 1:
            error = read_too_soon(name)
            error.line = line
            raise error
        what = f"from the temporary {name}" if name else "lies between valid parts and"
        mend = "" if name else " Use pypto.fillpad on the partial tensor first."
        message = (
            f"{_percent(share)} of what is read {what} was never written. The chip would find "
            f"garbage there.{mend}"
        )
        told.append((share, message, line))
    # A tuner's choices change no value, and the kernel as it was written has been judged.
    asks = told and not tracer.choices
    matters = reaches_an_output(tracer, dataflow, declared[allocations]) if asks else None
    for share, message, line in told:
        if matters:
            tracer.wrong("unwritten_read", f"{message} It changes the kernel's result.", line)
        else:
            # Kernels that take their lengths from data compute on padding, and drop the result.
            meant = matters is False or share < 0.01 or tracer.steered_by
            tracer.trap("unwritten_read", message, line, ASIDE if meant else TRAP)


def untouched_shares(dataflow: Dataflow, by_reads: bool = False) -> list[float]:
    """For each argument, the share that no op writes, or that none reads."""
    chosen = np.arange(len(dataflow.storage_bytes)) < dataflow.arguments
    touches = [x for _, x in _touches(dataflow, chosen, by_reads) if x.writes != by_reads]
    if not touches:
        return [1.0] * dataflow.arguments
    past = history(touches, dataflow.families)
    firsts = unique(past.firsts)
    storages = np.concatenate([touch.places.storages for touch in touches])[past.rows[firsts]]
    written = np.bincount(storages, past.cell_bytes[firsts], dataflow.arguments)
    return list(
        (1 - written / dataflow.storage_bytes[: dataflow.arguments].clip(1)).clip(0).tolist()
    )


def check_outputs(
    tracer: Tracer,
    dataflow: Dataflow,
    head: Line,
    code: CodeType | None,
    storages: Mapping[str, int],
) -> None:
    read = tracer.steered_by.union(
        *(
            unique(block.places[view.storage].storages).tolist()
            for block in dataflow.blocks
            for view in block.graph.inputs
            if block.places[view.storage].storages.min() < dataflow.arguments
        )
    )
    unwritten, told = untouched_shares(dataflow), []
    for name, storage in storages.items():
        if 0 < unwritten[storage] < 1 and storage not in read:
            # A cache is updated in part on purpose, at places that the kernel reads from data.
            rule = ASIDE if tracer.steered_by or storage in tracer.updated else TRAP
            message = f"{_percent(unwritten[storage])} of the output {name} is never written."
            told.append(("unwritten_output", f"{message} Check the loop bounds and offsets.", rule))
        elif unwritten[storage] == 1 and storage not in read and code:
            for line in _assignments(code, name):
                if line.where in tracer.computing or (storage, line.where) not in tracer.viewed:
                    message = f"{name} = ... rebinds a name and writes nothing."
                    tracer.trap("rebound_output", f"{message} Write {name}[:] = ...", line)
                    break
    explained = any(finding.code in _LOSES_WRITES for finding in tracer.findings.values())
    if (
        storages
        and not explained
        and min(unwritten) == 1
        and dataflow.storage_bytes[: dataflow.arguments].all()
    ):
        message = (
            "The kernel writes none of its arguments. Use out[:] = ..., not return, and see that "
            "its loops run."
        )
        told.append(("nothing_written", message, TRAP))
    for code_name, message, rule in told:
        finding = Finding(code_name, "warning", "advice", message, rule)
        tracer.findings[head.where, message] = head.holding(finding)


def _assignments(code: CodeType, name: str) -> Iterator[Line]:
    for step in dis.get_instructions(code):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        stores = step.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        if stores and name in names[: step.opname.count("STORE")] and step.positions:
            yield Line(code.co_filename, step.positions.lineno or code.co_firstlineno)


def check_writes(tracer: Tracer) -> None:
    for line in tracer.parallel.overlapping():
        message = (
            "Writes that are declared parallel overlap, so the chip may keep either. Give each "
            "its own part, or drop parallel=True."
        )
        tracer.wrong("parallel_overlap", message, line)
    for line in tracer.rebound.values():
        tracer.findings.pop((line.where, "rebound_view"), None)
        message = "This only rebinds a view, and nothing reads it after. To write into the viewed "
        tracer.trap("rebound_view", f"{message}tensor, use pypto.assemble.", line)
