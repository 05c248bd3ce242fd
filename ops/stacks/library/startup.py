"""What starting one of the library's kernels costs, on top of its timeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Region, Stage, walk

SETUPS = "strided_setup_us", "reduction_setup_us", "cube_setup_us", "operator_setup_us"


class LibraryStartup(NamedTuple):
    cores: int  # Those that were asked for are all launched, whether or not they get a tile.
    helpers: int  # The vector cores that are launched beside cube cores.
    code: str  # How long it is: short, medium or long, or that of the cube.
    strided: bool
    reductions: int
    cache: str  # In a model, or else `cold` if the library's code and tiling were flushed too.
    has_tables: bool  # It is an operator that first reads its tiling and its tables.

    @staticmethod
    def of(stages: Sequence[Stage], options: Options, used_cores: int) -> LibraryStartup:
        cores = options.cores or max([used_cores, *(min(x.cores, x.tiles) for x in stages)])
        form, strided, reductions, helpers = options.form, False, 0, 0
        for stage in stages:
            body = [instruction for instruction, _ in walk(stage.prologue + stage.classes[0].body)]
            if stage.unit == "cube":
                each = max(x.helper for x in body)
                helpers = max(helpers, each and 2 * min(cores, stage.cores))
                continue
            views = {x.view for i in body for x in (*i.reads, i.write) if isinstance(x, Region)}
            layouts = {(x.shape, x.strides) for x in views if x.elements > 1}  # One is a scalar.
            strided |= len(layouts) > 1 or any(view.offset for view in views)
            reductions = max(reductions, sum(instruction.folds for instruction in body))
        has_tables = any(x.tile_by_tile or x.general for x in stages)
        code = (form and form.code) or ("long" if reductions else "short")
        if form and form.is_compiled:
            code, has_tables = "short", False
        # A kernel that the library keeps short for such a case has nothing to work out.
        is_bare = form is not None and (form.is_compiled or form.code == "short")
        return LibraryStartup(
            cores, helpers, "cube" if any(x.unit == "cube" for x in stages) else code,
            (strided or reductions > 0) and not is_bare, reductions,
            options.cache if form or options.in_a_model else "warm", has_tables,
        )  # fmt: skip

    def cycles(self, device: Device) -> dict[str, float]:
        costs, further_cores = device.launch, self.cores - 1
        parts_us = {
            "base_us": costs.base_us,
            "strided_setup_us": costs.strided_setup_us * self.strided,
            "reduction_setup_us": costs.reduction_setup_us * self.reductions,
            "cube_setup_us": costs.cube_setup_us * (self.code == "cube"),
        }
        length = {
            "short": 1, "medium": costs.medium_fetch_factor, "long": costs.strided_fetch_factor,
            "cube": costs.cube_fetch_factor,
        }[self.code]  # fmt: skip
        if self.cache == "in-model":
            parts_us["code_fetch_us"] = length * costs.code_fetch_us
            fetches = length * further_cores + self.helpers
            parts_us["code_fetch_per_core_us"] = costs.code_fetch_per_core_us * fetches
        elif self.cache == "cold" and self.code in ("medium", "long"):
            parts_us["flushed_per_core_us"] = costs.flushed_per_core_us * further_cores
        parts_us["mixed_setup_us"] = costs.mixed_setup_us * (self.helpers > 0)
        parts_us["operator_setup_us"] = costs.operator_setup_us * self.has_tables
        parts_us["per_core_us"] = costs.per_core_us * (further_cores + self.helpers)
        return {f"launch.{key}": device.cycles(1e3 * us) for key, us in parts_us.items()}
