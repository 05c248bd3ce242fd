"""Tensors as callers hand them over: specs, NumPy arrays, and torch's CPU and meta tensors."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec, spec
from ascendsim.simulator.values.packing import doubled, unpacked


def tensor_of(given: Any) -> Spec | Array | None:
    """An array shares the caller's memory. None if it is no tensor."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(given, torch.Tensor):
        return given if isinstance(given, Spec | np.ndarray) else None
    dtype, raw = parse_dtype(given.dtype), given.detach()
    in_pairs = dtype is DType.FP4_E2M1  # torch has fp4 only two to a byte.
    if raw.is_meta:
        return spec(doubled(tuple(raw.shape)) if in_pairs else tuple(raw.shape), dtype)
    if dtype is DType.BF16 or dtype.is_low_precision:
        raw = raw.view(torch.int16 if dtype is DType.BF16 else torch.uint8)
    array: Array = raw.numpy()
    return unpacked(array, dtype) if in_pairs else array.view(dtype.numpy)


def retyped(tensor: Spec | Array, dtype: DType) -> Spec | Array:
    """A tensor of uint8 as the low-precision elements that its bytes hold."""
    if isinstance(tensor, Spec):
        return spec(doubled(tensor.shape) if dtype.bits < 8 else tensor.shape, dtype, tensor.format)
    return unpacked(tensor, dtype) if dtype.bits < 8 else tensor.view(dtype.numpy)


def storage_of(tensor: Any) -> Any:
    """Of a torch tensor. The stand-in NPU does not see this look."""
    with sys.modules["torch"]._C.DisableTorchFunction():
        return tensor.untyped_storage()


def npu_format(given: Any) -> str:
    """ND or NZ for a torch tensor that is on the stand-in NPU, and else nothing."""
    if not hasattr(given, "untyped_storage"):
        return ""
    return str(getattr(storage_of(given), "npu_format", ""))
