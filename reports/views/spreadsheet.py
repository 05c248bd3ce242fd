"""The CSV view, under msprof's column names where they exist."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence

from ascendsim.ops.ir.options import tile_text
from ascendsim.reports.summary.records import Run
from ascendsim.simulator.schedule.totals import CUBE_LOADS, HELPER_LOADS

Rows = Sequence[dict[str, object]]
_CUBE_COLUMNS = {"CUBE": "aic_mac", "MTE1": "aic_mte1", "MTE2": "aic_mte2", "FIXP": "aic_fixpipe"}
_VECTOR_COLUMNS = {"VECTOR": "aiv_vec", "MTE2": "aiv_mte2", "MTE3": "aiv_mte3"}


def run_row(run: Run) -> dict[str, object]:
    on_cube = run.cores.unit == "cube"
    busy = {name: use.busy_us for name, use in run.pipes.items()}
    cube = busy if on_cube else busy | {"MTE2": busy.get(CUBE_LOADS, 0)}
    vector = busy | {"MTE2": busy.get(HELPER_LOADS, 0)} if on_cube else busy
    core_us = 0.0 if run.is_on_links else run.time_us - run.breakdown.launch_us
    core_cycles = round(run.cycles * core_us / run.time_us * run.cores.used)
    mixed = busy["CUBE"] > 0 and busy["VECTOR"] > 0
    engine = "MIX_AIC" if mixed else "AI_CORE" if on_cube else "AI_VECTOR_CORE"
    row: dict[str, object] = {
        "Op Name": run.call,
        "OP Type": run.op,
        "Task Type": "COMMUNICATION" if run.is_on_links else engine,
        "Task Duration(us)": run.time_us,
        "Block Dim": run.cores.used,
    }
    for time, cycles, used, columns, pipes in (
        ("aicore_time(us)", "aic_total_cycles", on_cube or mixed, _CUBE_COLUMNS, cube),
        ("aiv_time(us)", "aiv_total_cycles", mixed or not on_cube, _VECTOR_COLUMNS, vector),
    ):
        row[time], row[cycles] = core_us * used, core_cycles * used
        for pipe, column in columns.items():
            row[f"{column}_time(us)"] = pipes.get(pipe, 0.0)
            row[f"{column}_ratio"] = pipes.get(pipe, 0.0) / core_us if core_us else 0.0
    if "SCALAR" in busy:  # Only Triton kernels have it as a pipe.
        column = "aic_scalar" if on_cube else "aiv_scalar"
        row[f"{column}_time(us)"] = busy["SCALAR"]
        row[f"{column}_ratio"] = busy["SCALAR"] / core_us if core_us else 0.0
    return row | {
        "device": run.device,
        "tile": f"({tile_text(run.tile)})" if run.tile else "",  # A bare 64,128 reads as a number.
        "bound": run.bound,
        "gm_read_bytes": run.traffic.gm_read_bytes,
        "gm_write_bytes": run.traffic.gm_write_bytes,
    }


def run_rows(run: Run) -> list[dict[str, object]]:
    """Its own row, and one for each part of a kernel or model. Those leave msprof's empty."""
    lines: list[dict[str, object]] = [
        {
            "device": run.device, "kernel": run.call, "line": x.source, "label": x.label,
            "elapsed_us": x.elapsed_us, "share": x.share, "pipe": x.pipe, "tasks": x.tasks,
            "gm_bytes": x.gm_bytes, "source": x.text,
        }
        for x in run.sources
    ]  # fmt: skip
    for kind, shares in (("op", run.by_op), ("layer", run.by_layer), ("missing", run.missing)):
        lines += ({"device": run.device, "by": kind, **vars(share)} for share in shares)
    return [run_row(run), *lines]


def _cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 6)
    # A spreadsheet would run such a text as a formula.
    risky = isinstance(value, str) and (
        value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r")
    )
    return f"'{value}" if risky else value


def csv_text(rows: Rows) -> str:
    output = io.StringIO()
    writer = csv.DictWriter(output, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writerow({name: _cell(name) for name in writer.fieldnames})
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return output.getvalue()
