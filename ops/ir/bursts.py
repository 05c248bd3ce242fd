"""How a tile in global memory falls into contiguous runs."""

from math import gcd, prod
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Region
from ascendsim.ops.ir.tensors import Indexed, Shape, View, ceil_div


class Bursts(NamedTuple):
    runs: int
    run_bytes: int
    straddling: float  # The share of runs that touch one line more than their length needs.
    padded_rows: int  # Rows that the transfer has to pad to a block, one by one.
    by_threads: bool = False  # Each run is one request of a warp in SIMT mode.
    transfers: int = 1  # The copy engine follows no index, so each pick is a transfer of its own.


def _by_element(view: Indexed, shape: Shape, device: Device, stored: bool) -> Bursts:
    """Threads of one warp that pick from the same few requests' worth of the table share them."""
    transfer, size_bytes = device.transfer, view.dtype.bytes_of(1)
    if stored or not transfer.simt_request_cycles:
        return Bursts(prod(shape), size_bytes, 0, 0)
    (lookup,), per_request = view.lookups, max(1, transfer.request_bytes // size_bytes)
    if lookup.strides[-1] == 1:  # Along a row, the picks fall anywhere in it.
        choices = ceil_div(prod(lookup.shape), per_request)
    else:  # Neighbouring threads have neighbouring columns, each in a row of its choice.
        choices = prod(lookup.shape)
    threads = min(transfer.warp_threads, shape[-1], per_request if view.strides[-1] else shape[-1])
    requests = choices * (1 - (1 - 1 / choices) ** threads)  # How many differ, on average.
    return Bursts(max(1, round(prod(shape) * requests / threads)), size_bytes, 0, 0, True)


def bursts(region: Region, device: Device, by_rows: bool = False, from_ub: bool = False) -> Bursts:
    """A run stored `from_ub` must be contiguous there too, where outer axes keep their order."""
    view, bytes_of = region.view, region.view.dtype.bytes_of
    strides, step, picks = view.strides, view.offset, 1
    if isinstance(view, Indexed) and view.runs:  # A merge streams through its runs.
        strides = (*strides[:-1], 1)
    elif isinstance(view, Indexed):
        # An estimate: indices are taken to be random, so each pick starts a burst of its own.
        step = gcd(step, *(stride for lookup in view.lookups for stride in lookup.strides))
        if view.by_element:
            return _by_element(view, region.shape, device, from_ub)
        picks = prod(n for n, stride in zip(region.shape, strides, strict=True) if not stride)
    inner_first = [x for x in zip(strides, region.shape, view.shape, strict=True) if x[0]][::-1]
    axes = sorted(inner_first)
    if from_ub:
        axes[1:] = [axis for axis in inner_first if axis != axes[0]]
    elements = picks * prod(extent for _, extent, _ in axes)
    if view.format == "NZ":  # Stored as the cube reads it, in whole aligned fractals.
        return Bursts(1, bytes_of(elements), 0, 0)
    run, line_bytes, ended = 1, device.transfer.line_bytes, False
    for stride, extent, whole in axes:
        if ended or stride != run or (by_rows and run > 1):
            ended |= from_ub and extent > 1
            step = gcd(step, stride)
            continue
        run *= extent
        if extent < whole:
            step = gcd(step, run)
    run_bytes, alignment = bytes_of(run), gcd(bytes_of(step), line_bytes)
    # Runs start at multiples of `alignment` within a line, each as often as any other.
    slack = -run_bytes % line_bytes
    straddling = 1 - (slack // alignment + 1) * alignment / line_bytes
    row = axes[0][1] if axes and axes[0][0] == 1 else 1
    padded = elements // row if bytes_of(row) % device.memory.block_bytes else 0
    return Bursts(elements // run, run_bytes, straddling, padded, transfers=picks)


def has_odd_rows(region: Region, device: Device) -> bool:
    """Whether its rows end inside a request. The conversion to NZ then takes them one by one."""
    pairs = zip(region.view.strides, region.view.shape, strict=True)
    columns = max((extent for stride, extent in pairs if stride == 1), default=0)
    row_bytes, request_bytes = region.view.dtype.bytes_of(columns), device.transfer.request_bytes
    return row_bytes > request_bytes and row_bytes % request_bytes > 0


def held_bytes(view: View, device: Device) -> int:
    """What it takes of L2, which holds whole requests however little of each is wanted."""
    if isinstance(view, Indexed) or view.format == "NZ":
        return view.size_bytes
    run, request_bytes = 1, device.transfer.request_bytes
    for stride, extent in sorted(zip(view.strides, view.shape, strict=True)):
        if stride == run:
            run *= extent
        elif stride:
            run_bytes, pitch_bytes = view.dtype.bytes_of(run), view.dtype.bytes_of(stride)
            return view.size_bytes * max(run_bytes, min(request_bytes, pitch_bytes)) // run_bytes
    return view.size_bytes
