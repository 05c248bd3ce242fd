"""Paddle's math ops, with fluid's names and keywords and Paddle 3.3's values.

Every call runs through tiles on the device of the enclosing `ascendsim.profile`. PyPTO's rules do
not bind Paddle, so the calls are forced.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ascendsim.api import current_profile, simulate
from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.ops.catalogue.composites import ADD_N_TERMS
from ascendsim.ops.options import parse_count
from ascendsim.ops.program import Array
from ascendsim.ops.tensors import Scalar

_ACTIVATIONS = ("relu", "sigmoid", "tanh", "gelu", "silu", "exp", "sqrt", "abs", "square")
Dims = int | Sequence[int] | None


class Tensor:
    """Values on the simulated device. Make one with `to_tensor`."""

    __array_ufunc__ = None  # So that `array + tensor` comes here and is simulated.

    def __init__(self, values: Array) -> None:
        self._values, self._dtype = values, parse_dtype(values.dtype)

    @property
    def shape(self) -> list[int]:
        return list(self._values.shape)

    @property
    def ndim(self) -> int:
        return self._values.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    def numpy(self) -> Array:
        return self._values.copy()

    def item(self) -> Any:
        if self._values.size != 1:
            raise InputError(f"a tensor of shape {self.shape} is not one number. Use numpy().")
        return self._values.item()

    def astype(self, dtype: object) -> Tensor:
        return _as(self, parse_dtype(dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._values, dtype)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype},\n{self._values})"

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __hash__(self) -> int:
        return id(self)

    def __add__(self, other: Any) -> Tensor:
        return _binary("add", self, other)

    def __radd__(self, other: Any) -> Tensor:
        return _binary("add", other, self)

    def __sub__(self, other: Any) -> Tensor:
        return _binary("sub", self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return _binary("sub", other, self)

    def __mul__(self, other: Any) -> Tensor:
        return _binary("mul", self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return _binary("mul", other, self)

    def __truediv__(self, other: Any) -> Tensor:
        return _binary("div", self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return _binary("div", other, self)

    def __floordiv__(self, other: Any) -> Tensor:
        return _binary("python_floor_div", self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return _binary("python_floor_div", other, self)

    def __pow__(self, other: Any) -> Tensor:
        return _binary("pow", self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return _binary("pow", other, self)

    def __matmul__(self, other: Any) -> Tensor:
        return matmul(self, other)

    def __neg__(self) -> Tensor:
        return _run("neg", self)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else _binary("eq", self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else _binary("ne", self, other)

    def __lt__(self, other: Any) -> Tensor:
        return _binary("lt", self, other)

    def __le__(self, other: Any) -> Tensor:
        return _binary("le", self, other)

    def __gt__(self, other: Any) -> Tensor:
        return _binary("gt", self, other)

    def __ge__(self, other: Any) -> Tensor:
        return _binary("ge", self, other)


def to_tensor(
    data: Any, dtype: object = None, place: object = None, stop_gradient: bool = True
) -> Tensor:
    """As in Paddle, Python floats become fp32 and Python ints int64."""
    try:
        values = np.array(data, None if dtype is None else parse_dtype(dtype).numpy)
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"cannot make a tensor of {excerpt(data)}: {error}") from error
    if values.dtype == np.float64 and not isinstance(data, np.ndarray):
        values = values.astype(np.float32)
    return Tensor(values)


def _tensor(given: Any) -> Tensor:
    return given if isinstance(given, Tensor) else to_tensor(given)


def _run(op: str, *operands: Tensor | Scalar, **keywords: Any) -> Tensor:
    context = current_profile()
    arrays = [x._values if isinstance(x, Tensor) else x for x in operands]
    options = context.options | {"force": True}
    output = simulate(op, *arrays, device=context.device, **options, **keywords).output
    assert output is not None, "arrays give values"
    return Tensor(output)


def _as(x: Tensor, dtype: DType) -> Tensor:
    return x if x._dtype is dtype else _run("cast", x, out_dtype=dtype)


def _common_dtype(op: str, x: Tensor | Scalar, y: Tensor | Scalar) -> DType:
    given = {operand._dtype for operand in (x, y) if isinstance(operand, Tensor)}
    if len(given) > 1:
        floats = [dtype for dtype in given if dtype.kind == "f"]
        scalar_like = any(isinstance(operand, Tensor) and not operand.ndim for operand in (x, y))
        if len(floats) == 2:
            return DType.FP32
        if not scalar_like:
            raise InputError(
                f"{op} cannot mix {' and '.join(sorted(given))}. Cast one with astype."
            )
        return floats[0] if floats else max(given, key=lambda dtype: (dtype.size_bytes, dtype))
    (dtype,) = given
    scalars = [side for side in (x, y) if not isinstance(side, Tensor)]
    if dtype.kind != "f" and any(op == "div" or isinstance(side, float) for side in scalars):
        return DType.FP32
    return DType.INT64 if dtype is DType.BOOL and op not in ("eq", "ne") else dtype


def _binary(op: str, left: Any, right: Any) -> Tensor:
    x, y = (_operand(side) for side in (left, right))
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        x = to_tensor(x)
    dtype = _common_dtype(op, x, y)
    x, y = (_as(side, dtype) if isinstance(side, Tensor) else side for side in (x, y))
    if op == "python_floor_div" and dtype.kind != "f" and not np.all(np.asarray(y)):
        raise InputError("an integer is floor-divided by zero. Remove the zero from the divisor.")
    if not isinstance(x, Tensor):
        x, y = (y, x) if op in ("add", "mul") else (to_tensor(x, dtype), y)
    return _run(op, x, y)


def _operand(given: Any) -> Tensor | Scalar:
    given = given.item() if isinstance(given, np.generic) else given
    return given if isinstance(given, int | float) else _tensor(given)


def _unary(op: str, in_floats: bool) -> Callable[..., Tensor]:
    def function(x: Any, name: str | None = None) -> Tensor:
        x = _tensor(x)
        return _run(op, _as(x, DType.FP32) if in_floats and x._dtype.kind != "f" else x)

    function.__name__ = function.__qualname__ = op
    return function


exp, tanh, sqrt = _unary("exp", True), _unary("tanh", True), _unary("sqrt", True)
sin, cos, cosh = _unary("sin", True), _unary("cos", True), _unary("cosh", True)
abs, ceil, floor = _unary("abs", False), _unary("ceil", False), _unary("floor", False)
round, square, reciprocal = (
    _unary("round", False),
    _unary("square", False),
    _unary("reciprocal", True),
)


def _laid_against(x: Tensor, y: Tensor, axis: int) -> Tensor:
    """The smaller `y`, with its first axis on `axis` of `x`. Its trailing 1s do not count."""
    shape = y.shape
    while shape and shape[-1] == 1 and axis + len(shape) > x.ndim:
        shape.pop()
    if axis + len(shape) > x.ndim:
        raise InputError(f"a tensor of shape {y.shape} does not fit {x.shape} from axis {axis} on.")
    return Tensor(y._values.reshape(shape + [1] * (x.ndim - axis - len(shape))))


def _elementwise(op: str, public_name: str) -> Callable[..., Tensor]:
    def function(
        x: Any, y: Any, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Tensor:
        if act is not None and act not in _ACTIVATIONS:
            raise unknown("activation", act, _ACTIVATIONS)
        x, y = _operand(x), _operand(y)
        if parse_count("axis", axis, -1) >= 0 and isinstance(x, Tensor) and isinstance(y, Tensor):
            x, y = (
                (x, _laid_against(x, y, axis))
                if x.ndim >= y.ndim
                else (_laid_against(y, x, axis), y)
            )
        result = _binary(op, x, y)
        return result if act is None else _unary(act, act not in ("relu", "abs", "square"))(result)

    function.__name__ = function.__qualname__ = f"elementwise_{public_name}"
    return function


elementwise_add, elementwise_sub = _elementwise("add", "add"), _elementwise("sub", "sub")
elementwise_mul, elementwise_div = _elementwise("mul", "mul"), _elementwise("div", "div")
elementwise_min, elementwise_max = _elementwise("minimum", "min"), _elementwise("maximum", "max")
elementwise_pow = _elementwise("pow", "pow")
elementwise_floordiv = _elementwise("python_floor_div", "floordiv")


def _into(cond: Tensor | None, result: Tensor) -> Tensor:
    if cond is None:
        return result
    if not isinstance(cond, Tensor):
        raise InputError(f"cond is the Tensor that takes the result, not {excerpt(cond)}.")
    cond._values, cond._dtype = result._values, result._dtype
    return cond


def equal(x: Any, y: Any, cond: Tensor | None = None, name: str | None = None) -> Tensor:
    return _into(cond, _binary("eq", x, y))


def less_than(
    x: Any,
    y: Any,
    force_cpu: bool | None = None,
    cond: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    return _into(cond, _binary("lt", x, y))


def _reduction(op: str, public_name: str) -> Callable[..., Tensor]:
    def function(
        input: Any, dim: Dims = None, keep_dim: bool = False, name: str | None = None
    ) -> Tensor:
        x = _tensor(input)
        whole = x._dtype.kind != "f"
        if op == "sum" and whole:
            x = _as(x, DType.INT64)
        return _run("whole_mean" if op == "mean" and whole else op, x, dim=dim, keepdim=keep_dim)

    function.__name__ = function.__qualname__ = f"reduce_{public_name}"
    return function


reduce_sum, reduce_mean = _reduction("sum", "sum"), _reduction("mean", "mean")
reduce_min, reduce_max = _reduction("amin", "min"), _reduction("amax", "max")
reduce_prod = _reduction("prod", "prod")


def sum(x: Any) -> Tensor:
    """The sum of a list of tensors of one shape: `add_n` in Paddle 3.3."""
    terms = [_tensor(term) for term in x] if isinstance(x, list | tuple) else [_tensor(x)]
    if len({(*term.shape, term._dtype) for term in terms}) != 1:
        raise InputError("sum takes one tensor or more, all of one shape and dtype.")
    if len(terms) == 1:
        return _run("clone", terms[0])
    groups = [
        terms[start : start + ADD_N_TERMS - 1] for start in range(1, len(terms), ADD_N_TERMS - 1)
    ]
    return reduce(lambda total, group: _run("add_n", total, *group), groups, terms[0])


def matmul(
    x: Any,
    y: Any,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Tensor:
    x, y = _tensor(x), _tensor(y)
    if not (x.ndim and y.ndim):
        raise InputError("matmul takes tensors of rank 1 or more. Multiply by a scalar with *.")
    dtype = _common_dtype("matmul", x, y)
    a, b = _as(x, dtype)._values, _as(y, dtype)._values
    product = _run(
        "matmul", Tensor(a[None] if x.ndim == 1 else a), Tensor(b[:, None] if y.ndim == 1 else b),
        a_trans=transpose_x and x.ndim > 1, b_trans=transpose_y and y.ndim > 1,
        scale=None if alpha == 1 else alpha,
        out_dtype=DType.INT32 if dtype is DType.INT8 else dtype,
    )._values  # fmt: skip
    return Tensor(product.squeeze(tuple(axis for axis, t in ((-2, x), (-1, y)) if t.ndim == 1)))
