"""What starting a kernel costs, on top of its timeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Region, Stage, walk
from ascendsim.ops.stacks.stack import stack_of


class Startup(NamedTuple):
    cores: int
    working_cores: int
    strided: bool
    reductions: int
    on_cube: bool
    scaled: bool
    cold_code: bool
    as_tasks: bool = False
    by_algorithm: bool = False
    general: bool = False

    def parts_cycles(self, device: Device) -> dict[str, float]:
        """By the device figure that causes each."""
        if self.as_tasks:
            return {"runtime.startup_us": device.cycles(1e3 * device.runtime.startup_us)}
        costs = device.launch
        parts_us = {
            "base_us": costs.base_us,
            "strided_setup_us": costs.strided_setup_us * self.strided,
            "reduction_setup_us": costs.reduction_setup_us * self.reductions,
            "cube_setup_us": costs.cube_setup_us * self.on_cube,
            "scale_setup_us": costs.scale_setup_us * self.scaled,
        }
        if self.cold_code and (costs.cold_code_factor or costs.cold_code_factor_per_core):
            share = costs.cold_code_factor + costs.cold_code_factor_per_core * self.cores
            parts_us["cold_code_factor"] = share * sum(parts_us.values())
        elif self.cold_code:
            code = costs.strided_fetch_factor if self.reductions else 1
            code = costs.cube_fetch_factor if self.on_cube else code
            parts_us["code_fetch_us"] = code * costs.code_fetch_us
            parts_us["code_fetch_per_core_us"] = (
                code * costs.code_fetch_per_core_us * (self.working_cores - 1)
            )
        parts_us["mixed_setup_us"] = costs.mixed_setup_us * self.scaled
        parts_us["operator_setup_us"] = costs.operator_setup_us * (
            self.by_algorithm or self.general
        )
        parts_us["per_core_us"] = costs.per_core_us * (self.cores - 1)
        return {f"launch.{key}": device.cycles(1e3 * us) for key, us in parts_us.items()}

    def cycles(self, device: Device) -> float:
        return sum(self.parts_cycles(device).values())


def startup_of(stages: Sequence[Stage], options: Options, used_cores: int = 1) -> Startup:
    """Cores that were asked for are all launched, whether or not they get a tile."""
    if stack_of(options).dispatches:
        return Startup(0, 0, False, 0, False, False, False, True)
    working = max([used_cores, *(min(x.cores, x.tiles) for x in stages)])
    on_cube = strided = scaled = False
    reductions = 0
    for stage in stages:
        body = [instruction for instruction, _ in walk(stage.prologue + stage.classes[0].body)]
        if stage.unit == "cube":
            on_cube = True
            scaled |= any(x.helper or (x.pipe == "FIXP" and len(x.reads) > 1) for x in body)
            continue
        views = {x.view for i in body for x in (*i.reads, i.write) if isinstance(x, Region)}
        layouts = {(x.shape, x.strides) for x in views if x.elements > 1}  # One is a scalar.
        strided |= len(layouts) > 1 or any(view.offset for view in views)
        reductions = max(reductions, sum(instruction.folds for instruction in body))
    cores, cold_code = options.cores or working, options.cache == "in-model"
    strided, by_algorithm = strided or reductions > 0, any(x.tile_by_tile for x in stages)
    general = any(stage.general for stage in stages)
    return Startup(
        cores,
        working,
        strided,
        reductions,
        on_cube,
        scaled,
        cold_code,
        False,
        by_algorithm,
        general,
    )
