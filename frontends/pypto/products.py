"""pypto.matmul and scaled_mm, which take their bias, scale and relu in `extend_params`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, unknown
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import View
from ascendsim.ops.stacks.pypto.compiler.refusals import MistakeError
from ascendsim.pypto import settings
from ascendsim.pypto.enums import DataType, ReLuType, TransMode
from ascendsim.pypto.failures import forgiving
from ascendsim.pypto.operations import Given, apply
from ascendsim.pypto.tensors import Tensor

_EXTEND_PARAMS = ("bias_tensor", "scale", "scale_tensor", "relu_type", "trans_mode")


def _low_words(scales: Tensor) -> Tensor:
    """The fixpipe's scales are fp32 bits in the low half of 64-bit words."""
    wide = scales._held
    strides = tuple(2 * stride for stride in wide.strides)
    low = View(wide.shape, DType.FP32, wide.format, wide.storage, strides, 2 * wide.offset)
    return Tensor._of(low, scales.shape, window=True)


def extras_of(extend_params: Mapping[str, Any] | None, c_matrix_nz: bool = False) -> Given:
    extra = dict(extend_params or {})
    for key in extra.keys() - set(_EXTEND_PARAMS):
        raise unknown("key of extend_params", key, _EXTEND_PARAMS)
    if c_matrix_nz:
        raise InputError("PyPTO's matmul does not support c_matrix_nz. Leave it False.")
    scale = extra.get("scale_tensor")
    if isinstance(scale, Tensor) and scale._held.dtype.size_bytes == 8:
        scale = _low_words(scale)
    return {
        "bias": extra.get("bias_tensor"),
        "scale": scale if isinstance(scale, Tensor) else extra.get("scale") or None,
        "relu": extra.get("relu_type") is ReLuType.RELU,
        "split_k": settings.current.get().split_k,
    }


def _refuse_library_forms(a: Any, b: Any, extras: Given) -> None:
    """These are the vendor's operators, which the catalogue's matmul also stands for."""
    if extras["scale"] is None or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return
    own, bias = a._held.dtype, extras["bias"]
    if own.kind == "f" and b._held.dtype.kind != "f":
        raise MistakeError("dtype", "matmul's operands must share a dtype. Cast the weights.")
    if extras["split_k"]:
        raise MistakeError("attr", "enable_split_k takes no scale. Apply it after the matmul.")
    if own.kind != "f" and isinstance(bias, Tensor) and bias._held.dtype.kind == "f":
        raise MistakeError("dtype", f"A {own} matmul takes its bias as int32. Add it afterwards.")


@forgiving
def matmul(
    input: Tensor,
    mat2: Tensor,
    out_dtype: DataType,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: Mapping[str, Any] | None = None,
) -> Any:
    extras, mode = extras_of(extend_params, c_matrix_nz), (extend_params or {}).get("trans_mode")
    _refuse_library_forms(input, mat2, extras)
    given = {
        "input": input, "mat2": mat2, **extras, "out_dtype": out_dtype, "a_trans": a_trans,
        "b_trans": b_trans, "hf32": mode not in (None, TransMode.CAST_NONE),
    }  # fmt: skip
    return apply(find_op("matmul"), given)


@forgiving
def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    out_dtype: DataType,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    scale_a_trans: bool = False,
    scale_b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: Mapping[str, Any] | None = None,
) -> Any:
    extras = extras_of(extend_params, c_matrix_nz)
    _refuse_library_forms(mat_a, mat_b, extras)
    given = {
        "mat_a": mat_a, "mat_b": mat_b, "scale_a": scale_a, "scale_b": scale_b, **extras,
        "out_dtype": out_dtype, "a_trans": a_trans, "b_trans": b_trans,
        "scale_a_trans": scale_a_trans, "scale_b_trans": scale_b_trans,
    }  # fmt: skip
    return apply(find_op("scaled_mm"), given)
