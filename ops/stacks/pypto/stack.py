"""PyPTO: stages become tasks, which on-chip CPUs hand to the cores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.directives import Dispatch
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array, Stage
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.ops.stacks.pypto.compiler.cost import compile_cost
from ascendsim.ops.stacks.pypto.plan import PyptoPlan
from ascendsim.ops.stacks.pypto.rules.judge import PyptoJudge
from ascendsim.ops.stacks.pypto.rules.kernel import judge_kernel
from ascendsim.ops.stacks.stack import CompileCost, Delays, Handover, Stack, Startup, Waits


class RuntimeStartup(NamedTuple):
    """It is the same for every kernel."""

    def cycles(self, device: Device) -> dict[str, float]:
        return {"runtime.startup_us": device.cycles(1e3 * device.runtime.startup_us)}


class PyptoStack(Stack):
    name = "pypto"
    judge_type = PyptoJudge
    plan_type = PyptoPlan

    def judge(self, kernel: Kernel, device: Device) -> Judgement:
        return judge_kernel(kernel, device)

    def compile_cost(self, kernel: Kernel, device: Device) -> CompileCost | None:
        return compile_cost(kernel)

    def startup(self, stages: Sequence[Stage], options: Options, used_cores: int = 1) -> Startup:
        return RuntimeStartup()

    def handover(self, device: Device, dispatch: Dispatch) -> Handover:
        runtime = device.runtime
        schedulers = min(runtime.schedulers, dispatch.schedulers or runtime.schedulers)
        scheduling = runtime.scheduler_cycles_per_task / schedulers
        times_us = runtime.task_start_us, runtime.task_setup_us, runtime.completion_us
        start, setup, notice, stitch = (
            device.cycles(1e3 * us) for us in (*times_us, runtime.stitch_us)
        )
        before_start = min(scheduling, runtime.dispatch_cycles / schedulers)
        return Handover(scheduling, before_start, start, setup, notice, notice, stitch)

    def batching(self, dataflow: Dataflow) -> tuple[Array, int]:
        return dataflow.submits, dataflow.dispatch.stitched or 128

    def delays(self, waits: Waits, handover: Handover) -> Delays:
        on_path = {
            "runtime.task_start_us": waits.tasks * handover.start,
            "runtime.task_setup_us": waits.tasks * handover.setup,
            "runtime.completion_us": waits.dependences * handover.notice,
        }
        queueing = max(0.0, waits.cycles - sum(on_path.values()))
        causes = {
            "building its loops' tasks: an iteration has too little work": waits.late_cycles,
            "handing out its tasks: they are too many for the schedulers": queueing,
            "starting one short task after another": sum(on_path.values()),
        }
        cycles = {"runtime.scheduler_cycles_per_task": queueing} | on_path
        cycles["runtime.stitch_us"] = waits.first_batch_cycles + waits.late_cycles
        return Delays(cycles, max(causes, key=causes.__getitem__))

    def unmeasured(self, device: Device, family: str | None) -> str:
        if device.provenance["runtime.startup_us"].grade == "assumed":
            return f"PyPTO's runtime is not calibrated on {device.product}"
        what = "others" if family else "whole kernels"
        return f"PyPTO's runtime is fitted to single ops on one board, and not calibrated on {what}"
