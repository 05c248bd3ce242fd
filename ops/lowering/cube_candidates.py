"""Cube tiles worth trying, most promising first."""

from __future__ import annotations

from math import prod

from ascendsim.configs.model import Device
from ascendsim.ops.ir.cube import ACCUMULATOR_BYTES, SCALE_BYTES, fractal
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.tensors import View, ceil_div, round_up
from ascendsim.ops.lowering.cube_layout import Product

MIN_PANELS = 4  # With fewer, the first load has nothing to hide behind.


def with_depth(product: Product, m: int, n: int, device: Device, slots: int = 2) -> CubeTile | None:
    """The block m x n with the deepest k tiles that leave room for `slots` of each buffer."""
    memory, bits, unit = device.memory, product.dtype.bits, fractal(product.dtype, device)
    tables = (
        (product.bias is not None) * ACCUMULATOR_BYTES,
        isinstance(product.scale, View) * SCALE_BYTES,
    )
    if n * tables[0] > memory.bias_table_bytes or n * tables[1] > memory.scale_table_bytes:
        return None
    in_l0 = 8 * min(memory.l0a_bytes // m, memory.l0b_bytes // n) // (slots * bits)
    in_l1 = 8 * (memory.l1_bytes // slots - n * sum(tables)) // ((m + n) * bits)
    if min(in_l0, in_l1) < unit or m * n * ACCUMULATOR_BYTES > memory.l0c_bytes:
        return None
    line = max(unit, 8 * device.transfer.line_bytes // bits)
    whole = round_up(product.space[0], unit)
    panel = min(in_l1, whole, round_up(ceil_div(whole, MIN_PANELS), line))
    if panel == whole <= in_l0:
        return CubeTile((m, m), (whole, whole), (n, n))
    # Powers of two keep every burst of a row-major operand on whole lines.
    k = unit << (min(in_l0, panel) // unit).bit_length() - 1
    step = max(k, line) if panel >= line else k
    panel = (
        round_up(panel, k)
        if panel == whole and round_up(panel, k) <= in_l1
        else panel // step * step
    )
    return CubeTile((m, m), (k, panel), (n, n))


def _extents(length: int, unit: int, most: int) -> list[int]:
    """Powers of two, and the even cuts into as many pieces as each of those makes."""
    found, extent = set[int](), unit
    while extent <= most:
        found.add(min(extent, round_up(length, unit)))
        found.add(round_up(ceil_div(length, ceil_div(length, extent)), unit))
        extent *= 2
    return sorted(found)


def blocks(product: Product, cores: int, device: Device) -> list[tuple[int, int]]:
    """Block shapes, including those whose count is just under a whole number of waves."""
    _, *batch, rows, columns = product.space
    unit = fractal(product.dtype, device)
    most = device.memory.l0c_bytes // (ACCUMULATOR_BYTES * unit)
    found = {(m, n) for m in _extents(rows, unit, most) for n in _extents(columns, unit, most)}
    for m, n in list(found):
        down, across = ceil_div(rows, m), ceil_div(columns, n)
        slots = round_up(prod(batch) * down * across, cores) // prod(batch)
        found.add((m, round_up(ceil_div(columns, slots // down), unit)))
        found.add((round_up(ceil_div(rows, slots // across), unit), n))
    room = device.memory.l0c_bytes // ACCUMULATOR_BYTES
    return sorted((m, n) for m, n in found if m * n <= room)


def promise(product: Product, m: int, n: int, cores: int, device: Device) -> float:
    """A rough count of cycles that only orders the blocks; simulation decides between them."""
    k, *batch, rows, columns = product.space
    size, transfer, cube = product.dtype.bits / 8, device.transfer, device.cube
    count = prod(batch) * ceil_div(rows, m) * ceil_div(columns, n)
    busy = min(cores, count)
    shared = device.bytes_per_cycle(
        device.bandwidth.l2_peak_gb_s * device.bandwidth.l2_read_efficiency
    )
    port = transfer.nd_to_nz_bytes_per_cycle or transfer.l1_load.bytes_per_cycle
    rate = min(port, shared / (busy * transfer.l1_load.l2_cost))
    loaded = 0.0
    for view, extent, length, axis in ((product.a, m, rows, -2), (product.b, n, columns, -1)):
        run = extent * size
        narrow = view.strides[axis] == 1 and view.format == "ND" and extent < length
        straddles = narrow and run % transfer.line_bytes and transfer.line_bytes % run
        extra = max(0, transfer.request_bytes - run) + transfer.l1_load.burst_overhead_bytes
        extra += bool(straddles) * transfer.misaligned_burst_bytes / 2
        loaded += k * (min(extent, length) * size + narrow * extra)
    cold = (product.a.size_bytes + product.b.size_bytes) / count
    load = loaded / rate + cold / device.bytes_per_cycle(transfer.cube_core_hbm_gb_s) / 2
    multiply = k * max(
        m * n / cube.rate(product.rate),
        size * (m / cube.l0a_bytes_per_cycle + n / cube.l0b_bytes_per_cycle),
    )
    store = m * n * product.c.dtype.size_bytes / transfer.l0c_store.bytes_per_cycle
    exposed = 2 * m * n * ACCUMULATOR_BYTES > device.memory.l0c_bytes
    each = max(load, multiply + exposed * store, store) + 0.15 * min(load, multiply)
    launch = device.cycles(1e3 * device.launch.per_core_us) * busy
    return ceil_div(count, cores) * each + store + launch


def cube_candidates(product: Product, cores: int, device: Device, count: int) -> list[CubeTile]:
    ranked = sorted(
        blocks(product, cores, device),
        key=lambda block: promise(product, block[0], block[1], cores, device),
    )
    found: list[CubeTile] = []
    for slots in (2, 1):
        for m, n in ranked:
            if len(found) < count and (tile := with_depth(product, m, n, device, slots)):
                found.append(tile)
        if found:
            return found
    unit = (fractal(product.dtype, device),) * 2
    return [CubeTile(unit, unit, unit)]
