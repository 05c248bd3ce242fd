"""The form, the cores and the tile that the library takes for a call."""

from __future__ import annotations

from dataclasses import replace

from ascendsim.configs.model import Device
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import Options
from ascendsim.ops.stacks.library.cuts import CUTS, launched_cores
from ascendsim.ops.stacks.library.table import library_kernel
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.stack import Tiling

# These give every block its share of the work, though fewer would fetch their code sooner.
_SPREAD_EVENLY = ("elementwise", "layout")


def library_tiling(call: Call, device: Device, options: Options) -> Tiling:
    """What the caller has set stays as it is."""
    forced = Problem(call, device, replace(options, force=True))
    kernel, tile = library_kernel(forced), None
    is_compiled = options.form is not None and options.form.is_compiled
    options = replace(options, form=kernel.form.model_copy(update={"is_compiled": is_compiled}))
    if cut := kernel.cut:
        buffers = device.library.row_buffers if cut.by == "library rows" else cut.buffers
        cores = options.cores or launched_cores(cut, forced)
        options = replace(options, buffers=options.buffers or buffers, cores=cores)
        tile = CUTS[cut.by](cut, forced.under(replace(options, force=True)))
    spreads = options.cache == "in-model" and call.op.family in _SPREAD_EVENLY
    own = replace(options, force=True, cache="in-loop" if spreads else options.cache)
    return Tiling(options, tile, own)
