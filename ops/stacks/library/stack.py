"""The vendor's library: each core takes its share of every stage, with barriers between."""

from __future__ import annotations

from collections.abc import Sequence

from ascendsim.configs.model import Device
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Stage
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.ops.stacks.library.plan import LibraryPlan
from ascendsim.ops.stacks.library.startup import LibraryStartup
from ascendsim.ops.stacks.library.tiling import library_tiling
from ascendsim.ops.stacks.pypto.rules.judge import PyptoJudge
from ascendsim.ops.stacks.pypto.rules.kernel import judge_kernel
from ascendsim.ops.stacks.stack import Stack, Startup, Tiling


class LibraryStack(Stack):
    """A tile is a PyPTO TileShape here too, so PyPTO's rules judge it unless `force` is set."""

    name = "static"
    judge_type = PyptoJudge
    plan_type = LibraryPlan

    def judge(self, kernel: Kernel, device: Device) -> Judgement:
        return judge_kernel(kernel, device)

    def tiling(self, call: Call, device: Device, options: Options) -> Tiling:
        # Otherwise the call is the caller's own kernel, and gets the best tile that is found.
        is_librarys = options.force or options.in_a_model
        return library_tiling(call, device, options) if is_librarys else Tiling(options)

    def startup(self, stages: Sequence[Stage], options: Options, used_cores: int = 1) -> Startup:
        return LibraryStartup.of(stages, options, used_cores)

    def error_key(self, family: str) -> str:
        return family

    def unmeasured(self, device: Device, family: str | None) -> str:
        if family is None:
            return "no whole kernel was measured without PyPTO's runtime"
        return f"too few {family} ops were measured on {device.product}"
