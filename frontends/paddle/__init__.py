"""Paddle's math ops, with fluid's names and keywords and Paddle 3.3's values.

Every call runs through tiles on the device of the enclosing `ascendsim.profile`.
"""

from typing import TYPE_CHECKING

from ascendsim.paddle import guidance
from ascendsim.paddle.functions import (
    abs,
    ceil,
    cos,
    cosh,
    elementwise_add,
    elementwise_div,
    elementwise_floordiv,
    elementwise_max,
    elementwise_min,
    elementwise_mul,
    elementwise_pow,
    elementwise_sub,
    equal,
    exp,
    floor,
    less_than,
    matmul,
    reciprocal,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_prod,
    reduce_sum,
    round,
    sin,
    sqrt,
    square,
    sum,
    tanh,
    to_tensor,
)
from ascendsim.paddle.tensor import Tensor

__all__ = [
    "Tensor", "abs", "ceil", "cos", "cosh", "elementwise_add", "elementwise_div",
    "elementwise_floordiv", "elementwise_max", "elementwise_min", "elementwise_mul",
    "elementwise_pow", "elementwise_sub", "equal", "exp", "floor", "less_than", "matmul",
    "reciprocal", "reduce_max", "reduce_mean", "reduce_min", "reduce_prod", "reduce_sum", "round",
    "sin", "sqrt", "square", "sum", "tanh", "to_tensor",
]  # fmt: skip

if not TYPE_CHECKING:  # A type checker should go on reporting the names that are missing.

    def __getattr__(name):
        raise guidance.missing("ascendsim.paddle", name)
