"""Triton-Ascend: one launch of a grid, whose blocks the chip hands to its cores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program, Stage
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.ops.stacks.pypto.rules.kernel import judge_kernel
from ascendsim.ops.stacks.stack import CompileCost, Stack, Startup
from ascendsim.ops.stacks.triton.cost import compile_cost
from ascendsim.ops.stacks.triton.launch import TritonKernel
from ascendsim.ops.stacks.triton.plan import TritonPlan


class TritonStartup(NamedTuple):
    """Handing the blocks out is part of the timeline."""

    def cycles(self, device: Device) -> dict[str, float]:
        return {"triton.base_us": device.cycles(1e3 * device.triton.base_us)}


class TritonStack(Stack):
    """Its compiler is imported only for a kernel, so that an op's command starts sooner."""

    name = "triton"
    plan_type = TritonPlan

    def judge(self, kernel: Kernel, device: Device) -> Judgement:
        if isinstance(kernel, TritonKernel):
            from ascendsim.ops.stacks.triton.verdict import judge_launch

            return judge_launch(kernel, device)
        # An op has no Triton source, so only the hardware's rules judge it.
        return replace(judge_kernel(kernel, device), compiles=False, beyond_compiler=True)

    def lower(self, kernel: Kernel, device: Device) -> list[Program]:
        if isinstance(kernel, TritonKernel):
            from ascendsim.ops.stacks.triton.lowering import lower_launch

            return [lower_launch(kernel, device)]
        return super().lower(kernel, device)

    def compile_cost(self, kernel: Kernel, device: Device) -> CompileCost | None:
        code = kernel.code if isinstance(kernel, TritonKernel) else None
        return compile_cost(code) if code else None

    def startup(self, stages: Sequence[Stage], options: Options, used_cores: int = 1) -> Startup:
        return TritonStartup()

    def unmeasured(self, device: Device, family: str | None) -> str:
        if device.provenance["triton.base_us"].grade == "assumed":
            return f"no Triton kernel was measured on {device.product}"
        return "Triton's launches are fitted to four reductions on one board"
