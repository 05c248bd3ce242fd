"""One row of msprof's op_summary or torch_npu's kernel_details, as a workload.

Profiles record no attributes. They are inferred from shapes, given by the user, or assumed and
then stated, and never taken from a time.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.form import COMPILED
from ascendsim.simulator.measured.formats import shape_cell, stored_tensors
from ascendsim.simulator.measured.library.experts import GATINGS, PERMUTES
from ascendsim.simulator.measured.library.table import TAKE_IMAGES, rule_of, workload_of
from ascendsim.simulator.measured.workload import Workload

__all__ = [
    "COLLECTIVES",
    "PROFILE_AGAIN",
    "off_core",
    "profiled_workload",
    "routing_of",
    "shape_cell",
    "was_compiled",
]

PROFILE_AGAIN = (
    "Profile again with record_shapes=True and profiler_level=ProfilerLevel.Level1 in torch_npu, "
    "or with msprof --task-time=l1."
)
COLLECTIVES = "collectives"
# Fused with an exchange between chips, so their time is mostly a wait for the others.
_COLLECTIVE_TYPES = re.compile(
    r"hcom|hccl|moedistribute|.*(allreduce|allgather|reducescatter|alltoall)"
)

# These have their axes and bounds built in, so the library holds no general kernel of them.
_ONLY_COMPILED = ("reducesumd", "reducemeand", "stridedsliced", "transposed", "sliced")

Cells = Mapping[str, str]


def off_core(cells: Cells) -> str:
    """What a row's time is spent on, if not the AI cores."""
    engine, kernel_type = cells["engine"].upper(), cells["type"].lower()
    if engine in ("HCCL", "COMMUNICATION") or _COLLECTIVE_TYPES.match(kernel_type):
        return COLLECTIVES
    if "CPU" in engine:
        return "AI CPU"
    if engine:
        return "" if re.match(r"AI_?(VECTOR_?)?CORE|MIX|AI[CV]$", engine) else "other engines"
    return "other engines" if kernel_type.startswith("dsa") else ""


def moved_bytes(cells: Cells) -> int:
    """Of a row's operands and results, as far as it records them."""
    with suppress(InputError):
        stored = (x for side in ("input", "output") for x in stored_tensors(cells, side))
        return sum(x.logical.size_bytes for x in stored if x)
    return 0


def routing_of(rows: Iterable[Cells]) -> dict[str, Any]:
    """The attribute `routing`, if the shapes of a profile's MoE kernels agree on one."""
    experts, buffers = set[int](), set[tuple[int, int]]()
    for cells in rows:
        with suppress(InputError):
            rule = rule_of(cells["type"])
            if rule in GATINGS.values():
                experts.update(shape_cell(cells.get("inputshapes", ""))[0][-1:])
            elif rule in PERMUTES.values():
                match shape_cell(cells.get("outputshapes", "")):
                    case [_, order, experts_of_rows] if order == experts_of_rows:
                        pass  # The first version counts nothing.
                    case [(buffer_rows, _), _, (local,), *_] if local:  # A count for each expert.
                        buffers.add((buffer_rows, local))
    if len(experts) != 1 or len({local for _, local in buffers}) != 1:
        return {}
    return {"routing": (frozenset(n for n, _ in buffers), min(buffers)[1], *experts)}


def was_compiled(names: Iterable[str], rows: Collection[Cells]) -> bool:
    """Whether a profile without the column `OP State` is of kernels compiled for their shapes."""
    if any("opstate" in cells for cells in rows) or any(x.startswith("aclnn") for x in names):
        return False
    return any(cells["type"].lower() in _ONLY_COMPILED for cells in rows)


def profiled_workload(
    cells: Cells, attributes: Mapping[str, Any] = MappingProxyType({})
) -> Workload:
    """`cells` hold `type`, `engine`, `blocks`, and the profile's own shape and dtype columns."""
    if place := off_core(cells):
        engine = cells["engine"].upper()
        on_cores = not engine or engine.startswith(("MIX", "AI_VECTOR", "AI_CORE"))
        raise InputError(
            f"{excerpt(cells['type'])} counts among the {place}"
            if on_cores
            else f"it runs on {excerpt(engine)}, not on the AI cores"
        )
    if not cells["type"]:
        raise InputError(f"the profile records no type or shapes for it. {PROFILE_AGAIN}")
    rule = rule_of(cells["type"])  # An unknown op is the better reason, whatever its operands.
    inputs, outputs = (stored_tensors(cells, x, rule in TAKE_IMAGES) for x in ("input", "output"))
    if not any(inputs) and not any(outputs):
        if rule is rule_of("MemSet"):
            raise InputError("the profiler does not record how much a MemSet clears")
        raise InputError(f"the profile records no shapes for it. {PROFILE_AGAIN}")
    recorded: dict[str, Any] = {"hf32": cells.get("hf32eligible", "").upper() in ("YES", "TRUE")}
    for first, is_result in ((inputs[0], False), (outputs[0], True)):
        if first and first.layout:
            recorded["packed"] = first.layout, first.block, is_result
    workload = workload_of(
        cells["type"],
        [x.logical if x else None for x in inputs],
        [x.logical for x in outputs if x],
        {**recorded, **attributes},
    )
    blocks = re.fullmatch(r"(\d{1,6})([.,]0*)?", cells["blocks"])
    cores = (blocks and int(blocks[1])) or None
    form = COMPILED if cells.get("opstate", "").lower() == "static" else None
    return replace(workload, options=replace(workload.options, cores=cores, form=form))
