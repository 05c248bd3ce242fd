"""How a tile in global memory falls into contiguous runs."""

from math import gcd, prod
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Region
from ascendsim.ops.ir.tensors import Indexed


class Bursts(NamedTuple):
    runs: int
    run_bytes: int
    straddling: float  # The share of runs that touch one line more than their length needs.
    padded_rows: int  # Rows that the transfer has to pad to a block, one by one.


def bursts(region: Region, device: Device, by_rows: bool = False) -> Bursts:
    view, bytes_of = region.view, region.view.dtype.bytes_of
    strides, step, picks = view.strides, view.offset, 1
    if isinstance(view, Indexed) and view.runs:  # A merge streams through its runs.
        strides = (*strides[:-1], 1)
    elif isinstance(view, Indexed):
        # An estimate: indices are taken to be random, so each pick starts a burst of its own.
        step = gcd(step, *(stride for lookup in view.lookups for stride in lookup.strides))
        if view.by_element:
            return Bursts(prod(region.shape), bytes_of(1), 0, 0)
        picks = prod(n for n, stride in zip(region.shape, strides, strict=True) if not stride)
    axes = sorted(
        (stride, extent, whole)
        for stride, extent, whole in zip(strides, region.shape, view.shape, strict=True)
        if stride
    )
    elements = picks * prod(extent for _, extent, _ in axes)
    if view.format == "NZ":  # Stored as the cube reads it, in whole aligned fractals.
        return Bursts(1, bytes_of(elements), 0, 0)
    run, line_bytes = 1, device.transfer.line_bytes
    for stride, extent, whole in axes:
        if stride != run or (by_rows and run > 1):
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
    return Bursts(elements // run, run_bytes, straddling, padded)
