"""The instructions of dots, and of moving blocks between a cube core and its vector cores."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.program import CubeWork
from ascendsim.ops.stacks.triton.code.statements import Code, Statement, Value, carried_by
from ascendsim.ops.stacks.triton.compiler.machine import Buffer, Held
from ascendsim.ops.stacks.triton.compiler.transfers import pattern_of
from ascendsim.ops.stacks.triton.compiler.vector import VectorWriter


class CubeWriter:
    def __init__(self, code: Code, writer: VectorWriter, uses: Counter[Value]) -> None:
        self._code, self._writer, self._uses = code, writer, uses
        self._in_l0c: dict[Value, Buffer] = {}
        self._in_l1: dict[tuple[Value, Statement], Buffer] = {}  # For each dot that takes it.
        self._dots: dict[Value, list[Statement]] = {}
        for dot in (x for x in code.statements if x.op == "dot"):
            for operand in dict.fromkeys(map(self._untransposed, dot.operands[:2])):
                self._dots.setdefault(operand, []).append(dot)

    def _untransposed(self, value: Value) -> Value:
        """The cube transposes an operand on its way to L0."""
        maker = self._code.makers.get(value)
        return maker.operands[0] if maker and maker.op == "permute" else value

    def _is_plain(self, statement: Statement) -> bool:
        """Whether the cube's own pipes can move it."""
        access = statement.detail
        return pattern_of(access, self._code) == "dense" and not access.mask

    def _is_zero(self, value: Value) -> bool:
        maker = self._code.makers.get(value)
        return bool(
            maker and maker.op == "broadcast" and self._code.constant(maker.operands[0]) == 0
        )

    def load(self, statement: Statement) -> None:
        access, (result,) = statement.detail, statement.results
        if result in self._dots and self._is_plain(statement):
            block = self._writer.buffer(access.dtype, access.shape, "L1")
            self._writer.emit("load", "MTE2", (), block, access=statement, on_cube=True)
            self._in_l1 |= {(result, dot): block for dot in self._dots[result]}

    def stores(self, statement: Statement) -> bool:
        """Writes the store if it can go straight from L0C."""
        sums = self._in_l0c.get(statement.detail.data)
        if sums is None or not self._is_plain(statement):
            return False
        self._writer.emit("store", "FIXP", [Held.of(sums)], None, access=statement, on_cube=True)
        return True

    def cast(self, source: Value, result: Value) -> None:
        if source in self._in_l0c and result.dtype.kind == "f":  # The fixpipe converts.
            self._in_l0c[result] = self._in_l0c[source]

    def through_gm(self, source: Buffer, like: Value, memory: str) -> Buffer:
        writer, from_cube = self._writer, source.memory == "L0C"
        held, target = Held.of(source), writer.buffer(like.dtype, like.shape, memory)
        pipe = "FIXP" if from_cube else "MTE3"
        if not writer.device.transfer.path(source.memory, memory):
            between = writer.buffer(like.dtype, like.shape, "WORKSPACE")
            writer.emit(f"{source.memory} to GM", pipe, [held], between, on_cube=from_cube)
            held, pipe, from_cube = Held.of(between), "MTE2", memory == "L1"
        writer.emit(f"to {memory}", pipe, [held], target, on_cube=from_cube)
        return target

    def offer(self, value: Value, block_of: Callable[[Value], Held]) -> None:
        """A block that was computed is brought to L1 once for each dot."""
        for dot in self._dots.get(value, ()):
            if (value, dot) not in self._in_l1:
                source = self._in_l0c.get(value) or block_of(value).buffer
                assert source is not None
                self._in_l1[value, dot] = self.through_gm(source, value, "L1")

    def dot(self, statement: Statement, held: Callable[[Value], Held]) -> Held:
        """Gives the result as it is in UB."""
        writer, (a, b, *start), (result,) = self._writer, statement.operands, statement.results
        start = [x for x in start if not self._is_zero(x)]
        sums = self._in_l0c.get(start[0]) if start and self._uses[start[0]] == 1 else None
        target = sums or writer.buffer(DType.FP32, result.shape, "L0C")
        is_int8 = a.dtype.bits == 8 and a.dtype.kind != "f"
        rate = "hf32" if statement.detail == "hf32" else "int8" if is_int8 else a.dtype
        work = CubeWork(rate, a.dtype, prod(a.shape[:-1]), a.shape[-1], b.shape[-1])
        operands = [Held.of(self._in_l1[self._untransposed(x), statement]) for x in (a, b)]
        writer.emit("dot", "CUBE", operands, target, work=(work,), updates=bool(sums), on_cube=True)
        product = Held.of(self.through_gm(target, result, "UB"))
        if start and not sums:
            return writer.apply("add", [product, held(start[0])], result.dtype)
        self._in_l0c[result] = target
        return product

    def accumulator(self, result: Value, parameter: Value, inflows: list[Value]) -> Buffer | None:
        """The place in L0C of what a loop carries, if it can stay there."""
        first, last = inflows
        known = self._in_l0c.get(first)
        if not ((known or self._is_zero(first)) and self._only_sums(parameter, last)):
            return None
        home = known or self._writer.buffer(DType.FP32, result.shape, "L0C")
        self._writer.emit("start block", "CUBE", (), home, updates=bool(known), on_cube=True)
        self._in_l0c |= dict.fromkeys((parameter, result), home)
        return home

    def _only_sums(self, parameter: Value, handed_on: Value) -> bool:
        """Whether a loop does nothing to what it carries but add dots to it."""
        while handed_on is not parameter:
            maker = self._code.makers.get(handed_on)
            if maker is None or self._uses[handed_on] != 1:
                return False
            if maker.op == "dot" and len(maker.operands) == 3:
                handed_on = maker.operands[2]
            elif maker.op == "for":
                _, (inner,), (first, last) = carried_by(maker)[maker.results.index(handed_on)]
                if not self._only_sums(inner, last):
                    return False
                handed_on = first
            else:
                return False
        return self._uses[parameter] == 1
