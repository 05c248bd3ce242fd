"""The torch_npu ops that tests compute their expected values with, in plain torch.

They follow the formulas of torch_npu's manual, in fp32. They are not timed.
"""

from __future__ import annotations

from typing import Any

import torch

_SCALE_BITS = 0xFFFFE000  # The fixpipe keeps 10 bits of a scale's mantissa.


def _rounded(values: Any, dtype: Any) -> Any:
    dtype = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}.get(
        dtype, dtype
    )
    if dtype.is_floating_point:
        return values.to(dtype)
    limits = torch.iinfo(dtype)
    return values.double().round().clamp(limits.min, limits.max).to(dtype)


def npu_trans_quant_param(scale: Any, offset: Any = None, round_mode: int = 0) -> Any:
    """Packs fp32 scales, and offsets of 9 bits, into the fixpipe's 64-bit words."""
    bits = scale.float().contiguous().view(torch.int32).long() + (0x1000 if round_mode else 0)
    shifted = 0 if offset is None else (offset.round().clamp(-256, 255).long() & 0x1FF) << 37
    return bits & _SCALE_BITS | 1 << 46 | shifted


def npu_quant_matmul(
    x1: Any,
    x2: Any,
    scale: Any,
    *,
    offset: Any = None,
    pertoken_scale: Any = None,
    bias: Any = None,
    output_dtype: Any = None,
) -> Any:
    sums = x1.double() @ x2.double()  # Exact, and far faster than integers.
    if bias is not None and not bias.is_floating_point():
        sums, bias = sums + bias, None
    if output_dtype is torch.int32:
        return sums.to(torch.int32)
    if scale.dtype is torch.int64:
        scale = scale.to(torch.int32).view(torch.float32)
    result = sums.float() * scale.float()
    if pertoken_scale is not None:
        result = result * pertoken_scale.float().unsqueeze(-1)
    for term in (bias, offset):
        result = result if term is None else result + term.float()
    return _rounded(result, output_dtype or torch.int8)


def npu_dynamic_quant(x: Any, *, smooth_scales: Any = None, dst_type: Any = torch.int8) -> Any:
    values = x.float() if smooth_scales is None else x.float() * smooth_scales.float()
    largest = values.abs().amax(-1, keepdim=True)
    return _rounded((values * (127 / largest)).nan_to_num(), dst_type), largest.squeeze(-1) / 127


def npu_quantize(
    input: Any, scales: Any, zero_points: Any, dtype: Any, axis: int = 1, div_mode: bool = True
) -> Any:
    def along_axis(values: Any) -> Any:
        trailing = input.dim() - 1 - axis % input.dim() if values.dim() == 1 else 0
        return values.float().reshape(*values.shape, *[1] * trailing)

    scaled = (torch.div if div_mode else torch.mul)(input.float(), along_axis(scales))
    return _rounded(scaled if zero_points is None else scaled + along_axis(zero_points), dtype)


def npu_swiglu(input: Any, dim: int = -1) -> Any:
    gate, linear = input.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * linear).to(input.dtype)


def npu_rms_norm(input: Any, gamma: Any, epsilon: float = 1e-6) -> Any:
    values, axes = input.float(), tuple(range(-gamma.dim(), 0))
    reciprocal = torch.rsqrt(values.square().mean(axes, keepdim=True) + epsilon)
    return (values * reciprocal * gamma.float()).to(input.dtype), reciprocal


def npu_add_rms_norm(x1: Any, x2: Any, gamma: Any, epsilon: float = 1e-6) -> Any:
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_rotary_mul(input: Any, r1: Any, r2: Any, rotary_mode: str = "half") -> Any:
    values = input.float()
    if rotary_mode == "half":
        first, second = values.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-values[..., 1::2], values[..., ::2]), -1).flatten(-2)
    return (values * r1.float() + turned * r2.float()).to(input.dtype)


def npu_dtype_cast(input: Any, dtype: Any) -> Any:
    return input.to(dtype)
