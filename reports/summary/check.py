"""What was asked, and a judgement on it as a Check."""

from __future__ import annotations

from itertools import accumulate

from ascendsim.configs.model import Device
from ascendsim.ops.ir.binding import OPTION_NAMES
from ascendsim.ops.ir.compile_cost import CompileCost
from ascendsim.ops.ir.options import CubeTile, Options, Tile
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.ops.rules.vector_tile import total_bytes
from ascendsim.reports.summary.records import BufferUse, Check, MemoryUse, PlainTile, Request


def plain_tile(tile: Tile | None) -> PlainTile | None:
    return tuple(tile) if isinstance(tile, CubeTile) else tile


def request_of(trace: Trace, device: Device) -> Request:
    """For one op it shows the options that its stack has added, so that it can be run again."""
    kernel = trace.alone
    options = kernel.options if kernel else trace.options
    values = {name: getattr(options, name) for name in OPTION_NAMES}
    changed = {name: x for name, x in values.items() if x != getattr(Options(), name)}
    return Request(
        op=trace.name, call=trace.call, device=device.name, product=device.product,
        options=changed | ({"fused": True} if trace.fuses else {}),
        tile=plain_tile(kernel.tile) if kernel else None,
    )  # fmt: skip


def check_of(trace: Trace, judgement: Judgement, device: Device, cost: CompileCost | None) -> Check:
    memory = {}
    for name, (capacity_bytes, terms) in judgement.footprint.items():
        starts = accumulate((term.size_bytes for term in terms), initial=0)
        pairs = zip(terms, starts, strict=False)
        buffers = tuple(BufferUse(term.name, term.size_bytes, (start,)) for term, start in pairs)
        memory[name] = MemoryUse(total_bytes(terms), capacity_bytes, buffers)
    return Check(
        **vars(request_of(trace, device)),
        ok=judgement.ok,
        compiles=judgement.compiles,
        findings=judgement.findings,
        suggestion=plain_tile(judgement.suggestion),
        memory=memory,
        notes=judgement.notes,
        of_kernel=not (trace.alone and trace.alone.is_an_op),
        compiler=judgement.compiler,
        beyond_compiler=judgement.beyond_compiler,
        compile_cost=cost if judgement.ok else None,
    )
