"""The rows of data/tile_sweeps.csv that only read. They are no op, so their kernel is written here."""

import csv
from pathlib import Path

import pytest

from ascendsim.configs.dtypes import DType
from ascendsim.configs.loader import load_device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program, Region
from ascendsim.ops.ir.tensors import View
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import tile_classes
from ascendsim.simulator.schedule.timing import cost_program, time_program

# How often each part is read, and into how many parts the columns are cut. In the other rows all cores read one address.
PASSES = {
    "": (1, 1),
    "reads whole tensor 4 times": (4, 1),
    "reads each column quarter 4 times": (4, 4),
}
with (Path(__file__).parents[3] / "data" / "tile_sweeps.csv").open() as file:
    ROWS = [
        row
        for row in csv.DictReader(file)
        if row["op"].startswith("load_gm_to_") and row["note"] in PASSES
    ]


def reading_us(row, passes, parts):
    device, memory = load_device(row["device"]), row["op"].removeprefix("load_gm_to_").upper()
    (rows, columns), tile = (tuple(map(int, row[key].split("x"))) for key in ("inputs", "tile"))
    x = View((rows, columns // parts), DType.FP16, "ND", 0, (columns, 1))
    t = TileBuilder(device)
    classes = tile_classes(
        x.shape, tile, lambda shape: t.body(lambda: t.load("x", Region(x, shape), memory))
    )
    stage = t.stage("cube" if memory == "L1" else "vector", int(row["cores"]), tile, classes)
    program, options = Program((stage,) * passes, (2 * rows * columns,), (x,), ()), Options()
    timing = time_program(program, cost_program(program, device, options), device, options)
    return parts * timing.cycles / device.clock_mhz


@pytest.mark.parametrize("row", ROWS, ids=[f"{x['sweep']} {x['tile']} {x['id']}" for x in ROWS])
def test_a_read_takes_as_long_as_on_the_chip(row):
    assert reading_us(row, *PASSES[row["note"]]) == pytest.approx(float(row["median_us"]), rel=0.2)
