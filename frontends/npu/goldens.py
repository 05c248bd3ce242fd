"""The torch_npu ops that tests compute their expected values with, in plain torch.

They follow the formulas of torch_npu's manual, in fp32. They are not timed.
"""

from __future__ import annotations

from typing import Any

import torch

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError
from ascendsim.operands import retyped, tensor_of
from ascendsim.ops.ir.conversions import convert, widened

# torch_npu's names for types that it keeps in tensors of bytes.
DTYPES = {
    "hifloat8": DType.HF8,
    "float4_e2m1fn_x2": DType.FP4_E2M1,
    "float8_e8m0fnu": DType.FP8E8M0,
}
_MX_GROUP = 32
_SCALE_BITS = 0xFFFFE000  # The fixpipe keeps 10 bits of a scale's mantissa.


def _decoded(tensor: Any, dtype: Any) -> Any:
    """With a low-precision `dtype`, the fp32 values of the tensor's bytes."""
    if dtype is None or not parse_dtype(dtype).is_low_precision:
        return tensor
    held: Any = tensor_of(tensor.cpu().contiguous().view(torch.uint8))
    elements: Any = retyped(held, parse_dtype(dtype))
    return torch.from_numpy(widened(elements)).to(tensor.device)


def _encoded(values: Any, dtype: DType) -> Any:
    codes = convert(values.detach().float().cpu().numpy(), dtype).view("u1")
    if dtype.bits < 8:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return torch.from_numpy(codes).to(values.device)


def _per_element(scales: Any, axis: int, extent: int) -> Any:
    """MX scales, whose last axis pairs the groups along `axis`, with one for each element."""
    groups = scales.movedim(-1, axis).flatten(axis - 1, axis)
    return groups.repeat_interleave(_MX_GROUP, axis).narrow(axis, 0, extent)


def _rounded(values: Any, dtype: Any) -> Any:
    if isinstance(dtype, DType):
        return _encoded(values, dtype)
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
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    pertoken_scale_dtype: Any = None,
    scale_dtype: Any = None,
    group_sizes: Any = None,
) -> Any:
    x1, x2, scale = _decoded(x1, x1_dtype), _decoded(x2, x2_dtype), _decoded(scale, scale_dtype)
    if group_sizes is not None:
        if list(group_sizes) != [1, 1, _MX_GROUP]:
            raise InputError(f"group_sizes {group_sizes} has no stand-in. Use plain torch.")
        rows = _decoded(pertoken_scale, pertoken_scale_dtype).float()
        x1 = x1.float() * _per_element(rows, -1, x1.shape[-1])
        x2 = x2.float() * _per_element(scale.float(), -2, x2.shape[-2])
        scale, pertoken_scale = torch.ones(1), None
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
    top = 127 if dst_type is torch.qint8 else parse_dtype(dst_type).limits[1]
    return _rounded((values * (top / largest)).nan_to_num(), dst_type), largest.squeeze(-1) / top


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


def npu_dtype_cast(input: Any, dtype: Any, input_dtype: Any = None) -> Any:
    values = _decoded(input, input_dtype)
    return _encoded(values, dtype) if isinstance(dtype, DType) else values.to(dtype)
