"""Which kernels a row launches on a device, by the tables of that device's library."""

from __future__ import annotations

from dataclasses import replace
from math import log2, prod

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device, Library
from ascendsim.ops.ir.tensors import Spec
from ascendsim.ops.stacks.library.ai_cpu import CpuWork
from ascendsim.simulator.measured.workload import Workload
from ascendsim.torch.copies import Held, Route, Work, sifting, without_repeats
from ascendsim.torch.signatures import COLLECTIVE, FP64, Operand, Signature

# These have no kernel of their own, but whichever steps their views and dtypes need.
COPY = "Copy"  # It is what was called, so its last step takes the call's name.
STAGING = "Staging"  # It serves another kernel of the call.
_SORTS = ("Sort", "TopK")
_SCANS = ("cumsum", "cumprod")
_PICKS = ("Index", "GatherV2", "GatherElements")  # They touch only part of their first input.
_PUTS = ("IndexPut", "IndexAdd", "ScatterElements")
_BY_INDICES = ("Index", "IndexPut")  # Their first input is [outer, indexed, run].


def route_of(row: Signature, device: Device) -> Route:
    route = Route(len(row.inputs) + len(row.outputs), device.transfer.request_bytes)
    library = device.library
    if row.type in (COPY, STAGING):
        _copy(route, row)
        return route
    reason = "" if row.type == COLLECTIVE else _off_the_cores(row, library)
    work: Work = _cpu_work(row, reason) if reason else row.workload
    if isinstance(work, str):  # What stands for it moves its operands once, however they lie.
        held = [x and Held(n, x.spec) for n, x in enumerate(row.inputs + row.outputs)]
        route.run(work, held[: len(row.inputs)], list(filter(None, held[len(row.inputs) :])))
        return route
    if isinstance(work, Workload) and (strided := _reading_views(row, work, device)):
        work, inputs = strided, [x and Held(n, x.spec) for n, x in enumerate(row.inputs)]
    else:
        inputs = [x and _dense(route, n, x) for n, x in enumerate(row.inputs)]
    if not reason and _has_short_runs(row, library):
        results = _with_indexed_axes_first(route, row, inputs)
    elif not reason and (layouts := _formats(row, library)):
        results = _in_formats(route, row, work, inputs, layouts, device)
    else:
        results = [route.temporary(x.spec) for x in row.outputs]
        route.run(work, inputs, results)
    for slot, (x, output) in enumerate(zip(results, row.outputs, strict=True), len(row.inputs)):
        route.store(x, slot, output.window)
    return route


def _dense(route: Route, slot: int, x: Operand) -> Held:
    return Held(route.contiguous(slot, x.window).slot if x.window else slot, x.spec)


def _copy(route: Route, row: Signature) -> None:
    """As aclnnInplaceCopy: it makes the source dense, casts it, stretches it and stores it."""
    source, target = row.operands
    x = _dense(route, 0, source)
    if source.foreign_dtype == target.foreign_dtype or row.foreign_dtype != FP64:
        x = route.cast(x, target.spec.dtype)
    else:
        result = Spec(x.spec.shape, target.spec.dtype)
        sizes = result.elements, result.elements, x.spec.size_bytes, result.size_bytes
        x = route.add("Cast", CpuWork("Cast", FP64, *sizes), x.slot, result)
    route.store(route.stretched(x, target.spec.shape), 1, target.window)
    if row.type == COPY:
        route.steps[-1] = route.steps[-1]._replace(name="")


def _off_the_cores(row: Signature, library: Library) -> str:
    """What sends it to the AI CPU, if anything does."""
    if row.foreign_dtype:
        has_cpu_kernel = row.type in library.core_dtypes or not row.is_product
        return FP64 if row.foreign_dtype == FP64 and has_cpu_kernel else ""
    indexing = library.indexing
    if row.type in _BY_INDICES and row.attributes["axes_apart"] and indexing.axes == "adjacent":
        return "indexed axes that are not adjacent"
    dtype = row.operands[-1 if row.type == "where" else 0].spec.dtype
    taken = library.core_dtypes.get(row.type)
    if taken is None or dtype in taken.split() or dtype is DType.BOOL or dtype.is_low_precision:
        return ""
    if row.type == "IndexPut":
        _, indices, run = row.operands[1].spec.shape
        if indices <= indexing.small_put_indices and run <= indexing.small_put_run_elements:
            return ""
    return dtype


def _cpu_work(row: Signature, reason: str) -> CpuWork:
    reads, writes = [x.spec for x in row.inputs if x], [x.spec for x in row.outputs]
    if row.type in _PICKS:
        reads[0] = writes[0]
    elif row.type in _PUTS:
        writes = [max(reads := reads[1:], key=lambda x: x.elements)]
    steps = rows = max(x.elements for x in reads + writes)
    depth = 1.0
    if row.type in _SORTS + _SCANS:  # Each row is one thread's.
        length = (reads[0].shape or (1,))[row.attributes["dim"]]
        rows //= length
        if row.type in _SORTS:
            depth = max(depth, log2(row.attributes.get("k", length)))
    elif row.type == "TriangularSolve":  # Each unknown takes half a row of its matrix.
        depth, rows = reads[0].shape[-1] / 2, prod(reads[0].shape[:-2])
    moved_bytes = (sum(x.size_bytes for x in side) for side in (reads, writes))
    return CpuWork(row.type, reason, steps * depth, rows, *moved_bytes)


def _reading_views(row: Signature, dense: Workload, device: Device) -> Workload | None:
    """Its kernel on the inputs where they lie, if it can read them so."""
    windows = {n: x.window for n, x in enumerate(row.inputs) if x and x.window}
    rank = device.library.strided_ranks.get(row.type, 0)
    if not windows or any(len(x.shape) > rank for x in windows.values()):
        return None
    if any(sifting(x, device.transfer.request_bytes) for x in windows.values()):
        return None  # Our transfers would pay a request for each element, which is further off.
    work: Workload | str | None = dense
    if any(without_repeats(x) != x for x in windows.values()):  # They broadcast, as small ones do.
        if "dim" in row.attributes:
            return None
        windows = {n: without_repeats(x) for n, x in windows.items()}
        inputs = (
            Operand(Spec(windows[n].shape, windows[n].dtype)) if n in windows else x
            for n, x in enumerate(row.inputs)
        )
        work = replace(row, inputs=tuple(inputs)).workload
    for place, window in windows.items():
        work = work.reading(place, window) if isinstance(work, Workload) else None
    return work if isinstance(work, Workload) else None


def _has_short_runs(row: Signature, library: Library) -> bool:
    if row.type not in _BY_INDICES:
        return False
    (outer, _, run), limits = row.operands[0].spec.shape, library.indexing
    least = (
        limits.least_picked_run_elements if row.type == "Index" else limits.least_put_run_elements
    )
    return outer > 1 and run < least


def _with_indexed_axes_first(route: Route, row: Signature, inputs: list[Held | None]) -> list[Held]:
    def as_rows(x: Spec) -> Spec:
        outer, indexed, run = x.shape
        return Spec((1, indexed, outer * run), x.dtype)

    for place, x in enumerate(inputs):
        if x and len(x.spec.shape) == 3:  # The table and the values, and not the indices.
            inputs[place] = Held(route.transposed(x, (1, 0, 2)).slot, as_rows(x.spec))
    (outer, indexed, run), dtype = (y := row.outputs[0].spec).shape, y.dtype
    operands = tuple(x and Operand(x.spec) for x in inputs)
    turned = replace(row, inputs=operands, outputs=(Operand(as_rows(y)),))
    table = inputs[0] if row.type == "IndexPut" else None  # A put changes its table in place.
    result = Held((table or route.temporary(y)).slot, Spec((indexed, outer, run), dtype))
    route.run(turned.workload, inputs, [result])
    return [route.transposed(result, (1, 0, 2))]


def _formats(row: Signature, library: Library) -> list[str]:
    return [] if row.attributes.get("as_matmul") else library.formats.get(row.type, "").split()


def _in_formats(
    route: Route, row: Signature, work: Work, inputs: list[Held | None], layouts: list[str],
    device: Device,
) -> list[Held]:  # fmt: skip
    (output,) = row.outputs
    block = device.memory.block_bytes // output.spec.dtype.size_bytes
    for place, (x, layout) in enumerate(zip(inputs, layouts[:-1], strict=False)):
        if x and len(x.spec.shape) > 1:
            inputs[place] = route.reformatted(x, layout, block, packs=True)
    result = route.temporary(output.spec)
    route.run(work, inputs, [result])
    return [route.reformatted(result, layouts[-1], block, packs=False)]
