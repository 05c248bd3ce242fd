"""A kernel's run-time values. Their operators write code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt, need
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.rules.rule import ONE_RELEASE
from ascendsim.ops.stacks.triton.code.builder import CodeBuilder
from ascendsim.ops.stacks.triton.code.statements import Value
from ascendsim.triton.language.types import (
    DTYPES,
    dtype,
    need_dtype,
    pointer_type,
    promoted,
    type_of_number,
    unwrapped,
)


@dataclass
class Compilation:
    """The kernel that is being read."""

    builder: CodeBuilder
    call: Callable[..., Any]  # Inlines a jit function.
    asserts: bool  # As on the chip, only when debugging.
    findings: list[Finding] = field(default_factory=list)
    printed: dict[str, None] = field(default_factory=dict)  # By static_print.


compiling: ContextVar[Compilation] = ContextVar("compiling")
METHODS: dict[str, Callable[..., Any]] = {}  # Functions that can also be called as x.name(...).


def compilation() -> Compilation:
    if (found := compiling.get(None)) is None:
        raise InputError("triton.language works only inside a @triton.jit function.")
    return found


def builder() -> CodeBuilder:
    return compilation().builder


def warn_of_release(what: str) -> None:
    """Of what has a clear meaning, so that a later release may well take it."""
    message = f"triton-ascend 3.2.0 refuses {what}"
    finding = Finding("source", "warning", "compiler", message, ONE_RELEASE)
    compilation().findings.append(builder().line.holding(finding))


class tensor:
    """A scalar or a block. `handle` is its value in the code."""

    __slots__ = ("dtype", "handle", "was_bool")

    def __init__(self, handle: Value, type: dtype | None = None, was_bool: bool = False) -> None:
        self.handle, self.dtype = handle, type or DTYPES[handle.dtype]
        self.was_bool = was_bool  # Triton-Ascend loads bool as int8, and remembers it.

    @property
    def shape(self) -> Shape:
        return self.handle.shape

    @property
    def numel(self) -> int:
        return self.handle.elements

    @property
    def type(self) -> dtype:
        return self.dtype

    @property
    def is_pointer(self) -> bool:
        return isinstance(self.dtype, pointer_type)

    @property
    def T(self) -> Any:
        return METHODS["trans"](self)

    def holding(self, handle: Value) -> tensor:
        """The same elements, arranged otherwise."""
        return tensor(handle, self.dtype, self.was_bool)

    def __getattr__(self, name: str) -> Any:
        if name not in METHODS:
            raise AttributeError(f"a tensor has no {name}.")
        return partial(METHODS[name], self)

    def __getitem__(self, index: Any) -> tensor:
        shape = list(self.shape)
        for axis, item in enumerate(index if isinstance(index, tuple) else (index,)):
            need(
                item is None or (isinstance(item, slice) and item == slice(None)),
                "a block is indexed only by None and `:`. For a part of it, use tl.extract_slice "
                "or tl.get_element.",
            )
            shape[axis:axis] = [1] * (item is None)
        return self.holding(builder().reshape(self.handle, tuple(shape)))

    def __iter__(self) -> Any:
        raise InputError("a tensor cannot be unpacked or iterated over. Use tl.split.")

    def __bool__(self) -> bool:
        raise InputError("this must be known when the kernel is compiled. Make it a tl.constexpr.")

    def __index__(self) -> int:
        raise InputError(
            "a size must be known when the kernel is compiled. Declare it as `NAME: tl.constexpr`."
        )

    def __neg__(self) -> tensor:
        return binary("sub", 0, self)

    def __pos__(self) -> tensor:
        return self

    def __invert__(self) -> tensor:
        need(not self.dtype.is_floating(), f"~ takes no {self.dtype}.")
        source = truth(self) if self.was_bool else self
        return tensor(builder().apply("not", source.handle))

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"

    __hash__ = object.__hash__

    if TYPE_CHECKING:  # They are set below, from a table.
        __add__: Any
        __mul__: Any
        __ge__: Any
        __lt__: Any


class Several(tuple[Any, ...]):
    """Several values under one name. Triton 3.2 keeps only the first, and later releases all."""


def is_number(given: Any) -> bool:
    return isinstance(given, int | float)


def to_tensor(given: Any) -> tensor:
    given = given[0] if isinstance(given, Several) else unwrapped(given)
    if isinstance(given, tensor):
        return given
    given = given.item() if isinstance(given, np.generic) else given
    need(is_number(given), f"{excerpt(given)} is neither a tensor nor a number.")
    return tensor(builder().constant(given, type_of_number(given)))


def as_value(given: Any, held: DType) -> Value:
    if is_number(given) and (held.kind == "f" or isinstance(given, int)) and held.kind != "b":
        return builder().constant(float(given) if held.kind == "f" else given, held)
    return builder().cast(to_tensor(given).handle, held)


def whole_numbers(given: Iterable[Any]) -> Shape:
    """A shape or an order, as one sequence or as several arguments."""
    items = list(given)
    items = list(items[0]) if len(items) == 1 and isinstance(items[0], tuple | list) else items
    return tuple(unwrapped(x).__index__() for x in items)


def axis_of(axis: Any, rank: int) -> int:
    (axis,) = whole_numbers([axis])
    need(-rank <= axis < rank, f"a block of {rank} axes has no axis {axis}.")
    return int(axis % rank)


def truth(given: Any) -> tensor:
    return tensor(as_value(given, DType.BOOL))


def common(operands: Sequence[Any], divides: bool = False) -> list[Value]:
    """Two operands in the type that Triton computes them in."""
    a, b = (type_of_number(x) if is_number(x) else to_tensor(x).handle.dtype for x in operands)
    held = promoted(a, b, (is_number(operands[0]), is_number(operands[1])), divides)
    return [as_value(x, held) for x in operands]


def _moved(op: str, pointer: tensor, offset: Any) -> tensor:
    assert isinstance(pointer.dtype, pointer_type)
    offset = to_tensor(offset)
    need(offset.dtype.is_int(), f"a pointer moves only by integers, and not by {offset.dtype}.")
    write, size = builder(), pointer.dtype.element_ty.itemsize
    step = write.apply("mul", as_value(offset, DType.INT64), write.constant(size, DType.INT64))
    if op == "sub":
        step = write.apply("mul", step, write.constant(-1, DType.INT64))
    return pointer.holding(write.apply("add", pointer.handle, step))


def binary(op: str, a: Any, b: Any) -> tensor:
    a, b = unwrapped(a), unwrapped(b)
    is_pointer = [isinstance(x, tensor) and x.is_pointer for x in (a, b)]
    if any(is_pointer) and op not in _COMPARISONS:
        moves = op == "add" or (op == "sub" and is_pointer[0])
        need(moves and not all(is_pointer), "a pointer takes only + and - of an integer.")
        return _moved(op, *((a, b) if is_pointer[0] else (b, a)))
    if op in _COMPARISONS:  # Here a Python number keeps its own type.
        a, b = to_tensor(a), to_tensor(b)
    left, right = common([a, b], divides=op in ("div", "quotient", "remainder"))
    if op == "div":
        left, right = (builder().cast(x, DType.FP32) for x in (left, right))
    elif op in _OF_INTEGERS:
        need(left.dtype.kind != "f", f"{_OF_INTEGERS[op]} takes integers, and not {left.dtype}.")
    if left.dtype is DType.BOOL:  # One bit wraps round.
        op = {"add": "xor", "sub": "xor"}.get(op, op)
    return tensor(builder().apply(op, left, right))


_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_OF_INTEGERS = {
    "quotient": "//", "and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>",
}  # fmt: skip
_OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "quotient",
    "mod": "remainder", "and": "and", "or": "or", "xor": "xor", "lshift": "shift_left",
    "rshift": "shift_right",
}  # fmt: skip


def _operator(op: str, is_reflected: bool = False) -> Callable[[tensor, Any], Any]:
    def method(self: tensor, other: Any) -> Any:
        if op in ("eq", "ne") and not (isinstance(other, tensor) or is_number(unwrapped(other))):
            return op == "ne"
        return binary(op, other, self) if is_reflected else binary(op, self, other)

    return method


for _name, _op in (_OPERATORS | {x: x for x in _COMPARISONS}).items():
    setattr(tensor, f"__{_name}__", _operator(_op))
for _name, _op in _OPERATORS.items():
    setattr(tensor, f"__r{_name}__", _operator(_op, is_reflected=True))


def cast(
    input: Any,
    dtype: Any,
    fp_downcast_rounding: str | None = None,
    bitcast: bool = False,
    overflow_mode: str | None = None,
) -> tensor:
    source, target = to_tensor(input), need_dtype(dtype)
    handle, held = source.handle, target.held_as
    if bitcast and handle.dtype is not held:
        need(
            source.dtype.primitive_bitwidth == target.primitive_bitwidth,
            f"a bitcast keeps the width, so {source.dtype} cannot become {target}.",
        )
        return tensor(builder().apply("bitcast", handle, dtype=held), target)
    need(overflow_mode in (None, "trunc", "saturate"), 'overflow_mode is "trunc" or "saturate".')
    mode = "TRUNC" if fp_downcast_rounding == "rtz" else "NONE"
    return tensor(builder().cast(handle, held, mode, overflow_mode == "saturate"), target)


def logical_and(a: Any, b: Any) -> tensor:
    return binary("and", truth(a), truth(b))


def logical_or(a: Any, b: Any) -> tensor:
    return binary("or", truth(a), truth(b))


METHODS.update(to=cast, logical_and=logical_and, logical_or=logical_or)
