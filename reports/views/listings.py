"""The lists of devices and of ops."""

from __future__ import annotations

from typing import Any

from ascendsim.configs.loader import chip_names, load_device, products
from ascendsim.configs.model import Device
from ascendsim.configs.system import System
from ascendsim.configs.system_loader import load_system, system_names
from ascendsim.configs.units import size
from ascendsim.ops.ir.binding import signature
from ascendsim.ops.ir.op import find_op
from ascendsim.reports.views.text import printable, table


def devices_text() -> str:
    aliases = {chip: alias for alias, chip in products().items()}
    chips = sorted(
        map(load_device, chip_names()), key=lambda d: (d.architecture, d.product, d.name)
    )
    rows = [
        (
            d.name, aliases.get(d.name, ""), d.product, f"{d.cube_cores} / {d.vector_cores}",
            f"{d.clock_mhz:.0f}", size(d.memory.ub_usable_bytes), size(d.memory.l2_bytes),
            size(d.memory.hbm_bytes), f"{d.bandwidth.hbm_peak_gb_s:,.0f}",
        )
        for d in chips
    ]  # fmt: skip
    header = ("Device", "Alias", "Product", "Cube / vector", "MHz", "UB", "L2", "HBM", "HBM GB/s")
    hint = (
        "`ascendsim devices NAME` shows every figure with its source, and `ascendsim devices\n"
        "--system NAME` those of a system. A3 figures are for one die."
    )
    return f"{table(header, rows, 'lllrrrrrr')}\n\n{_systems_table()}\n\n{hint}"


def _systems_table() -> str:
    usual = {alias: load_device(alias).system.name for alias in products()}
    rows = [
        (
            name * (not place), ", ".join(x for x in usual if usual[x] == name) * (not place),
            level,
            f"{x.dies:,}", x.topology, f"{x.bandwidth_gb_s:,g}", f"{x.latency_us:g}",
        )
        for name in system_names()
        for place, (level, x) in enumerate(load_system(name).inside_out)
    ]  # fmt: skip
    header = "System", "Usual for", "Level", "Dies", "Topology", "GB/s", "Latency, us"
    return table(header, rows, "lllrlrr")


def _figures_table(of: Device | System) -> str:
    rows = [
        (key, f"{value:,.12g}", of.provenance[key].grade, of.provenance[key].source)
        for key, value in of.figures().items()
    ]
    return table(("Key", "Value", "Grade", "Source"), rows, "lrll")


def system_text(system: System) -> str:
    levels = (f"{name}, a {x.topology} of {x.dies:,}" for name, x in system.inside_out)
    return f"{printable(f'System {system.name}: ' + '; '.join(levels))}\n\n{_figures_table(system)}"


def device_text(device: Device) -> str:
    title = printable(f"{device.name}: {device.product}, architecture {device.architecture}")
    return f"{title}\n\n{_figures_table(device)}\n\n{system_text(device.system)}"


def op_entry(name: str) -> dict[str, Any]:
    op = find_op(name)
    supported = {
        alias: [*op.page.dtypes[load_device(alias).architecture], *op.page.tolerated]
        for alias in products()
    }
    return {"name": op.name, "family": op.family, "signature": signature(op), "dtypes": supported}


def op_rows(names: list[str]) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """Products that agree share a column, and the later column gives only what differs."""
    columns: dict[str, list[str]] = {}
    for alias in products():
        columns.setdefault(load_device(alias).architecture, []).append(alias)
    rows: list[tuple[str, ...]] = []
    for entry in map(op_entry, names):
        first, *others = (entry["dtypes"][aliases[0]] for aliases in columns.values())
        cells = [" ".join(first) or "no"]
        for listed in others:
            added = " ".join(dtype for dtype in listed if dtype not in first)
            superset = first and set(first) <= set(listed)
            cells.append(
                (f"also {added}" if added else "the same") if superset else " ".join(listed) or "no"
            )
        rows.append((entry["name"], entry["family"], *cells))
    titles = (", ".join(load_device(a).product for a in aliases) for aliases in columns.values())
    return ("Op", "Family", *titles), rows


def ops_text(names: list[str]) -> str:
    header, rows = op_rows(names)
    ending = (
        op_entry(names[0])["signature"]
        if len(names) == 1
        else "`ascendsim ops NAME` shows an op's keywords."
    )
    return f"{table(header, rows, 'l' * len(header))}\n\n{ending}"
