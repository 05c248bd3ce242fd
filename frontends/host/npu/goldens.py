"""The torch_npu ops that tests compute their expected values with, in plain torch.

They follow torch_npu's manual and its op-plugin source, in fp32. They are not timed. An argument
that is not computed here is refused by its name.
"""

from __future__ import annotations

from typing import Any

import torch

from ascendsim.api.operands import retyped, tensor_of
from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import need
from ascendsim.ops.ir.conversions import convert, widened

# torch_npu's names for types that it keeps in tensors of bytes.
DTYPES = {
    "hifloat8": DType.HF8,
    "float4_e2m1fn_x2": DType.FP4_E2M1,
    "float8_e8m0fnu": DType.FP8E8M0,
}
_MX_GROUP = 32
_EVERY_TOKEN = 2**31 - 1
_QUANTISED = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_INT4_IN_A_WORD = 8

# A fixpipe's 64-bit word holds the top 19 bits of an fp32 scale, a 9-bit offset and a sign flag.
_DROPPED_BITS, _SCALE_MASK = 13, 0xFFFFE000
_OFFSET_PLACE, _OFFSET_MASK, _LEAST_OFFSET, _MOST_OFFSET = 37, 0x1FF, -256, 255
_SIGNED_RESULT = 1 << 46

# By npu_dynamic_quant's quant_mode, the axes along which elements share a scale.
_SHARING = {"pertoken": (-1,), "perchannel": (-2,), "pertensor": None}


def _lacking(asked: Any, what: str) -> None:
    need(not asked, f"{what} has no stand-in. Use plain torch.")


def _decoded(tensor: Any, dtype: Any) -> Any:
    """With a low-precision `dtype`, the fp32 values of the tensor's bytes."""
    if dtype is None and tensor.dtype is getattr(torch, "float4_e2m1fn_x2", None):
        dtype = tensor.dtype  # torch has the type, but no cast from it.
    if dtype is None:
        return tensor
    if not parse_dtype(dtype).is_low_precision:
        other = parse_dtype(dtype) is not parse_dtype(tensor.dtype)
        _lacking(other, f"Reading a tensor of {tensor.dtype} as {dtype}")
        return tensor
    held: Any = tensor_of(tensor.view(torch.uint8).cpu().contiguous())
    elements: Any = retyped(held, parse_dtype(dtype))
    return torch.from_numpy(widened(elements)).to(tensor.device)


def _int4_shifts(like: Any) -> Any:
    """The first element is in a word's lowest bits."""
    return torch.arange(_INT4_IN_A_WORD, device=like.device) * DType.INT4.bits


def _signed(codes: Any, mask: int) -> Any:
    """The two's complement numbers in the low bits that `mask` covers."""
    sign = (mask + 1) // 2
    return (codes & mask ^ sign) - sign


def _packed_int4(values: Any) -> Any:
    width = values.shape[-1]
    need(width % _INT4_IN_A_WORD == 0, f"int4 needs rows in multiples of 8, not of {width:,}.")
    codes = values.round().clamp(*DType.INT4.limits).long().unflatten(-1, (-1, _INT4_IN_A_WORD))
    return ((codes & 0xF) << _int4_shifts(values)).sum(-1).to(torch.int32)


def _matrix(stored: Any, dtype: Any) -> Any:
    """A matmul's operand as plain numbers. Narrow ones are packed along the contiguous axis."""
    is_transposed = stored.stride()[-2:] == (1, stored.shape[-2]) and stored.shape[-2:] != (1, 1)
    rows = stored.mT if is_transposed else stored
    if rows.dtype is torch.int32:
        rows = _signed(rows.long().unsqueeze(-1) >> _int4_shifts(rows), 0xF).flatten(-2)
    else:
        rows = _decoded(rows, dtype)
    return rows.mT if is_transposed else rows


def _encoded(values: Any, dtype: DType) -> Any:
    codes = convert(values.detach().float().cpu().numpy(), dtype).view("u1")
    if dtype.bits < 8:
        need(codes.shape[-1] % 2 == 0, f"{dtype} needs rows of an even length.")
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return torch.from_numpy(codes).to(values.device)


def _per_element(scales: Any, axis: int, extent: int) -> Any:
    """MX scales, whose last axis pairs the groups along `axis`, with one for each element."""
    groups = scales.movedim(-1, axis).flatten(axis - 1, axis)
    return groups.repeat_interleave(_MX_GROUP, axis).narrow(axis, 0, extent)


def _rounded(values: Any, dtype: Any) -> Any:
    if isinstance(dtype, DType):
        return _encoded(values, dtype)
    if dtype is torch.quint4x2:
        return _packed_int4(values)
    dtype = _QUANTISED.get(dtype, dtype)
    if dtype.is_floating_point:
        return values.to(dtype)
    limits = torch.iinfo(dtype)
    return values.double().round().clamp(limits.min, limits.max).to(dtype)


def _whole_offset(offset: Any) -> Any:
    return offset.round().clamp(_LEAST_OFFSET, _MOST_OFFSET).long()


def npu_trans_quant_param(scale: Any, offset: Any = None, round_mode: int | None = 0) -> Any:
    """Packs scales and offsets into the fixpipe's words. Mode 0 truncates, and 1 rounds to even."""
    need(round_mode in (None, 0, 1), f"round_mode must be 0 or 1, not {round_mode!r}.")
    bits = scale.float().contiguous().view(torch.int32).long()
    if round_mode:
        is_odd = bits >> _DROPPED_BITS & 1
        bits = bits + (1 << _DROPPED_BITS - 1) - 1 + is_odd
    shifted = 0 if offset is None else (_whole_offset(offset) & _OFFSET_MASK) << _OFFSET_PLACE
    return bits & _SCALE_MASK | _SIGNED_RESULT | shifted


def _scale_and_offset(words: Any, offset: Any) -> tuple[Any, Any]:
    """The manual passes an offset both in the words and beside them, and it counts once."""
    packed = _signed(words >> _OFFSET_PLACE, _OFFSET_MASK)
    need(
        offset is None or (_whole_offset(offset) == packed).all(),
        "offset is not the one in this int64 scale. Pass it to npu_trans_quant_param too.",
    )
    return words.to(torch.int32).view(torch.float32), packed if packed.any() else None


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
    y_scale: Any = None,
) -> Any:
    output_dtype, groups = output_dtype or torch.int8, list(group_sizes or ())
    of_integers = x1_dtype is None and x1.dtype in (torch.int8, torch.int32)
    is_mx = parse_dtype(scale_dtype or scale.dtype) is DType.FP8E8M0 or any(groups)
    _lacking(y_scale is not None, "y_scale")
    _lacking(any(groups) and groups != [1, 1, _MX_GROUP], f"group_sizes {groups}")
    _lacking(x1.element_size() != x2.element_size(), f"x1 of {x1.dtype} with x2 of {x2.dtype}")
    x1, x2, scale = _matrix(x1, x1_dtype), _matrix(x2, x2_dtype), _decoded(scale, scale_dtype)
    rows: Any = None if pertoken_scale is None else _decoded(pertoken_scale, pertoken_scale_dtype)
    if is_mx:
        need(rows is not None, "Scales for groups of 32 need a pertoken_scale for those of x1.")
        x1 = x1.float() * _per_element(rows.float(), -1, x1.shape[-1])
        x2 = x2.float() * _per_element(scale.float(), -2, x2.shape[-2])
        scale, rows = torch.ones(1), None
    _lacking(scale.numel() != scale.shape[-1], "A scale for each group of x2's rows")
    _lacking(rows is not None and rows.dim() >= x1.dim(), "A pertoken_scale for each group")

    sums = x1.double() @ x2.double()  # Exact, and far faster than integers.
    if bias is not None and not bias.is_floating_point():
        sums, bias = sums + bias, None
    if output_dtype is torch.int32:
        unscaled = all(x is None for x in (offset, pertoken_scale, bias))
        need(unscaled, "An int32 result takes no offset, pertoken_scale or float bias.")
        return sums.to(torch.int32)
    # torch_npu packs a lone fp32 scale for the fixpipe, which costs it 13 bits.
    on_vector_cores = pertoken_scale is not None or (of_integers and output_dtype is torch.bfloat16)
    if scale.dtype is torch.float32 and not on_vector_cores:
        scale = npu_trans_quant_param(scale, offset)
    if scale.dtype is torch.int64:
        scale, offset = _scale_and_offset(scale, offset)
    need(offset is None or output_dtype is torch.int8, "Only an int8 result takes an offset.")
    result = sums.float() * scale.float()
    result = result if rows is None else result * rows.float().unsqueeze(-1)
    for term in (bias, offset):
        result = result if term is None else result + term.float()
    return _rounded(result, output_dtype)


def _smoothing(values: Any, smooth_scales: Any, group_index: Any, quant_mode: str) -> Any:
    """`group_index` has the end of each expert's rows, and `smooth_scales` a row for each."""
    if group_index is None:
        need(smooth_scales.dim() == 1, "smooth_scales has one axis, unless group_index is given.")
        return smooth_scales.unsqueeze(-1) if quant_mode == "perchannel" else smooth_scales
    need(quant_mode == "pertoken", f"quant_mode {quant_mode} takes no group_index.")
    rows = values.shape[:-1].numel()
    counts = group_index.long().diff(prepend=group_index.new_zeros(1).long())
    need(
        smooth_scales.shape == (len(counts), values.shape[-1]),
        "With group_index, smooth_scales has a row for each group and a column for each of x's.",
    )
    need(counts.min() >= 0 and counts.sum() == rows, f"group_index must rise to {rows:,}.")
    return smooth_scales.repeat_interleave(counts, 0).reshape(values.shape)


def npu_dynamic_quant(
    input: Any,
    *,
    smooth_scales: Any = None,
    group_index: Any = None,
    dst_type: Any = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> Any:
    need(input.dim() > 1, "npu_dynamic_quant needs two axes or more. Add a leading one.")
    need(quant_mode in _SHARING, f"quant_mode is {', '.join(_SHARING)}, not {quant_mode!r}.")
    need(group_index is None or smooth_scales is not None, "group_index needs smooth_scales.")
    values, dst_type, axes = input.float(), dst_type or torch.int8, _SHARING[quant_mode]
    if smooth_scales is not None:
        values = values * _smoothing(values, smooth_scales.float(), group_index, quant_mode)
    is_int4 = dst_type is torch.quint4x2
    codes = DType.INT4 if is_int4 else parse_dtype(_QUANTISED.get(dst_type, dst_type))
    # The library heeds dst_type_max only for hifloat8.
    top = dst_type_max if dst_type_max and codes is DType.HF8 else codes.limits[1]
    largest = values.abs().amax(axes or tuple(range(values.dim())), keepdim=True)
    scale = largest.squeeze(axes) if axes else largest.reshape(1)
    return _rounded((values * (top / largest)).nan_to_num(), dst_type), scale / top


def npu_quantize(
    input: Any, scales: Any, zero_points: Any, dtype: Any, axis: int = 1, div_mode: bool = True
) -> Any:
    """The two modes are two kernels. The one that multiplies has only the last two axes to choose
    from, and gives int4 where it is asked for int32."""
    if div_mode:
        need(dtype is not torch.quint4x2, "quint4x2 needs div_mode=False.")
    else:
        need(axis >= -2, f"With div_mode=False, axis is -2 or the last one, not {axis}.")
        axis, dtype = min(axis, -1), torch.quint4x2 if dtype is torch.int32 else dtype

    def along_axis(values: Any) -> Any:
        trailing = input.dim() - 1 - axis % input.dim() if values.dim() == 1 else 0
        return values.float().reshape(*values.shape, *[1] * trailing)

    scaled = (torch.div if div_mode else torch.mul)(input.float(), along_axis(scales))
    return _rounded(scaled if zero_points is None else scaled + along_axis(zero_points), dtype)


def npu_swiglu(input: Any, dim: int = -1) -> Any:
    need(input.shape[dim] % 2 == 0, f"npu_swiglu halves dim {dim}, so its extent must be even.")
    gate, linear = input.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * linear).to(input.dtype)


def npu_rms_norm(input: Any, gamma: Any, epsilon: float = 1e-6) -> Any:
    values, axes = input.float(), tuple(range(-gamma.dim(), 0))
    reciprocal = torch.rsqrt(values.square().mean(axes, keepdim=True) + epsilon)
    return (values * reciprocal * gamma.float()).to(input.dtype), reciprocal


def npu_add_rms_norm(x1: Any, x2: Any, gamma: Any, epsilon: float = 1e-6) -> Any:
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_rotary_mul(
    input: Any, r1: Any, r2: Any, rotary_mode: str = "half", rotate: Any = None
) -> Any:
    _lacking(rotary_mode not in ("half", "interleave"), f"rotary_mode {rotary_mode!r}")
    values = input.float()
    if rotate is not None:
        turned = values @ rotate.float()
    elif rotary_mode == "half":
        first, second = values.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-values[..., 1::2], values[..., ::2]), -1).flatten(-2)
    cos, sin = (x.to(input.dtype).float() for x in (r1, r2))  # torch_npu casts them first.
    return (values * cos + turned * sin).to(input.dtype)


def npu_dtype_cast(input: Any, dtype: Any, input_dtype: Any = None) -> Any:
    values = _decoded(input, input_dtype)
    if dtype is getattr(torch, "float4_e2m1fn_x2", None):
        return _encoded(values, DType.FP4_E2M1).view(dtype)
    return _encoded(values, dtype) if isinstance(dtype, DType) else values.to(dtype)


def npu_fusion_attention(
    query: Any, key: Any, value: Any, head_num: int, input_layout: str, pse: Any = None,
    padding_mask: Any = None, atten_mask: Any = None, scale: float = 1.0, keep_prob: float = 1.0,
    pre_tockens: int = _EVERY_TOKEN, next_tockens: int = _EVERY_TOKEN, inner_precise: int = 0,
    sparse_mode: int = 0,
) -> Any:  # fmt: skip
    """Of its seven results only the first, the attention, is given."""
    _lacking(input_layout not in ("BNSD", "BSND"), f"the layout {input_layout}")
    _lacking(pse is not None or padding_mask is not None, "pse and padding_mask")
    _lacking(keep_prob != 1 or sparse_mode not in (0, 1, 2, 3), "dropout, or this sparse_mode")
    swap = (1, 2) if input_layout == "BSND" else (0, 0)
    q, k, v = (x.transpose(*swap).float() for x in (query, key, value))
    rows, columns = (torch.arange(x.shape[2]) for x in (q, k))
    ahead, kept = columns - rows[:, None], None
    if sparse_mode > 1:  # Causal, from the upper left corner or from the lower right.
        kept = ahead <= (sparse_mode == 3) * (len(columns) - len(rows))
    elif atten_mask is not None:  # Without a mask, the band is ignored too.
        band = (ahead <= next_tockens) & (ahead >= -pre_tockens)
        kept = ~atten_mask.bool() & (band | (sparse_mode == 1))
    attend = torch.nn.functional.scaled_dot_product_attention
    return (attend(q, k, v, kept, scale=scale, enable_gqa=True).transpose(*swap).to(query.dtype),)
