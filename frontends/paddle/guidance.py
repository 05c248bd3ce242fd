"""Messages for calls written in today's Paddle, where fluid has other names and arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import ParamSpec, TypeVar

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt

P = ParamSpec("P")
R = TypeVar("R")

UNARY = "exp tanh sqrt abs ceil floor sin cos cosh round square reciprocal"
SUM = (
    "This is fluid's sum, which adds a list of tensors: paddle.sum([x, y]). "
    "To add up the elements of one, use paddle.reduce_sum(x, dim, keep_dim)."
)
_ROUND = "There is no decimals: write paddle.round(x * 10**decimals) / 10**decimals."
_BY_FUNCTION = {"sum": SUM, "round": _ROUND}
_RENAMED = {"axis": "dim", "keepdim": "keep_dim", "x": "input", "input": "x", "other": "y"}
_SPELLED = {
    **{name: f"paddle.{name}(x)" for name in UNARY.split()},
    **{name: f"paddle.reduce_{name}(x, dim, keep_dim)" for name in ("sum", "mean", "prod")},
    **dict.fromkeys(("max", "amax"), "paddle.reduce_max(x, dim, keep_dim)"),
    **dict.fromkeys(("min", "amin"), "paddle.reduce_min(x, dim, keep_dim)"),
    **dict.fromkeys(("matmul", "mm", "bmm", "mv"), "x @ y"),
    **{dtype.numpy_name: f"the string {dtype.numpy_name!r}" for dtype in DType},
    "add": "x + y", "subtract": "x - y", "multiply": "x * y", "divide": "x / y",
    "floor_divide": "x // y", "pow": "x ** y", "neg": "-x", "add_n": "paddle.sum([x, y])",
    "maximum": "paddle.elementwise_max(x, y)", "minimum": "paddle.elementwise_min(x, y)",
    "equal": "x == y", "not_equal": "x != y", "less_than": "x < y", "less_equal": "x <= y",
    "greater_than": "x > y", "greater_equal": "x >= y", "cast": "x.astype(dtype)",
}  # fmt: skip
ON_THE_HOST = "Only the math ops are simulated: use NumPy, with x.numpy() and paddle.to_tensor."


def missing(owner: str, name: str) -> AttributeError:
    """Not an InputError, because `hasattr` and `import` rely on the type."""
    mend = f"Use {_SPELLED[name]}." if name in _SPELLED else ON_THE_HOST
    return AttributeError(f"{owner} has no attribute {name!r}. {mend}")


def checked(function: Callable[P, R], public_name: str = "") -> Callable[P, R]:
    """`function`, answering arguments that do not fit it with the call that does."""
    title = function.__name__ = function.__qualname__ = public_name or function.__name__
    declared = signature(function)
    parameters = declared.parameters
    listed = (
        p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters.values()
    )
    usage = f"The call is {title}({', '.join(listed)}). {_BY_FUNCTION.get(title, '')}".strip()

    @wraps(function)
    def call(*positional: P.args, **named: P.kwargs) -> R:
        for key in named:
            if key not in parameters:
                offer = f" Use {_RENAMED[key]}." if _RENAMED.get(key) in parameters else ""
                offer = " Cast with astype." if key == "dtype" else offer
                raise InputError(f"{title} has no keyword {key}.{offer} {usage}")
        try:
            name = declared.bind(*positional, **named).arguments.get("name")
        except TypeError as error:
            raise InputError(f"{title}: {error}. {usage}") from None
        # Otherwise `name` would swallow an argument of today's Paddle, as in round(x, 2).
        if not isinstance(name, str | None):
            raise InputError(f"{title}'s name is a string, not {excerpt(name)}. {usage}")
        return function(*positional, **named)

    return call
