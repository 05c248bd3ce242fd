"""What starting a kernel costs, on top of its timeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Region, Stage, walk


class Startup(NamedTuple):
    cores: int
    strided: bool
    reductions: int
    on_cube: bool
    scaled: bool
    cold_code: bool

    def cycles(self, device: Device) -> float:
        costs = device.launch
        setup_us = (
            costs.base_us
            + costs.strided_setup_us * self.strided
            + costs.reduction_setup_us * self.reductions
            + costs.cube_setup_us * self.on_cube
            + costs.scale_setup_us * self.scaled
        )
        if self.cold_code:
            setup_us *= 1 + costs.cold_code_factor + costs.cold_code_factor_per_core * self.cores
        waking_us = costs.per_core_us * (self.cores - 1)
        return device.cycles(1e3 * (setup_us + waking_us))


def startup_of(stages: Sequence[Stage], options: Options, used_cores: int = 1) -> Startup:
    """Cores that were asked for are all launched, whether or not they get a tile."""
    cores = options.cores or max([used_cores, *(min(x.cores, x.tiles) for x in stages)])
    on_cube = strided = scaled = False
    reductions = 0
    for stage in stages:
        body = [instruction for instruction, _ in walk(stage.prologue + stage.classes[0].body)]
        if stage.unit == "cube":
            on_cube = True
            scaled |= any(x.helper or (x.pipe == "FIXP" and len(x.reads) > 1) for x in body)
            continue
        views = {x.view for i in body for x in (*i.reads, i.write) if isinstance(x, Region)}
        layouts = {(view.shape, view.strides) for view in views}
        strided |= len(layouts) > 1 or any(view.offset for view in views)
        reductions = max(reductions, sum(instruction.folds for instruction in body))
    cold_code = options.cache == "in-model"
    return Startup(cores, strided or reductions > 0, reductions, on_cube, scaled, cold_code)
