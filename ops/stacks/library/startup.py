"""What starting one of the library's kernels costs, on top of its timeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Region, Stage, walk


class LibraryStartup(NamedTuple):
    cores: int  # Those that were asked for are all launched, whether or not they get a tile.
    working_cores: int
    strided: bool
    reductions: int
    on_cube: bool
    scaled: bool
    cold_code: bool
    has_tables: bool  # It is an operator that first reads its tiling and its tables.

    @staticmethod
    def of(stages: Sequence[Stage], options: Options, used_cores: int) -> LibraryStartup:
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
        return LibraryStartup(
            options.cores or working, working, strided or reductions > 0, reductions, on_cube,
            scaled, options.cache == "in-model", any(x.tile_by_tile or x.general for x in stages),
        )  # fmt: skip

    def cycles(self, device: Device) -> dict[str, float]:
        costs = device.launch
        parts_us = {
            "base_us": costs.base_us,
            "strided_setup_us": costs.strided_setup_us * self.strided,
            "reduction_setup_us": costs.reduction_setup_us * self.reductions,
            "cube_setup_us": costs.cube_setup_us * self.on_cube,
        }
        if self.cold_code:
            code = costs.strided_fetch_factor if self.reductions else 1
            code = costs.cube_fetch_factor if self.on_cube else code
            parts_us["code_fetch_us"] = code * costs.code_fetch_us
            parts_us["code_fetch_per_core_us"] = (
                code * costs.code_fetch_per_core_us * (self.working_cores - 1)
            )
        parts_us["mixed_setup_us"] = costs.mixed_setup_us * self.scaled
        parts_us["operator_setup_us"] = costs.operator_setup_us * self.has_tables
        parts_us["per_core_us"] = costs.per_core_us * (self.cores - 1)
        return {f"launch.{key}": device.cycles(1e3 * us) for key, us in parts_us.items()}
