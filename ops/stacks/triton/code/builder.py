"""Writes code, and tidies it as Triton's passes do: constants are folded, equal expressions are
shared, and what does not change in a loop is moved out of it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, need
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import Shape, broadcast, pad_rank, shape_text
from ascendsim.ops.stacks.triton.code.functions import FUNCTIONS, elementwise_values
from ascendsim.ops.stacks.triton.code.statements import Scope, Statement, Value

MAX_BLOCK_ELEMENTS = 1 << 20  # Triton's own limit.
MAX_STATEMENTS = 500_000
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "quotient": 1, "or": 0, "xor": 0}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


@dataclass
class OpenScope:
    parameters: tuple[Value, ...]
    is_loop: bool
    statements: list[Statement] = field(default_factory=list)
    known: dict[Hashable, Statement] = field(default_factory=dict)

    def closed(self, results: Sequence[Value] = ()) -> Scope:
        return Scope(self.parameters, tuple(self.statements), tuple(results))


class CodeBuilder:
    def __init__(self, line: Line) -> None:
        self.line = line
        self.makers: dict[Value, Statement] = {}
        self._open: list[OpenScope] = []
        self._depths: dict[Value, int] = {}
        self._numbers = count()
        self._epoch = 0  # Two loads of one address are the same only within one epoch.

    @contextmanager
    def scope(self, parameters: Sequence[Value] = (), is_loop: bool = False) -> Iterator[OpenScope]:
        self._depths |= dict.fromkeys(parameters, len(self._open))
        self._open.append(OpenScope(tuple(parameters), is_loop))
        self._epoch += 1
        try:
            yield self._open[-1]
        finally:
            self._open.pop()
            self._epoch += 1

    def is_outside(self, value: Value) -> bool:
        """Whether it was made before the innermost scope began."""
        return self._depths[value] < len(self._open) - 1

    def emit(
        self,
        op: str,
        operands: Sequence[Value],
        results: Sequence[Value] = (),
        detail: Any = None,
        scopes: Sequence[Scope] = (),
        depth: int = -1,
    ) -> Statement:
        """Where it stands, whatever else computes the same."""
        number, depth = next(self._numbers), depth % len(self._open)
        if number > MAX_STATEMENTS:
            raise InputError(
                f"the kernel unrolls to over {MAX_STATEMENTS:,} statements. Use range in place of "
                "tl.static_range."
            )
        made = Statement(
            number, op, tuple(operands), tuple(results), self.line, detail, tuple(scopes)
        )
        self._open[depth].statements.append(made)
        self._epoch += made.writes
        for result in results:
            if result.shape and result.elements > MAX_BLOCK_ELEMENTS:
                raise InputError(
                    f"a block of {shape_text(result.shape)} has more than Triton's limit of "
                    f"{MAX_BLOCK_ELEMENTS:,} elements. Use a smaller block, and loop over it."
                )
            self.makers[result], self._depths[result] = made, depth
        return made

    def pure(
        self,
        op: str,
        operands: Sequence[Value],
        dtype: DType,
        shape: Shape = (),
        detail: Hashable = None,
        stays: bool = False,
    ) -> Value:
        """One that may fail or read memory `stays` inside its loop."""
        named = repr(detail) if op == "constant" else detail  # 0.0 and -0.0 are equal as keys.
        key = op, tuple(operands), dtype, shape, named, self._epoch * (op == "load")
        for scope in self._open:
            if key in scope.known:
                return scope.known[key].results[0]
        depth, least = len(self._open) - 1, max([0, *[self._depths[x] for x in operands]])
        is_constant = op == "constant" or (
            op == "broadcast" and self.constant_of(operands[0]) is not None
        )
        while depth > least and (is_constant or (self._open[depth].is_loop and not stays)):
            depth -= 1
        made = self.emit(op, operands, [Value(dtype, shape)], detail, depth=depth)
        self._open[depth].known[key] = made
        return made.results[0]

    def constant(self, number: Any, dtype: DType) -> Value:
        if dtype.kind in "iu":
            low = int(dtype.limits[0])
            number = (int(number) - low) % (1 << dtype.bits) + low
        return self.pure("constant", (), dtype, (), bool(number) if dtype.kind == "b" else number)

    def constant_of(self, value: Value) -> Any:
        """None unless it is a scalar that is known now."""
        maker = self.makers.get(value)
        return maker.detail if maker and maker.op == "constant" else None

    def unbroadcast(self, value: Value) -> Value:
        maker = self.makers.get(value)
        return maker.operands[0] if maker and maker.op == "broadcast" else value

    def broadcast(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        need(
            broadcast([value.shape, shape]) == shape,
            f"a block of {shape_text(value.shape)} cannot be broadcast to {shape_text(shape)}.",
        )
        value = self.unbroadcast(value)
        if value.shape:
            value = self.reshape(value, pad_rank(value.shape, len(shape)))
        if value.shape == shape:
            return value
        return self.pure("broadcast", [value], value.dtype, shape)

    def reshape(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        source = self.unbroadcast(value)
        if not source.shape:
            return self.broadcast(source, shape)
        if source is not value and (axes := kept_axes(value.shape, shape)) is not None:
            small = tuple(1 if axis is None else source.shape[axis] for axis in axes)
            return self.broadcast(self.reshape(source, small), shape)
        return self.pure("reshape", [value], value.dtype, shape)

    def permute(self, value: Value, order: Shape) -> Value:
        shape, source = tuple(value.shape[axis] for axis in order), self.unbroadcast(value)
        if source is not value:
            return self.broadcast(self.permute(source, order) if source.shape else source, shape)
        if (maker := self.makers.get(value)) and maker.op == "permute":
            return self.permute(maker.operands[0], tuple(maker.detail[axis] for axis in order))
        if (moved := [axis for axis in order if value.shape[axis] > 1]) == sorted(moved):
            return self.reshape(value, shape)
        return self.pure("permute", [value], value.dtype, shape, order)

    def cast(
        self, value: Value, dtype: DType, mode: str = "NONE", saturates: bool = False
    ) -> Value:
        if value.dtype is dtype:
            return value
        if dtype is DType.BOOL:
            return self.apply("ne", value, self.constant(0, value.dtype))
        return self.apply("cast", value, dtype=dtype, detail=(mode, saturates))

    def apply(
        self, op: str, *operands: Value, dtype: DType | None = None, detail: Hashable = None
    ) -> Value:
        """An elementwise function. It is computed before a broadcast, on as little as may be."""
        dtype = dtype or (DType.BOOL if FUNCTIONS[op].gives_bool else operands[-1].dtype)
        shape = broadcast([x.shape for x in operands])
        if shape is None:
            shapes = " and ".join(shape_text(x.shape) for x in operands if x.shape)
            raise InputError(f"blocks of {shapes} do not broadcast. Give them equal extents.")
        if shape:
            sources = map(self.unbroadcast, operands)
            operands = tuple(
                self.reshape(x, pad_rank(x.shape, len(shape))) if x.shape else x for x in sources
            )
        found = self._simplified(op, operands, dtype, detail)
        if found is None:
            least = broadcast([x.shape for x in operands]) or ()
            found = self.pure(op, operands, dtype, least, detail)
        return self.broadcast(found, shape)

    def _simplified(
        self, op: str, operands: Sequence[Value], dtype: DType, detail: Hashable
    ) -> Value | None:
        known = [self.constant_of(x) for x in operands]
        if None not in known:
            with np.errstate(all="ignore"):
                arrays = [constant_array(n, x.dtype) for n, x in zip(known, operands, strict=True)]
                return self.constant(elementwise_values(op, arrays, dtype, detail).item(), dtype)
        if op == "select" and known[0] is not None:
            return operands[1 if known[0] else 2]
        if len(operands) != 2:
            return None
        for other, number in [(0, known[1]), *[(1, known[0])] * (op in _COMMUTATIVE)]:
            if number is None or (dtype.kind == "f" and (op, number) != ("mul", 1)):
                continue
            if number == _RIGHT_IDENTITIES.get(op) or (op, number, dtype.kind) == ("and", 1, "b"):
                return operands[other]
            if op in ("mul", "and") and number == 0:
                return operands[1 - other]
        return None


def constant_array(number: Any, dtype: DType) -> Any:
    """With one element."""
    return np.array([number], np.float64 if dtype.kind == "f" else dtype.numpy).astype(dtype.numpy)


def kept_axes(old: Shape, new: Shape) -> list[int | None] | None:
    """If a reshape only adds or drops axes of extent 1: the old axis that each new one is."""
    if [n for n in old if n != 1] != [n for n in new if n != 1]:
        return None
    axes = (axis for axis, extent in enumerate(old) if extent != 1)
    return [None if extent == 1 else next(axes) for extent in new]
