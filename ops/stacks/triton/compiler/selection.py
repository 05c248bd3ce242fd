"""Chooses the instructions of a program, and the memory in which each block lies.

A block may be wanted in UB by vector work, or in L1 by a dot. Instructions are written for both,
and those that nothing reads are dropped afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import SCALAR, ScalarWork
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.stacks.triton.code.functions import ELEMENTWISE, FUNCTIONS
from ascendsim.ops.stacks.triton.code.statements import (
    CONTROL,
    Code,
    Scope,
    Statement,
    Value,
    carried_by,
)
from ascendsim.ops.stacks.triton.compiler import reductions, rewrites
from ascendsim.ops.stacks.triton.compiler.cube import CubeWriter
from ascendsim.ops.stacks.triton.compiler.machine import (
    CARRY,
    Buffer,
    Held,
    Mix,
    Nest,
    Steps,
    without_unused,
)
from ascendsim.ops.stacks.triton.compiler.transfers import TransferWriter
from ascendsim.ops.stacks.triton.compiler.vector import VectorWriter

OPERATION_NS = "scalar.operation_ns"
_ON_THE_SCALAR_UNIT = frozenset(
    "add sub mul quotient remainder and or xor not shift_left shift_right umulhi maximum minimum "
    "select lt le gt ge eq ne abs cast bitcast".split()
)
_UNDER_A_LOCK = ("and", "or", "xor", "compare_exchange")  # No transfer does these on its way.
_OWN_FUNCTION = (
    "A reduce or scan with its own function is a scalar loop. Use tl.sum, tl.max or tl.cumsum."
)
_NO_HISTOGRAM = "The vector unit has no histogram. Compare with each bin, and sum."


def select_instructions(code: Code, device: Device) -> Steps:
    writer = VectorWriter(device)
    body = _Selector(code, writer).steps_of(code.scope, None)
    return without_unused([*writer.steps, *body])


class _Selector:
    def __init__(self, code: Code, writer: VectorWriter) -> None:
        self._code, self._writer = code, writer
        self._uses = code.scope.uses
        self._transfers = TransferWriter(code, writer)
        self._cube = CubeWriter(code, writer, self._uses)
        self._in_ub: dict[Value, Held] = {}
        self._for_addresses: dict[Value, Held] = {}  # Indices that are data too are loaded twice.
        self._searched: dict[tuple[Value, int, Line], Held] = {}  # An argmax finds the value too.

    def _lazy(self, value: Value) -> Held:
        """What was broadcast is held at the size that it had before."""
        return self._in_ub.get(value) or Held.scalar(value)

    def _block(self, value: Value) -> Held:
        return self._writer.spread(self._lazy(value), value.shape)

    def steps_of(
        self, scope: Scope, owner: Statement | None, ending: Sequence[tuple[Value, Buffer]] = ()
    ) -> Steps:
        """`ending` are the blocks that it hands on, and where to."""
        writer, is_branch = self._writer, owner is not None and owner.op == "if"
        with writer.scope(is_loop=owner is not None and not is_branch) as steps:
            for parameter in scope.parameters:
                writer.defines(self._lazy(parameter))
                self._cube.offer(parameter, self._block)
            for statement in scope.statements:
                writer.line = statement.line
                writer.name = next((x.name for x in statement.results), "") or statement.op
                self._write(statement)
                for result in statement.results:
                    self._define(result, statement)
            for value, target in ending:
                self._carry(value, target, is_branch)
        return steps

    def _define(self, result: Value, statement: Statement) -> None:
        if not result.shape and (found := self._in_ub.pop(result, None)):
            # A scalar that vector work has left in UB goes to a register at once.
            self._writer.emit("scalar", SCALAR, [found], None, work=(ScalarWork(OPERATION_NS),))
        if statement.op in CONTROL or not (result.shape or statement.op == "constant"):
            self._writer.defines(self._lazy(result))
        self._cube.offer(result, self._block)

    def _carry(self, value: Value, target: Buffer, aliases: bool = False) -> None:
        if target.memory == "UB":
            work, source = (Mix("copy", target.dtype, target.shape),), self._block(value)
            self._writer.emit(CARRY, "VECTOR", [source], target, work=work, aliases=aliases)

    def _write(self, statement: Statement) -> None:
        op, results = statement.op, statement.results
        if op in CONTROL:
            self._control(statement)
        elif op == "load":
            self._load(statement)
        elif statement.writes:
            self._store(statement)
        elif op == "dot":
            self._in_ub[results[0]] = self._cube.dot(statement, self._lazy)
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
            writer.spread(self._lazy(operands[0]), shape)  # If it is wanted, it is made here.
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
            return reductions.transpose(writer, blocks[0], shape)
        if op == "reduce":
            return self._reduce(statement)
        if op == "arg_reduce":
            found = reductions.arg_reduce(writer, blocks[0], detail.axis, shape)
            return self._searched.setdefault((operands[0], detail.axis, statement.line), found)
        if op == "scan":
            return reductions.scan(writer, detail.function, blocks[0], detail.axis)
        if op == "sort":
            return reductions.sort(writer, blocks[0], detail[0])
        if op == "insert_slice":
            work = (Mix("copy", dtype, operands[1].shape),)
            return writer.compute(op, "", blocks, dtype, shape, work=work, is_flat=False)
        if op == "join":
            return reductions.interleave(writer, blocks, shape)
        scratch = writer.scratch(DType.INT32.bytes_of(shape[-1]) * (op == "gather"))
        mix = "copy" if op == "concatenate" else "gather"
        return writer.compute(op, mix, blocks, dtype, shape, False, scratch=scratch)

    def _elementwise(self, statement: Statement) -> Held:
        writer, op, (result,) = self._writer, statement.op, statement.results
        operands = statement.operands
        if op == "bitcast":
            return self._lazy(operands[0])._replace(dtype=result.dtype)
        if op == "cast":
            self._cube.cast(operands[0], result)
            return writer.cast(self._lazy(operands[0]), result.dtype)
        special = rewrites.simplified(self._code, statement, writer, self._lazy)
        return special or writer.apply(op, list(map(self._lazy, operands)), result.dtype)

    def _reduce(self, statement: Statement) -> Held:
        (operand,), (result,), fold = statement.operands, statement.results, statement.detail
        if found := self._searched.get((operand, fold.axis, statement.line)):
            return found._replace(dtype=result.dtype)
        merged = rewrites.merged_reduction(self._code, statement, self._uses)
        block, axis = self._block(merged or operand), fold.axis
        if merged not in (None, operand):
            folded = prod(block.shape) // result.elements
            block, axis = block._replace(shape=(*result.shape, folded)), len(result.shape)
        return reductions.reduce(
            self._writer, fold.function, block, axis, result.shape, bool(merged)
        )

    def _load(self, statement: Statement) -> None:
        access, writer, (result,) = statement.detail, self._writer, statement.results
        if not access.shape:
            work = (ScalarWork("scalar.gm_read_ns"),)
            writer.emit("load", SCALAR, (), None, work=work, access=statement)
            return
        mask, other = (x and self._lazy(x) for x in (access.mask, access.data))
        if access.dtype.kind in "iu" and not (mask or access.scattered):
            self._for_addresses[result] = self._transfers.load(statement, (), None, None)
        self._in_ub[result] = self._transfers.load(
            statement, self._by_element(access.scattered), mask, other
        )
        self._cube.load(statement)

    def _by_element(self, *values: Value | None) -> list[Held]:
        sources = rewrites.sources_by_element(self._code, *values)
        found = (self._for_addresses.get(x) or self._lazy(x) for x in sources)
        return [x for x in found if x.buffer]

    def _store(self, statement: Statement) -> None:
        access, writer, transfers = statement.detail, self._writer, self._transfers
        if self._cube.stores(statement):
            return
        indices, data = self._by_element(access.scattered), self._lazy(access.data)
        for old in statement.results:
            self._in_ub[old] = transfers.load(statement, indices, None, None)
        if transfers.is_scatter(access):
            others = self._by_element(access.data, access.mask, access.expected)
            transfers.scatter(statement, [*others, *indices])
            return
        if access.combine in _UNDER_A_LOCK:
            found = transfers.load(statement, indices, None, None)
            if access.expected:
                is_equal = writer.apply("eq", [found, self._lazy(access.expected)], DType.BOOL)
                data = writer.apply("select", [is_equal, data, found], access.dtype)
            else:
                data = writer.apply(access.combine, [found, data], access.dtype)
        transfers.store(statement, data, indices, access.mask and self._lazy(access.mask))

    def _control(self, statement: Statement) -> None:
        writer, homes = self._writer, dict[Value, Buffer]()
        for result, parameters, inflows in carried_by(statement):
            if not result.shape:
                continue
            writer.name = result.name or "a carried block"
            home = self._cube.accumulator(result, parameters[0], inflows) if parameters else None
            if home is None:
                home = writer.buffer(result.dtype, result.shape)
                self._in_ub |= dict.fromkeys((*parameters, result), Held.of(home))
                if parameters and rewrites.is_overwritten(
                    self._code, statement, parameters[0], inflows[1], self._uses
                ):
                    self._in_ub[first := Value(home.dtype, home.shape)] = Held(None, home.dtype)
                    self._carry(first, home)
                elif parameters:
                    self._carry(inflows[0], home)
            homes[result] = home
        writer.emit("branch", SCALAR, (), None, work=(ScalarWork(OPERATION_NS),))
        scopes = []
        for n, scope in enumerate(statement.scopes):
            is_test = statement.op == "while" and n == 0
            pairs = () if is_test else zip(scope.results, statement.results, strict=True)
            ending = [(x, homes[to]) for x, to in pairs if to in homes]
            scopes.append(self.steps_of(scope, statement, ending))
        writer.steps.append(Nest(statement, tuple(scopes)))
        writer.line = statement.line
        for result, home in homes.items():
            if home.memory == "L0C":
                writer.name = home.name
                self._in_ub[result] = Held.of(self._cube.through_gm(home, result, "UB"))
