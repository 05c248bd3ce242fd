"""Chooses the instructions of a program, and the memory in which each block lies.

A block may be wanted in UB by vector work, or in L1 by a dot. Instructions are written for both,
and those that nothing reads are dropped afterwards.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import SCALAR, CubeWork, ScalarWork
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.stacks.triton.code.functions import ELEMENTWISE, FUNCTIONS
from ascendsim.ops.stacks.triton.code.statements import (
    CONTROL,
    Code,
    Scope,
    Statement,
    Value,
    carried_by,
    steering_of,
)
from ascendsim.ops.stacks.triton.compiler.machine import (
    CARRY,
    Buffer,
    Held,
    Mix,
    Nest,
    Steps,
    without_unused,
)
from ascendsim.ops.stacks.triton.compiler.transfers import TransferWriter, pattern_of
from ascendsim.ops.stacks.triton.compiler.vector import VectorWriter

OPERATION_NS = "scalar.operation_ns"
_ON_THE_SCALAR_UNIT = frozenset(
    "add sub mul quotient remainder and or xor not shift_left shift_right umulhi maximum minimum "
    "select lt le gt ge eq ne abs cast bitcast".split()
)
# The scalar loop of a scattered access does these itself, an element at a time.
_FOLLOWED_BY_ELEMENT = frozenset(
    "add sub mul div quotient remainder maximum minimum fmax fmin floor cast broadcast reshape "
    "arange".split()
)
_UNDER_A_LOCK = ("and", "or", "xor", "compare_exchange")  # No transfer does these on its way.
_OWN_FUNCTION = (
    "A reduce or scan with its own function is a scalar loop. Use tl.sum, tl.max or tl.cumsum."
)
_NO_HISTOGRAM = "The vector unit has no histogram. Compare with each bin, and sum."


def select_instructions(code: Code, device: Device) -> Steps:
    return without_unused(_Selector(code, device).steps_of(code.scope))


class _Selector:
    def __init__(self, code: Code, device: Device) -> None:
        self._code, self._writer = code, VectorWriter(device, Line("", 0))
        self._transfers = TransferWriter(code, self._writer)
        self._in_ub: dict[Value, Held] = {}
        # A loop's first value is made where it stands, and so outlives any loop around that one.
        self._filled: dict[Value, Held] = {}
        self._in_l1: dict[Value, Buffer] = {}
        self._in_l0c: dict[Value, Buffer] = {}
        self._uses = Counter(x for s in code.statements for x in s.operands)
        self._uses.update(x for s in code.statements for own in s.scopes for x in own.results)
        dots = (x for x in code.statements if x.op == "dot")
        self._multiplied = {self._untransposed(x) for dot in dots for x in dot.operands[:2]}

    def _untransposed(self, value: Value) -> Value:
        """The cube transposes an operand on its way to L0."""
        maker = self._code.makers.get(value)
        return maker.operands[0] if maker and maker.op == "permute" else value

    def _lazy(self, value: Value) -> Held:
        """What was broadcast is held at the size that it had before."""
        return self._in_ub.get(value) or Held.scalar(value)

    def _block(self, value: Value) -> Held:
        return self._writer.spread(self._lazy(value), value.shape)

    def steps_of(self, scope: Scope, ending: Sequence[tuple[Value, Buffer]] = ()) -> Steps:
        """`ending` are the values that it hands on, and where to."""
        writer, outer = self._writer, self._writer.steps
        writer.steps = []
        for parameter in scope.parameters:
            self._offer_to_cube(parameter)
        for statement in scope.statements:
            writer.line = statement.line
            writer.name = next((x.name for x in statement.results), "") or statement.op
            self._write(statement)
            for result in statement.results:
                self._offer_to_cube(result)
        for value, target in ending:
            self._carry(value, target)
        steps, writer.steps = writer.steps, outer
        return steps

    def _carry(self, value: Value, target: Buffer) -> None:
        if target.memory == "UB":
            work = (Mix("copy", target.dtype, target.shape),)
            source = self._filled.get(value) or self._block(value)
            self._writer.emit(CARRY, "VECTOR", [source], target, work=work)

    def _write(self, statement: Statement) -> None:
        op, results = statement.op, statement.results
        if op in CONTROL:
            self._control(statement)
        elif op == "load":
            self._load(statement)
        elif statement.writes:
            self._store(statement)
        elif op == "dot":
            self._dot(statement)
        elif op in ("print", "assert"):
            self._writer.emit(op, SCALAR, list(map(self._lazy, statement.operands)), None)
        elif op in ("barrier", "constant"):
            pass
        elif statement.scopes or any(x.shape for x in (*results, *statement.operands)):
            for result in results:
                self._in_ub[result] = self._of_blocks(statement, result)
        else:
            self._of_scalars(statement)

    def _of_scalars(self, statement: Statement) -> None:
        writer, op, operands = self._writer, statement.op, list(map(self._lazy, statement.operands))
        dtype = statement.results[0].dtype
        if op in FUNCTIONS and op not in _ON_THE_SCALAR_UNIT:  # It goes through UB as a block.
            found = writer.compute(op, FUNCTIONS[op].mix, operands, dtype, ())
            self._in_ub[statement.results[0]] = found
        else:
            writer.emit("scalar", SCALAR, operands, None, work=(ScalarWork(OPERATION_NS),))

    def _of_blocks(self, statement: Statement, result: Value) -> Held:
        writer, op, operands, detail = (
            self._writer,
            statement.op,
            statement.operands,
            statement.detail,
        )
        dtype, shape = result.dtype, result.shape
        if op == "broadcast":
            self._filled[result] = writer.spread(self._lazy(operands[0]), shape)
            return self._lazy(operands[0])
        if op in ELEMENTWISE:
            return self._elementwise(statement)
        if op == "arange":
            return writer.compute(op, "dup adds", (), dtype, shape)
        blocks = [self._block(x) for x in operands if x.shape] or [self._lazy(operands[0])]
        if op in ("reshape", "extract_slice"):
            return blocks[0]._replace(shape=shape)
        if statement.scopes or op == "histogram":
            why = _OWN_FUNCTION if statement.scopes else _NO_HISTOGRAM
            return writer.by_element(op, blocks, dtype, shape, why, False)
        if op == "permute":
            return writer.transpose(blocks[0], shape)
        if op == "reduce":
            return writer.reduce(detail.function, blocks[0], detail.axis, shape)
        if op == "arg_reduce":
            return writer.arg_reduce(blocks[0], detail.axis, shape)
        if op == "scan":
            return writer.scan(detail.function, blocks[0], detail.axis)
        if op == "sort":
            return writer.sort(blocks[0], detail[0])
        if op == "insert_slice":
            work = (Mix("copy", dtype, operands[1].shape),)
            return writer.compute(op, "", blocks, dtype, shape, work=work, is_flat=False)
        if op == "join":
            return writer.interleave(blocks, shape)
        scratch = writer.scratch(DType.INT32.bytes_of(shape[-1]) * (op == "gather"))
        mix = "copy" if op == "concatenate" else "gather"
        return writer.compute(op, mix, blocks, dtype, shape, False, scratch=scratch)

    def _elementwise(self, statement: Statement) -> Held:
        writer, op, (result,) = self._writer, statement.op, statement.results
        operands = statement.operands
        if op == "bitcast":
            return self._lazy(operands[0])._replace(dtype=result.dtype)
        if op == "cast":
            if operands[0] in self._in_l0c and result.dtype.kind == "f":  # The fixpipe converts.
                self._in_l0c[result] = self._in_l0c[operands[0]]
            return writer.cast(self._lazy(operands[0]), result.dtype)
        for a, b in (operands, operands[::-1]) if op == "mul" else ():
            maker = self._code.makers.get(b)  # a * (1 / c) becomes a / c.
            if maker and maker.op == "div" and self._code.constant(maker.operands[0]) == 1:
                op, operands = "div", (a, maker.operands[1])
                break
        is_int = operands[0].dtype.kind in "iu" and operands[0].dtype.bits == 32
        if op == "ne" and is_int and self._code.constant(operands[1]) == 0:
            return writer.is_not_zero(self._lazy(operands[0]))
        if op == "pow" and self._code.constant(operands[1]) == 2:
            op, operands = "mul", operands[:1] * 2
        return writer.apply(op, list(map(self._lazy, operands)), result.dtype)

    def _indices(self, scattered: Value | None) -> list[Held]:
        found, pending, seen = [], [scattered] if scattered else [], set()
        while pending:
            if (value := pending.pop()) in seen or not value.shape:
                continue
            seen.add(value)
            maker = self._code.makers.get(value)
            if maker and maker.op in _FOLLOWED_BY_ELEMENT:
                pending += maker.operands
            else:
                found.append(self._lazy(value))
        return found

    def _load(self, statement: Statement) -> None:
        access, writer, (result,) = statement.detail, self._writer, statement.results
        if not access.shape:
            work = (ScalarWork("scalar.gm_read_ns"),)
            writer.emit("load", SCALAR, (), None, work=work, access=statement)
            return
        mask, other = (x and self._lazy(x) for x in (access.mask, access.data))
        self._in_ub[result] = self._transfers.load(
            statement, self._indices(access.scattered), mask, other, result in self._multiplied
        )
        if result in self._multiplied and self._is_plain(statement):
            block = self._in_l1[result] = writer.buffer(access.dtype, access.shape, "L1")
            writer.emit("load", "MTE2", (), block, access=statement, on_cube=True)

    def _is_plain(self, statement: Statement) -> bool:
        """Whether the cube's own pipes can move it."""
        access = statement.detail
        return pattern_of(access, self._code) == "dense" and not access.mask

    def _store(self, statement: Statement) -> None:
        access, writer = statement.detail, self._writer
        if (sums := self._in_l0c.get(access.data)) and self._is_plain(statement):
            writer.emit("store", "FIXP", [Held.of(sums)], None, access=statement, on_cube=True)
            return
        indices, mask = self._indices(access.scattered), access.mask and self._lazy(access.mask)
        data = self._lazy(access.data)
        for old in statement.results:
            self._in_ub[old] = self._transfers.load(statement, indices, None, None)
        if access.combine in _UNDER_A_LOCK:
            found = self._transfers.load(statement, indices, None, None)
            if access.expected:
                is_equal = writer.apply("eq", [found, self._lazy(access.expected)], DType.BOOL)
                data = writer.apply("select", [is_equal, data, found], access.dtype)
            else:
                data = writer.apply(access.combine, [found, data], access.dtype)
        self._transfers.store(statement, data, indices, mask)

    def _through_gm(self, source: Buffer, like: Value, memory: str) -> Buffer:
        """Between a cube core and its vector cores."""
        writer, from_cube = self._writer, source.memory == "L0C"
        held, target = Held.of(source), writer.buffer(like.dtype, like.shape, memory)
        pipe = "FIXP" if from_cube else "MTE3"
        if not writer.device.transfer.path(source.memory, memory):
            between = writer.buffer(like.dtype, like.shape, "WORKSPACE")
            writer.emit(f"{source.memory} to GM", pipe, [held], between, on_cube=from_cube)
            held, pipe, from_cube = Held.of(between), "MTE2", memory == "L1"
        writer.emit(f"to {memory}", pipe, [held], target, on_cube=from_cube)
        return target

    def _offer_to_cube(self, value: Value) -> None:
        if value in self._multiplied and value not in self._in_l1:
            source = self._in_l0c.get(value) or self._block(value).buffer
            assert source is not None
            self._in_l1[value] = self._through_gm(source, value, "L1")

    def _is_zero(self, value: Value) -> bool:
        maker = self._code.makers.get(value)
        return bool(
            maker and maker.op == "broadcast" and self._code.constant(maker.operands[0]) == 0
        )

    def _dot(self, statement: Statement) -> None:
        writer, (a, b, *start), (result,) = self._writer, statement.operands, statement.results
        start = [x for x in start if not self._is_zero(x)]
        sums = self._in_l0c.get(start[0]) if start and self._uses[start[0]] == 1 else None
        target = sums or writer.buffer(DType.FP32, result.shape, "L0C")
        rate = (
            "hf32"
            if statement.detail == "hf32"
            else "int8"
            if a.dtype.bits == 8 and a.dtype.kind != "f"
            else a.dtype
        )
        work = CubeWork(rate, a.dtype, prod(a.shape[:-1]), a.shape[-1], b.shape[-1])
        operands = [Held.of(self._in_l1[self._untransposed(x)]) for x in (a, b)]
        writer.emit("dot", "CUBE", operands, target, work=(work,), updates=bool(sums), on_cube=True)
        product = Held.of(self._through_gm(target, result, "UB"))
        if start and not sums:
            self._in_ub[result] = writer.apply("add", [product, self._lazy(start[0])], result.dtype)
        else:
            self._in_l0c[result], self._in_ub[result] = target, product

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

    def _control(self, statement: Statement) -> None:
        writer, homes = self._writer, dict[Value, Buffer]()
        for result, parameters, inflows in carried_by(statement):
            if not result.shape:
                continue
            writer.name = result.name or "a carried block"
            first = inflows[0]
            can_stay = parameters and (self._is_zero(first) or first in self._in_l0c)
            if can_stay and self._only_sums(parameters[0], inflows[1]):
                home = self._in_l0c.get(first) or writer.buffer(DType.FP32, result.shape, "L0C")
                writer.emit(
                    "start block", "CUBE", (), home, updates=first in self._in_l0c, on_cube=True
                )
                self._in_l0c |= dict.fromkeys((*parameters, result), home)
            else:
                home = writer.buffer(result.dtype, result.shape)
                self._in_ub |= dict.fromkeys((*parameters, result), Held.of(home))
                if parameters:
                    self._carry(first, home)
            homes[result] = home
        steering = [self._lazy(x) for x in steering_of(statement) if x in self._in_ub]
        writer.emit("branch", SCALAR, steering, None, work=(ScalarWork(OPERATION_NS),))
        scopes = []
        for n, scope in enumerate(statement.scopes):
            is_test = statement.op == "while" and n == 0
            pairs = () if is_test else zip(scope.results, statement.results, strict=True)
            scopes.append(self.steps_of(scope, [(x, homes[to]) for x, to in pairs if to in homes]))
        writer.steps.append(Nest(statement, tuple(scopes)))
        writer.line = statement.line
        for result, home in homes.items():
            if home.memory == "L0C":
                writer.name = home.name
                self._in_ub[result] = Held.of(self._through_gm(home, result, "UB"))
