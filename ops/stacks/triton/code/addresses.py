"""Turns blocks of addresses into strides, and masks into boxes, as the compiler's adapter does.

What it can turn needs no buffer and no instruction: it becomes a transfer's offset and length.
It takes only the forms that the real adapter takes, so `i < n` is a box and `n > i` is not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.stacks.triton.code.builder import CodeBuilder, kept_axes
from ascendsim.ops.stacks.triton.code.statements import Access, Box, Statement, Value

_WIDE = DType.INT64


class _Strided(NamedTuple):
    """Element i is base + sum(i * strides) + scattered[i]. All are int64."""

    base: Value
    strides: tuple[Value, ...]
    scattered: Value | None = None


class _Counter(NamedTuple):
    """A block that counts up from `first` along one axis."""

    first: Value
    axis: int


class Addresses:
    def __init__(self, builder: CodeBuilder) -> None:
        self._builder = builder

    def _number(self, number: int) -> Value:
        return self._builder.constant(number, _WIDE)

    def access(self, dtype: DType, pointers: Value, mask: Value | None, writes: bool) -> Access:
        shape = pointers.shape
        base, strides, scattered = self._strided(pointers, len(shape), {})
        whole = self._whole(shape)
        # A load from irregular addresses computes its whole mask as data.
        box = None if mask is None or (scattered and not writes) else self._box(mask, shape)
        left = None if box or mask is None else self._builder.broadcast(mask, shape)
        return Access(dtype, shape, base, strides, box or whole, scattered, left)

    def _whole(self, shape: Shape) -> Box:
        always = self._builder.constant(True, DType.BOOL)
        return Box((self._number(0),) * len(shape), tuple(map(self._number, shape)), always)

    def _strided(self, value: Value, rank: int, seen: dict[Value, _Strided]) -> _Strided:
        builder, zero = self._builder, self._number(0)
        if not value.shape:
            return _Strided(builder.cast(value, _WIDE), (zero,) * rank)
        if value not in seen:
            maker = builder.makers.get(value)
            found = maker and self._of_statement(maker, seen)
            if found is None and value.elements == 1:
                found = self._strided(builder.reshape(value, ()), rank, seen)
            seen[value] = found or _Strided(zero, (zero,) * rank, builder.cast(value, _WIDE))
        return seen[value]

    def _of_statement(self, maker: Statement, seen: dict[Value, _Strided]) -> _Strided | None:
        builder, op, shape = self._builder, maker.op, maker.results[0].shape
        if op == "arange":
            return _Strided(self._number(maker.detail), (self._number(int(shape[0] > 1)),))
        if op not in ("broadcast", "cast", "reshape", "permute", "add", "sub", "mul") or any(
            x.dtype.kind not in "iu" for x in maker.operands
        ):
            return None
        source, *others = maker.operands
        if op == "cast" and not _keeps_addresses(source.dtype, maker.results[0].dtype):
            return None
        if op == "mul" and not source.shape:
            source, others = others[0], [source]
        if op in ("mul", "sub") and others[0].shape:  # Only a scalar may scale or be taken away.
            return None
        first = self._strided(source, len(source.shape or shape), seen)
        if op == "reshape":
            return self._reshaped(first, source.shape, shape)
        if op == "permute":
            strides = tuple(first.strides[axis] for axis in maker.detail)
            rest = first.scattered and builder.permute(first.scattered, maker.detail)
            return _Strided(first.base, strides, rest)
        if not others:
            return first
        second = self._strided(others[0], len(shape), seen)
        if op == "mul":
            second = _Strided(second.base, (second.base,) * len(shape))
            rest = first.scattered and builder.apply(op, first.scattered, second.base)
        elif first.scattered and second.scattered:
            rest = builder.apply(op, first.scattered, second.scattered)
        else:
            rest = first.scattered or second.scattered
        pairs = zip((first.base, *first.strides), (second.base, *second.strides), strict=True)
        base, *steps = (builder.apply(op, a, b) for a, b in pairs)
        return _Strided(base, tuple(steps), rest)

    def _reshaped(self, form: _Strided, old: Shape, new: Shape) -> _Strided | None:
        if (axes := kept_axes(old, new)) is None:
            return None
        strides = tuple(self._number(0) if axis is None else form.strides[axis] for axis in axes)
        if rest := form.scattered:
            rest = self._builder.reshape(
                rest, tuple(1 if axis is None else rest.shape[axis] for axis in axes)
            )
        return _Strided(form.base, strides, rest)

    def _counter(self, value: Value) -> _Counter | None:
        builder, maker = self._builder, self._builder.makers.get(value)
        if maker is None or not value.shape or value.dtype.kind not in "iu":
            return None
        if maker.op == "arange":
            return _Counter(self._number(maker.detail), 0)
        blocks = [x for x in maker.operands if x.shape]
        if maker.op not in ("add", "cast", "reshape", "broadcast") or len(blocks) != 1:
            return None
        if (inner := self._counter(blocks[0])) is None:
            return None
        if maker.op == "reshape":
            axes = kept_axes(blocks[0].shape, value.shape)
            if axes is None or value.elements == 1:
                return None if axes is None else inner._replace(axis=0)
            return inner._replace(axis=axes.index(inner.axis)) if inner.axis in axes else None
        if maker.op == "cast":
            return inner if _keeps_addresses(blocks[0].dtype, value.dtype) else None
        if maker.op == "broadcast":
            return inner if blocks[0].shape[inner.axis] == value.shape[inner.axis] else None
        (scalar,) = (x for x in maker.operands if not x.shape)
        return inner._replace(
            first=builder.apply(maker.op, inner.first, builder.cast(scalar, _WIDE))
        )

    def _box(self, mask: Value, shape: Shape) -> Box | None:
        """`mask` has the rank of `shape`, or none."""
        builder, whole = self._builder, self._whole(shape)
        mask = builder.unbroadcast(builder.broadcast(mask, shape))
        if mask.elements == 1 and not (mask.shape and builder.makers.get(mask)):
            return whole._replace(enabled=builder.reshape(mask, ()))
        if (maker := builder.makers.get(mask)) is None:
            return None
        if maker.op == "and":
            first, second = (self._box(x, shape) for x in maker.operands)
            return first and second and self._meet(first, second)
        if maker.op == "reshape":
            source = maker.operands[0]
            axes = kept_axes(source.shape, mask.shape)
            inner = None if axes is None else self._box(source, source.shape)
            return (inner and axes and self._spread(inner, axes, whole)) or None
        if maker.op not in ("lt", "le", "ge", "eq") or maker.operands[1].shape:
            return None
        counter = self._counter(maker.operands[0])
        return counter and self._bounded(maker, counter, whole)

    def _bounded(self, comparison: Statement, counter: _Counter, whole: Box) -> Box:
        builder, op, axis = self._builder, comparison.op, counter.axis
        limit = builder.cast(comparison.operands[1], _WIDE)
        if comparison.results[0].shape[axis] == 1:
            return whole._replace(enabled=builder.apply(op, counter.first, limit))
        at = builder.apply("sub", limit, counter.first)
        lows, highs = list(whole.lows), list(whole.highs)
        if op in ("ge", "eq"):
            lows[axis] = at
        if op != "ge":
            highs[axis] = builder.apply("add", at, self._number(int(op != "lt")))
        return whole._replace(lows=tuple(lows), highs=tuple(highs))

    def _spread(self, inner: Box, axes: list[int | None], whole: Box) -> Box:
        """The same box, after axes were added to its block."""

        def moved(own: tuple[Value, ...], default: tuple[Value, ...]) -> tuple[Value, ...]:
            return tuple(default[n] if old is None else own[old] for n, old in enumerate(axes))

        return Box(moved(inner.lows, whole.lows), moved(inner.highs, whole.highs), inner.enabled)

    def _meet(self, first: Box, second: Box) -> Box:
        def tighter(op: str) -> Callable[[Value, Value], Value]:
            return lambda a, b: a if a is b else self._builder.apply(op, a, b)

        return Box(
            tuple(map(tighter("maximum"), first.lows, second.lows)),
            tuple(map(tighter("minimum"), first.highs, second.highs)),
            self._builder.apply("and", first.enabled, second.enabled),
        )


def _keeps_addresses(source: DType, target: DType) -> bool:
    """The adapter computes addresses in 64 bits, and passes over casts that rarely change one."""
    return target.bits >= min(32, source.bits) and target.kind in "iu"
