"""Writes steps into nested scopes. What the compiler's passes share is written once, and what they
move out of a loop is written before it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import SCALAR, ScalarWork
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.stacks.triton.code.statements import Value
from ascendsim.ops.stacks.triton.compiler.machine import Buffer, Held, Mix, Nest, Step

ELEMENT_NS = "vector.scalar_element_ns"


class _Open(NamedTuple):
    is_loop: bool
    steps: list[Step | Nest]
    known: dict[Hashable, Held]


class StepWriter:
    """What it makes takes the current `line` and `name`."""

    def __init__(self, device: Device) -> None:
        self.device, self.line, self.name = device, Line("", 0), ""
        self.in_registers = device.vector.operands_in == "registers"
        self._open = [_Open(False, [], {})]  # The outermost has the blocks of constants.
        self._depths: dict[Buffer | Value, int] = {}

    @property
    def steps(self) -> list[Step | Nest]:
        """Of the innermost scope."""
        return self._open[-1].steps

    @contextmanager
    def scope(self, is_loop: bool) -> Iterator[list[Step | Nest]]:
        self._open.append(_Open(is_loop, [], {}))
        yield self.steps
        self._open.pop()

    def defines(self, x: Held) -> None:
        """It gets its value in this scope. A scalar that no scope defines is a constant."""
        if source := x.buffer or x.origin:
            self._depths[source] = len(self._open) - 1

    def once(self, key: Hashable, make: Callable[[], Held]) -> Held:
        for scope in self._open:
            if key in scope.known:
                return scope.known[key]
        return self._open[-1].known.setdefault(key, make())

    @contextmanager
    def hoisted(self, x: Held) -> Iterator[None]:
        """Writes outside the loops in which `x` does not change, or at the top for a constant."""
        whole, source = self._open, x.buffer or x.origin
        depth = len(whole) - 1
        least = self._depths.get(source, 0) if source else depth
        while depth > least and (whole[depth].is_loop or not least):
            depth -= 1
        self._open = whole[: depth + 1]
        yield
        self._open = whole

    def buffer(self, dtype: DType, shape: Shape, memory: str = "UB") -> Buffer:
        made = Buffer(memory, dtype, shape, self.line, self.name)
        self._depths[made] = len(self._open) - 1
        return made

    def scratch(self, size_bytes: int) -> tuple[Buffer, ...]:
        made = Buffer("UB", DType.UINT8, (size_bytes,), self.line, "scratch", is_scratch=True)
        return (made,) * bool(size_bytes)

    def emit(
        self, name: str, pipe: str, reads: Sequence[Held], write: Buffer | None, **how: Any
    ) -> None:
        buffers = tuple(x.buffer for x in reads if x.buffer)
        self.steps.append(Step(name, pipe, buffers, write, self.line, **how))

    def compute(
        self, name: str, mix: str, reads: Sequence[Held], dtype: DType, shape: Shape,
        in_place: bool = True, **how: Any,
    ) -> Held:  # fmt: skip
        types = dtype, *(x.dtype for x in reads)
        widest = max(types, key=lambda x: (x is not DType.BOOL, x.bits))
        result = self.buffer(dtype, shape)
        how.setdefault("work", (Mix(mix, widest, shape),))
        self.emit(name, "VECTOR", reads, result, may_reuse=in_place, **how)
        return Held.of(result)

    def by_element(
        self, name: str, reads: Sequence[Held], dtype: DType, shape: Shape, why: str,
        in_place: bool = True,
    ) -> Held:  # fmt: skip
        elements = max(prod(shape), *(prod(x.shape) for x in reads))
        result, work = self.buffer(dtype, shape), (ScalarWork(ELEMENT_NS, elements),)
        self.emit(name, SCALAR, reads, result, work=work, may_reuse=in_place, turns_scalar=why)
        return Held.of(result)
