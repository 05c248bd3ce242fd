"""A kernel of the library that runs on the AI CPU, because the AI cores lack its dtype."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.graph import Builder, Graph
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import (
    Instruction,
    Program,
    Region,
    ScalarWork,
    Stage,
    TileClass,
)
from ascendsim.ops.ir.tensors import Spec
from ascendsim.ops.ir.trace import Kernel

AI_CPU = "AI_CPU"  # Its name among the pipes.


class CpuWork(NamedTuple):
    op: str
    reason: str  # What keeps it off the AI cores, such as its dtype.
    steps: float  # Elements, or comparisons of a sort.
    rows: int  # How many parts of it can run side by side.
    read_bytes: int
    write_bytes: int


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuKernel(Kernel):
    program: Program

    @property
    def known_program(self) -> Program:
        return self.program


def cpu_kernel(work: CpuWork, device: Device, options: Options) -> Kernel:
    """One instruction, which holds the stream as any other kernel does."""
    builder = Builder()
    source, target = (
        builder.allocate(Spec((max(1, size_bytes),), DType.UINT8))
        for size_bytes in (work.read_bytes, work.write_bytes)
    )
    costs = (
        ScalarWork("ai_cpu.launch_ns"),
        ScalarWork("ai_cpu.element_ns", work.steps / min(work.rows, device.ai_cpu.cores)),
    )
    read, write = Region(source, source.shape), Region(target, target.shape)
    body = (Instruction(work.op, AI_CPU, (read,), write, work=costs),)
    stage = Stage("vector", 1, (1,), (), (TileClass((0,), (1,), (1,), body),))
    ends = tuple(builder.storage_bytes), (source,), (target,)
    return CpuKernel(
        name=work.op, call=f"{work.op} on the AI CPU, for {work.reason}", options=options,
        dataflow=Dataflow.of(Graph((), *ends)), program=Program((stage,), *ends),
    )  # fmt: skip
