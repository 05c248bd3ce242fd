"""A profile's rows of collectives as workloads.

The profiler gives HCCL's rows no shapes. What each sent is in communication.json, beside the table.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ascendsim.configs.errors import InputError, excerpt, need
from ascendsim.configs.files import read_text
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import Spec, spec
from ascendsim.simulator.measured.formats import shape_cell, stored_tensors
from ascendsim.simulator.measured.table import MAX_TABLE_BYTES
from ascendsim.simulator.measured.workload import Assumption, Workload

SIZES_FILE = "communication.json"
_OPS = {
    "hcomallreduce": "all_reduce", "hcomallgather": "all_gather", "hcomalltoall": "all_to_all",
    "hcomreducescatter": "reduce_scatter", "hcombroadcast": "broadcast", "hcomsend": "send",
    "hcomreceive": "receive", "moedistributedispatch": "moe_dispatch",
    "moedistributecombine": "moe_combine",
}  # fmt: skip
_TRANSPORTS = "SDMA", "RDMA"  # The file's SDMA is the sum of its HCCS, PCIE and SIO.
_MOST_MB = 1e6
_BLOCK_ELEMENTS = 16
_IN_A_MODEL = Options(cache="in-model", force=True)

Cells = Mapping[str, str]


def collective_of(op_type: str) -> str | None:
    return _OPS.get(re.sub(r"[^a-z\d]|v\d$", "", op_type.lower()))


def sent_bytes_beside(table: Path) -> dict[str, int]:
    """By the name of each row, what crossed this die's links."""
    if not (path := table.with_name(SIZES_FILE)).is_file():
        return {}
    text, found = read_text(path, MAX_TABLE_BYTES), {}
    try:
        groups = (group for step in json.loads(text).values() for group in step.values())
        for name, entry in (x for group in groups for x in group.items() if "hcom" in x[0]):
            links = entry["Communication Bandwidth Info"]
            sent_mb = sum(links[x]["Transit Size(MB)"] for x in _TRANSPORTS if x in links)
            if not 0 <= sent_mb < _MOST_MB:
                raise ValueError
            found[name.partition("@")[0]] = round(sent_mb * 1e6)
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
        raise InputError(
            f"{path} is not as torch_npu's profiler writes it. Export it again, or move it away "
            "to replay the table without the sizes of its collectives."
        ) from None
    return found


def expert_dies_of(rows: Iterable[Cells]) -> dict[str, int]:
    """The attribute `expert_dies`, if the profile's dispatches agree on it."""
    found = set[int]()
    for cells in (x for x in rows if collective_of(x["type"]) == "moe_dispatch"):
        with suppress(InputError):
            match shape_cell(cells.get("outputshapes", "")):
                # It counts the rows of each of its own experts, and again by the die they are from.
                case [_, _, _, (own,), (by_die,), *_] if own and by_die and not by_die % own:
                    found.add(by_die // own)
    return {"expert_dies": found.pop()} if len(found) == 1 else {}


def collective_workload(cells: Cells, attributes: Mapping[str, Any]) -> Workload:
    """`cells` are a row's, with `sentbytes` from the file of sizes."""
    if (op := collective_of(cells["type"])) is None:
        raise InputError(f"the collective {excerpt(cells['type'])} is not modelled")
    inputs = [x and x.logical for x in stored_tensors(cells, "input")]
    if op.startswith("moe_"):
        return _routed(op, cells, inputs, attributes)
    if not inputs[0] and not (sent_bytes := int(cells["sentbytes"] or 0)):
        raise InputError(f"neither its row nor a {SIZES_FILE} beside the table states its size")
    dies, stated = (2, ()) if op in ("send", "receive") else _dies(attributes)
    aiv = attributes.get("aiv", False)
    runner = f"it runs {'on' if aiv else 'without'} the vector cores"
    stated += (Assumption("aiv", runner, "aiv" in attributes),)
    x = inputs[0] or _input_that_sends(op, sent_bytes, dies)
    return Workload(op, (x,), (("dies", dies), ("aiv", aiv)), _IN_A_MODEL, assumptions=stated)


def _dies(attributes: Mapping[str, Any]) -> tuple[int, tuple[Assumption, ...]]:
    need("dies" in attributes, "the profile does not say how many dies. Give --assume dies=N")
    need((dies := attributes["dies"]) > 1, "it sent something, so dies is 2 or more")
    return dies, (Assumption("dies", f"it joins {dies:,} neighbouring dies", True),)


def _input_that_sends(op: str, sent_bytes: int, dies: int) -> Spec:
    """Each step sends a share to every peer. A rounded size says nothing of alignment."""
    need(op != "broadcast", "what one die sends in a broadcast does not tell its size")
    share_bytes = sent_bytes / len(find_op(op).collective.steps) / (dies - 1)
    share = max(1, round(share_bytes / 2 / _BLOCK_ELEMENTS)) * _BLOCK_ELEMENTS
    return spec(share if op in ("all_gather", "send", "receive") else share * dies, "bf16")


def _routed(
    op: str, cells: Cells, inputs: list[Spec | None], attributes: Mapping[str, Any]
) -> Workload:
    outputs = [x and x.logical for x in stored_tensors(cells, "output")]
    match op, inputs, outputs:
        case "moe_dispatch", [Spec() as x, Spec() as chosen, *_], [Spec() as sent, *_]:
            operands: tuple[Spec, ...] = spec(x.shape, sent.dtype), chosen  # It may quantise.
        case "moe_combine", [Spec() as x, Spec() as chosen, *_], _:
            operands = x, chosen, spec(chosen.shape, "fp32")
        case _:
            raise InputError("the profile records no shapes for it")
    known = attributes.get("expert_dies")
    dies, stated = (known, ()) if known else _dies(attributes)
    stated += (Assumption("", "the tokens go to all dies alike"),)
    # How many experts a die has does not change what it sends.
    keywords = ("dies", dies), ("experts", dies)
    return Workload(op, operands, keywords, _IN_A_MODEL, assumptions=stated)
