"""The aten calls that map elements, with the casts that bring their operands to one dtype."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from functools import reduce
from typing import Any

import torch

from ascendsim.torch.routing import STAGING
from ascendsim.torch.rows import Arguments, Launches, tensors_in

# By the library's type. One that it lacks takes the nearest in its arithmetic.
RENAMED = {
    "sub": "rsub", "clip": "clamp hardtanh nan_to_num", "maximum": "max fmax clamp_min",
    "minimum": "min fmin clamp_max", "lrelu": "leaky_relu threshold hardsigmoid",
    "floor_div": "floor_divide", "bitwise_left_shift": "__lshift__ __ilshift__",
    "bitwise_right_shift": "__rshift__ __irshift__", "ne": "logical_xor", "sign": "sgn",
    "isfinite": "isinf isposinf isneginf", "mul": "native_dropout_backward _prelu_kernel",
    "silu": "hardswish elu celu softplus log_sigmoid_forward", "gelu": "mish", "pow": "xlogy",
    "Dropout": "native_dropout", "TanhGrad": "tanh_backward", "SigmoidGrad": "sigmoid_backward",
    "GeluGrad": "gelu_backward mish_backward",
    "ReluGrad": "threshold_backward leaky_relu_backward hardtanh_backward hardsigmoid_backward",
    "SiluGrad": "silu_backward hardswish_backward elu_backward softplus_backward "
    "log_sigmoid_backward",
}  # fmt: skip
_TAKE_MIXED_FLOATS = "add", "mul"
_MIXED_FLOATS = [{torch.float32, half} for half in (torch.float16, torch.bfloat16)]


def cast(x: Any, dtype: Any) -> Generator[Any, None, Any]:
    """Launches the cast if it needs one, and returns its result."""
    if x.dtype == dtype or not x.is_meta:
        return x
    result = x.new_empty(x.shape, dtype=dtype)
    yield STAGING, [x], [result]
    return result


def _working_dtype(data: Sequence[Any], result: Any) -> Any:
    """A tensor with no axes widens no other, as in torch."""
    dtypes = [x.dtype for x in data if x.ndim] or [x.dtype for x in data if x.is_meta]
    return reduce(torch.promote_types, dtypes + [result.dtype] * (result.dtype != torch.bool))


def elementwise(kind: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    """Casts are kernels of their own, but for the few that take a half beside an fp32."""
    inputs, result = tensors_in(arguments), tensors_in(outputs)[0]
    first = int("condition" in arguments)
    dtypes = {x.dtype for x in inputs[first:] if x.is_meta}
    if dtypes <= {result.dtype} or (len(dtypes) == 1 and result.dtype == torch.bool):
        yield kind, inputs, [result]
        return
    working = _working_dtype(inputs[first:], result)
    if not (kind in _TAKE_MIXED_FLOATS and dtypes in _MIXED_FLOATS and working == torch.float32):
        for place in range(first, len(inputs)):
            inputs[place] = yield from cast(inputs[place], working)
    if result.dtype in (working, torch.bool):
        yield kind, inputs, [result]
    else:
        yield kind, inputs, [wide := result.new_empty(result.shape, dtype=working)]
        yield STAGING, [wide], [result]
