"""What a software stack must provide, and the registry of stacks by their `runtime` names."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from ascendsim.configs.model import Device
from ascendsim.ops.ir.compile_cost import CompileCost as CompileCost
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.directives import Dispatch
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import RUNTIMES, Options, Tile
from ascendsim.ops.ir.program import Array, Program, Stage
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.lowering.plan import Plan
from ascendsim.ops.rules.judge import Judge
from ascendsim.ops.rules.judgement import Judgement


class Handover(NamedTuple):
    """What passing work from core to core costs, in cycles."""

    scheduling: float = 0  # How long each task holds the schedulers.
    dispatch: float = 0  # The part of that which comes before the task starts.
    start: float = 0  # From its dispatch until its core has it.
    setup: float = 0  # On its core, before its first instruction.
    notice: float = 0  # From a task's end until others may follow it.
    closing: float = 0  # From the last task's end until the launch ends.
    stitch: float = 0  # To add one instance of a block to the next batch.


class Waits(NamedTuple):
    """What a launch's critical path spent outside its tasks."""

    cycles: float  # Between one task and the next.
    tasks: float  # How many lie on the path.
    dependences: float  # How many of those waited for a result, and not for a core.
    late_cycles: float  # For batches that were not built in time.
    first_batch_cycles: float


class Delays(NamedTuple):
    cycles: dict[str, float]  # By the device figure that causes each.
    cause: str = ""  # In words, what in the kernel makes the largest of them.


class Tiling(NamedTuple):
    """How a stack runs a call whose tile is left to it."""

    options: Options
    tile: Tile | None = None  # If it has no rule, the fastest of a few tiles is taken.
    ranked_under: Options | None = None  # With these, the likeliest is taken, and none simulated.


class Stack(ABC):
    """The defaults are those of the bare hardware: stages run in turn, with a barrier between."""

    name: str
    runs_any_op = True  # Else `runtime` does not offer it.
    judge_type = Judge
    plan_type = Plan

    @abstractmethod
    def judge(self, kernel: Kernel, device: Device) -> Judgement: ...

    def tiling(self, call: Call, device: Device, options: Options) -> Tiling:
        return Tiling(options)

    def lower(self, kernel: Kernel, device: Device) -> list[Program]:
        """A program for each of the kernel's blocks."""
        assert kernel.dataflow is not None, "a kernel that means nothing is refused"
        if program := kernel.known_program:
            return [program]
        return [
            self.plan_type(block.graph, device, kernel.options, kernel.merges_axes).lower(
                kernel.tile
            )
            for block in kernel.dataflow.blocks
        ]

    def compile_cost(self, kernel: Kernel, device: Device) -> CompileCost | None:
        """None if nothing is compiled, or no model is known. A tuner asks this of every trial."""
        return None

    @abstractmethod
    def startup(self, stages: Sequence[Stage], options: Options, used_cores: int = 1) -> Startup:
        """What starting a kernel of these stages costs, on top of its timeline."""

    def handover(self, device: Device, dispatch: Dispatch) -> Handover:
        return Handover(notice=device.cycles(1e3 * device.launch.barrier_us))

    def batching(self, dataflow: Dataflow) -> tuple[Array, int]:
        """The instances that must begin a batch, and how many instances a batch may hold."""
        return dataflow.submits[:0], 1024

    def delays(self, waits: Waits, handover: Handover) -> Delays:
        return Delays({"launch.barrier_us": waits.cycles})

    def error_key(self, family: str) -> str:
        """Under which name a device lists the measured errors of this family's ops."""
        return self.name

    def unmeasured(self, device: Device, family: str | None) -> str:
        """Why an op of `family`, or with None a whole kernel, has no range of error."""
        return f"nothing was measured under runtime={self.name}"


class Startup(Hashable, Protocol):
    def cycles(self, device: Device) -> dict[str, float]:
        """By the device figure that causes each part."""


_STACKS: dict[str, Stack] = {}


def register(stack: Stack) -> None:
    """Makes `runtime=stack.name` select it."""
    _STACKS[stack.name] = stack
    RUNTIMES[:] = (name for name, x in _STACKS.items() if x.runs_any_op)


def stack_of(options: Options) -> Stack:
    return _STACKS[options.runtime]
