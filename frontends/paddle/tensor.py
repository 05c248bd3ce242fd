"""Paddle's Tensor and its operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ascendsim.api.arrays import has_values
from ascendsim.configs.dtypes import parse_dtype
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Scalar
from ascendsim.paddle import arithmetic
from ascendsim.paddle.guidance import ON_THE_HOST, missing
from ascendsim.paddle.promotion import new_array


def _not_simulated(what: str) -> Callable[..., NoReturn]:
    def refuse(*operands: object) -> NoReturn:
        raise InputError(f"a Tensor has no {what}. {ON_THE_HOST}")

    return refuse


class Tensor:
    """Values on the simulated device. Make one with `to_tensor`."""

    __array_ufunc__ = None  # So that `array + tensor` comes here and is simulated.

    def __init__(self, values: Any) -> None:
        self._values = new_array(values, copy=None)

    @property
    def shape(self) -> list[int]:
        return list(self._values.shape)

    @property
    def ndim(self) -> int:
        return self._values.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    @property
    def size(self) -> int:
        return self._values.size

    @property
    def _known(self) -> Array:
        if not has_values(self._values):
            raise InputError("this tensor comes from a spec, so it has no values. Give arrays.")
        return self._values

    def numpy(self) -> Array:
        return self._known.copy()

    def tolist(self) -> Any:
        return self._known.tolist()

    def item(self, *index: int) -> Any:
        values = self._known
        try:
            return values.item(*index)
        except (ValueError, IndexError, TypeError):
            fault = f"has no element {excerpt(list(index))}" if index else "is not one number"
            raise InputError(f"a tensor of shape {self.shape} {fault}. Use numpy().") from None

    def astype(self, dtype: object) -> Tensor:
        return Tensor(arithmetic.cast(self._values, parse_dtype(dtype)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._known, dtype)

    def __repr__(self) -> str:
        values = f",\n{self._values}" if has_values(self._values) else ""
        return f"Tensor(shape={self.shape}, dtype={self.dtype}{values})"

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise InputError("a tensor of shape [] has no length. Use item().")
        return len(self._values)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __hash__(self) -> int:
        return id(self)

    def __add__(self, other: Any) -> Tensor:
        return binary("add", self, other)

    def __radd__(self, other: Any) -> Tensor:
        return binary("add", other, self)

    def __sub__(self, other: Any) -> Tensor:
        return binary("sub", self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return binary("sub", other, self)

    def __mul__(self, other: Any) -> Tensor:
        return binary("mul", self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return binary("mul", other, self)

    def __truediv__(self, other: Any) -> Tensor:
        return binary("div", self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return binary("div", other, self)

    def __floordiv__(self, other: Any) -> Tensor:
        return binary("python_floor_div", self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return binary("python_floor_div", other, self)

    def __pow__(self, other: Any) -> Tensor:
        return binary("pow", self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return binary("pow", other, self)

    def __matmul__(self, other: Any) -> Tensor:
        return Tensor(arithmetic.matmul(self._values, array_of(other)))

    def __rmatmul__(self, other: Any) -> Tensor:
        return Tensor(arithmetic.matmul(array_of(other), self._values))

    def __neg__(self) -> Tensor:
        return Tensor(arithmetic.unary("neg", self._values))

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return Tensor(arithmetic.unary("abs", self._values))

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else binary("eq", self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else binary("ne", self, other)

    def __lt__(self, other: Any) -> Tensor:
        return binary("lt", self, other)

    def __le__(self, other: Any) -> Tensor:
        return binary("le", self, other)

    def __gt__(self, other: Any) -> Tensor:
        return binary("gt", self, other)

    def __ge__(self, other: Any) -> Tensor:
        return binary("ge", self, other)

    if not TYPE_CHECKING:  # A type checker should go on reporting what is missing.
        __getitem__ = __setitem__ = _not_simulated("indexing")
        __mod__ = __rmod__ = _not_simulated("%")
        __and__ = __rand__ = _not_simulated("&")
        __or__ = __ror__ = _not_simulated("|")
        __xor__ = __rxor__ = _not_simulated("^")
        __lshift__ = __rlshift__ = _not_simulated("<<")
        __rshift__ = __rrshift__ = _not_simulated(">>")
        __invert__ = _not_simulated("~")

        def __getattr__(self, name):
            raise missing("Tensor", name)


def array_of(given: Any) -> Array:
    return given._values if isinstance(given, Tensor) else new_array(given)


def operand(given: Any) -> Array | Scalar:
    given = given.item() if isinstance(given, np.generic) else given
    return given if isinstance(given, int | float) else array_of(given)


def binary(op: str, left: Any, right: Any) -> Tensor:
    return Tensor(arithmetic.binary(op, operand(left), operand(right)))
