"""Tensors as callers hand them over: specs, NumPy arrays, and torch's CPU and meta tensors."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec, spec


def tensor_of(given: Any) -> Spec | Array | None:
    """An array shares the caller's memory. None if it is no tensor."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(given, torch.Tensor):
        return given if isinstance(given, Spec | np.ndarray) else None
    dtype, raw = parse_dtype(given.dtype), given.detach()
    if raw.is_meta:
        return spec(tuple(raw.shape), dtype)
    array: Array = (raw.view(torch.int16) if dtype is DType.BF16 else raw).numpy()
    return array.view(dtype.numpy)


def npu_format(given: Any) -> str:
    """ND or NZ for a torch tensor that is on the stand-in NPU, and else nothing."""
    if not hasattr(given, "untyped_storage"):
        return ""
    return str(getattr(given.untyped_storage(), "npu_format", ""))
