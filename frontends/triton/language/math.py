"""Elementwise functions: those of `tl`, of `tl.math` and of libdevice."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.triton.language.tensors import (
    as_value,
    binary,
    builder,
    common,
    is_number,
    tensor,
    to_tensor,
    truth,
)
from ascendsim.triton.language.types import PropagateNan

_UNARY_IN_TL = "exp exp2 log log2 sin cos sqrt rsqrt erf tanh floor ceil rint".split()
_UNARY_IN_LIBDEVICE = """
    expm1 log10 log1p tan asin acos atan sinh cosh asinh acosh atanh erfinv gamma lgamma trunc
    round relu isnan isinf signbit cyl_bessel_i0 ilogb
""".split()
_BINARY_IN_LIBDEVICE = "atan2 hypot copysign nextafter fmod ldexp".split()


def _of_floats(name: str) -> Callable[..., tensor]:
    def function(x: Any, *others: Any) -> tensor:
        values = common([x, *others]) if others else [to_tensor(x).handle]
        if name in ("floor", "ceil") and values[0].dtype.kind != "f":
            return to_tensor(x)
        need(values[0].dtype.kind == "f", f"{name} takes floats. Cast its {values[0].dtype} first.")
        return tensor(builder().apply(name, *values))

    function.__name__ = name
    return function


def abs(x: Any) -> tensor:
    x = to_tensor(x)
    return x if x.handle.dtype.kind in "ub" else tensor(builder().apply("abs", x.handle))


def wide(x: Any) -> tensor:
    """Triton computes maxima and sums of bf16 in fp32."""
    x = to_tensor(x)
    return tensor(as_value(x, DType.FP32)) if x.handle.dtype is DType.BF16 else x


def _extreme(op: str, x: Any, y: Any, propagate_nan: PropagateNan) -> tensor:
    a, b = common([wide(x), wide(y)])
    ignores_nans = a.dtype.kind == "f" and propagate_nan is PropagateNan.NONE
    return tensor(builder().apply(f"f{op[:3]}" if ignores_nans else op, a, b))


def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return _extreme("maximum", x, y, propagate_nan)


def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return _extreme("minimum", x, y, propagate_nan)


def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)


def where(condition: Any, x: Any, y: Any) -> tensor:
    chosen = builder().apply("select", truth(condition).handle, *common([x, y]))
    return x.holding(chosen) if isinstance(x, tensor) and x.is_pointer else tensor(chosen)


def fma(x: Any, y: Any, z: Any) -> tensor:
    return binary("add", binary("mul", x, y), z)


def fdiv(x: Any, y: Any, ieee_rounding: bool = False) -> tensor:
    a, b = common([x, y])
    need(a.dtype.kind == "f", "fdiv takes floats. For integers, use //.")
    return tensor(builder().apply("div", a, b))


def cdiv(x: Any, div: Any) -> Any:
    if is_number(x) and is_number(div):
        return math.ceil(x / div) if float in (type(x), type(div)) else -(-x // div)
    if to_tensor(x).dtype.is_int() and to_tensor(div).dtype.is_int():
        held = common([x, div])[0].dtype  # The chip widens narrow integers, so the sum cannot wrap.
        x, div = (tensor(as_value(n, DType.INT32)) if held.bits < 32 else n for n in (x, div))
        return tensor(as_value((x + (div - 1)) // div, held))
    return _of_floats("ceil")(x / div).to(to_tensor(x).dtype)


def umulhi(x: Any, y: Any) -> tensor:
    return tensor(builder().apply("umulhi", *common([x, y])))


def pow(x: Any, y: Any) -> tensor:
    return tensor(builder().apply("pow", *common([x, y])))


def sigmoid(x: tensor) -> Any:
    need(x.dtype.is_floating(), f"sigmoid takes floats. Cast its {x.dtype} first.")
    decay = _of_floats("exp")(-tensor(as_value(x, DType.FP32)))
    return binary("div", 1, binary("add", decay, 1)).to(x.dtype)


def isfinited(x: tensor) -> tensor:
    return binary("and", ~_of_floats("isnan")(x), ~_of_floats("isinf")(x))


def _arithmetic(op: str) -> Callable[..., tensor]:
    return lambda x, y, sanitize_overflow=True: binary(op, x, y)


IN_TL: dict[str, Callable[..., Any]] = {
    **{name: _of_floats(name) for name in (*_UNARY_IN_TL, "atan2")},
    **{op: _arithmetic(op) for op in ("add", "sub", "mul")},
    **{x.__name__: x for x in (abs, maximum, minimum, clamp, where, fma, fdiv, cdiv, umulhi)},
    "sigmoid": sigmoid, "isfinited": isfinited, "finitef": isfinited, "div_rn": fdiv,
    "sqrt_rn": _of_floats("sqrt"),
}  # fmt: skip
IN_LIBDEVICE = IN_TL | {
    **{name: _of_floats(name) for name in (*_UNARY_IN_LIBDEVICE, *_BINARY_IN_LIBDEVICE)},
    "pow": pow,
    "nearbyint": _of_floats("rint"),
    "fast_expf": _of_floats("exp"),
    "fast_dividef": fdiv,
    "reciprocal": lambda x: fdiv(1.0, x),
    "div_rz": lambda x, y: _of_floats("trunc")(fdiv(x, y)),
    "float_as_int": lambda x: tensor(builder().apply("bitcast", x.handle, dtype=DType.INT32)),
}
globals().update(IN_LIBDEVICE)
