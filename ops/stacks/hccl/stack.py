"""A collective as a kernel, and the stack that judges it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from ascendsim.configs.model import Device
from ascendsim.configs.system import System
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.exchange import Exchange
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.graph import Builder, Graph
from ascendsim.ops.ir.op import Call, MeaninglessCallError
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program, Stage
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.rules.judgement import Judgement, refuses
from ascendsim.ops.stacks.hccl.lowering import lower
from ascendsim.ops.stacks.stack import Stack


@dataclass(frozen=True, eq=False, kw_only=True)
class CollectiveKernel(Kernel):
    """Its work is on the links, so its program has no stage."""

    op_call: Call
    system: System
    exchange: Exchange = Exchange((), {})  # noqa: RUF009  It is frozen.
    program: Program | None = None

    @property
    def known_program(self) -> Program | None:
        return self.program


def collective_kernel(call: Call, system: System, options: Options) -> CollectiveKernel:
    options = replace(options, runtime=HcclStack.name)
    ranks = call.keywords["dies"] * call.keywords["stride"]
    refused = CollectiveKernel(
        name=call.op.name, call=str(call), options=options, dataflow=None, op_call=call,
        system=system,
    )  # fmt: skip
    try:
        if ranks > system.dies:
            message = f"It spans {ranks:,} dies, and the system {system.name} has {system.dies:,}."
            raise MeaninglessCallError("size", f"{message} Take fewer, or a larger system.")
        results = call.op.geometry(call).outputs
    except MeaninglessCallError as error:
        return replace(refused, findings=(_error(error.code, str(error)),))
    graph = Builder()
    inputs, outputs = (tuple(map(graph.allocate, side)) for side in (call.tensors, results))
    ends = tuple(graph.storage_bytes), inputs, outputs
    return replace(
        refused, dataflow=Dataflow.of(Graph((), *ends)), program=Program((), *ends),
        exchange=lower(call, system, options.in_a_model),
    )  # fmt: skip


def _error(code: str, message: str) -> Finding:
    return Finding(code, "error", "docs", message, HcclStack.name)


def _objections(kernel: CollectiveKernel, device: Device) -> Iterator[Finding]:
    call = kernel.op_call
    if call.dtype not in (dtypes := call.op.page.dtypes[device.architecture]):
        message = f"{call.op.name} does not take {call.dtype} on {device.product}."
        yield _error("dtype", f"{message} Cast it to one of {', '.join(dtypes)}.")
    if kernel.program and not kernel.options.force:
        held_bytes = sum(x.size_bytes for x in kernel.program.inputs + kernel.program.outputs)
        if held_bytes > device.memory.hbm_bytes:
            yield _error("size", "Its operands and its result do not fit a die. Cut it in parts.")


class HcclStack(Stack):
    name = "hccl"
    runs_any_op = False

    def judge(self, kernel: Kernel, device: Device) -> Judgement:
        assert isinstance(kernel, CollectiveKernel)
        findings = (*kernel.findings, *_objections(kernel, device))
        ok = not refuses(findings, kernel.options)
        return Judgement(ok=ok, compiles=False, findings=findings, beyond_compiler=True)

    def startup(self, stages: Sequence[Stage], options: Options, used_cores: int = 1) -> NoReturn:
        raise AssertionError("a collective has no stage, and its exchange has its start")
