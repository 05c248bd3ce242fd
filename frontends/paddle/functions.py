"""The functions, with fluid's names and arguments."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.ops.ir.options import parse_count, parse_flag
from ascendsim.ops.ir.program import Array
from ascendsim.paddle import arithmetic
from ascendsim.paddle.guidance import SUM, checked
from ascendsim.paddle.promotion import held, new_array
from ascendsim.paddle.tensor import Tensor, array_of, binary, operand

_ACTIVATIONS = ("relu", "sigmoid", "tanh", "gelu", "silu", "exp", "sqrt", "abs", "square")
Dims = int | Tensor | Sequence[int | Tensor] | None


@checked
def to_tensor(
    data: Any, dtype: object = None, place: object = None, stop_gradient: bool = True
) -> Tensor:
    """As in Paddle, Python floats become fp32 and Python ints int64."""
    return Tensor(new_array(data, dtype))


def _unary(op: str) -> Callable[..., Tensor]:
    def function(x: Any, name: str | None = None) -> Tensor:
        return Tensor(arithmetic.unary(op, array_of(x)))

    return checked(function, op)


exp, tanh, sqrt = _unary("exp"), _unary("tanh"), _unary("sqrt")
sin, cos, cosh = _unary("sin"), _unary("cos"), _unary("cosh")
abs, ceil, floor = _unary("abs"), _unary("ceil"), _unary("floor")
round, square, reciprocal = _unary("round"), _unary("square"), _unary("reciprocal")


def _laid_against(x: Array, y: Array, axis: int) -> Array:
    """The smaller `y`, with its first axis on `axis` of `x`. Its trailing 1s do not count."""
    shape = list(y.shape)
    while shape and shape[-1] == 1 and axis + len(shape) > x.ndim:
        shape.pop()
    if axis + len(shape) > x.ndim:
        raise InputError(
            f"a tensor of shape {list(y.shape)} does not fit {list(x.shape)} from axis {axis} on."
        )
    return y.reshape(shape + [1] * (x.ndim - axis - len(shape))) if y.ndim else y


def _elementwise(op: str, public_name: str) -> Callable[..., Tensor]:
    def function(
        x: Any, y: Any, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Tensor:
        if act is not None and act not in _ACTIVATIONS:
            raise unknown("activation", act, _ACTIVATIONS)
        x, y, axis = operand(x), operand(y), parse_count("axis", axis, -1)
        if axis >= 0 and isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
            if x.ndim >= y.ndim:
                y = _laid_against(x, y, axis)
            else:
                x = _laid_against(y, x, axis)
        result = arithmetic.binary(op, x, y)
        return Tensor(result if act is None else arithmetic.unary(act, result))

    return checked(function, f"elementwise_{public_name}")


elementwise_add, elementwise_sub = _elementwise("add", "add"), _elementwise("sub", "sub")
elementwise_mul, elementwise_div = _elementwise("mul", "mul"), _elementwise("div", "div")
elementwise_min, elementwise_max = _elementwise("minimum", "min"), _elementwise("maximum", "max")
elementwise_pow = _elementwise("pow", "pow")
elementwise_floordiv = _elementwise("python_floor_div", "floordiv")


def _compare(op: str, x: Any, y: Any, cond: Tensor | None) -> Tensor:
    if cond is None:
        return binary(op, x, y)
    if not isinstance(cond, Tensor):
        raise InputError(f"cond is the Tensor that takes the result, not {excerpt(cond)}.")
    cond._values = binary(op, x, y)._values
    return cond


@checked
def equal(x: Any, y: Any, cond: Tensor | None = None, name: str | None = None) -> Tensor:
    return _compare("eq", x, y, cond)


@checked
def less_than(
    x: Any,
    y: Any,
    force_cpu: bool | None = None,
    cond: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    return _compare("lt", x, y, cond)


def _flag(name: str, given: Any) -> bool:
    return given is not None and parse_flag(name, given)


def _numbers(dim: Any) -> Any:
    """Paddle takes a dim as a tensor too, or as a list of them."""
    if isinstance(dim, list | tuple):
        return [axis.item() if isinstance(axis, Tensor) else axis for axis in dim]
    return dim.tolist() if isinstance(dim, Tensor | np.ndarray) else dim


def _reduction(op: str, public_name: str) -> Callable[..., Tensor]:
    def function(
        input: Any, dim: Dims = None, keep_dim: bool = False, name: str | None = None
    ) -> Tensor:
        keep_dim = _flag("keep_dim", keep_dim)
        return Tensor(arithmetic.reduction(op, array_of(input), _numbers(dim), keep_dim))

    return checked(function, f"reduce_{public_name}")


reduce_sum, reduce_mean = _reduction("sum", "sum"), _reduction("mean", "mean")
reduce_min, reduce_max = _reduction("amin", "min"), _reduction("amax", "max")
reduce_prod = _reduction("prod", "prod")


@checked
def sum(x: Any) -> Tensor:
    """The sum of a list of tensors of one shape: `add_n` in Paddle 3.3."""
    if isinstance(x, list | tuple):
        return Tensor(arithmetic.add_n([array_of(term) for term in x]))
    alone = array_of(x)
    warnings.warn(f"paddle.sum(x) returns x, and does not reduce it. {SUM}", stacklevel=3)
    return Tensor(arithmetic.add_n([alone]))


@checked
def matmul(
    x: Any,
    y: Any,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Tensor:
    factor = alpha.item() if isinstance(alpha, Tensor | np.generic) else alpha
    if not isinstance(factor, int | float):
        raise InputError(f"alpha is the number that scales the product, not {excerpt(alpha)}.")
    flips = _flag("transpose_x", transpose_x), _flag("transpose_y", transpose_y)
    return Tensor(arithmetic.matmul(array_of(x), array_of(y), *flips, held(factor, DType.FP32)))
