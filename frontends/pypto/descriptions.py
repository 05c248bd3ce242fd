"""from_torch, and the operands that such descriptions of tensors stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ascendsim.api.operands import npu_format, tensor_of
from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec, integers, spec
from ascendsim.pypto.enums import DataType, StatusType, TileOpFormat, own_dtype, pypto_dtype
from ascendsim.pypto.parameters import Passed
from ascendsim.pypto.scalars import run_time
from ascendsim.pypto.tensors import Tensor
from ascendsim.simulator.values.memory import as_storage
from ascendsim.simulator.values.packing import doubled, packed_bytes, unpacked


def from_torch(
    tensor: Any,
    name: str = "",
    dynamic_axis: Sequence[int] | None = None,
    tensor_format: TileOpFormat | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    """A description that keeps the data. Since 0.2.0, a jit kernel takes the tensor itself."""
    if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")) or isinstance(tensor, Tensor):
        raise InputError(f"from_torch takes a torch tensor or an array, not {excerpt(tensor)}.")
    dtype, shape = dtype or pypto_dtype(parse_dtype(tensor.dtype)), list(tensor.shape) or [1]
    if dtype.name.startswith("DT_FP4") and tensor.dtype != DType.FP4_E2M1.numpy:
        shape[-1] *= 2
    for axis in integers(() if dynamic_axis is None else dynamic_axis, "dynamic_axis", "[0]"):
        if not -len(shape) <= axis < len(shape):
            raise InputError(f"dynamic_axis {axis} is no axis of {shape}.")
        shape[axis] = -1
    held = tensor.format if isinstance(tensor, Spec) else npu_format(tensor) or "ND"
    layout = tensor_format or TileOpFormat[f"TILEOP_{held}"]
    made = Tensor(shape, dtype, name, layout)
    made._data = tensor
    return made


def operand_of(name: str, declared: Tensor, data: Spec | Array | None) -> Passed:
    """Data is taken as raw bytes, and gives only the sizes that are dynamic."""
    dtype, wanted = own_dtype(declared.dtype), declared.shape
    free = [n is StatusType.DYN or n == -1 for n in wanted]
    array = None if isinstance(data, Spec) else data
    if array is not None and (packed := packed_bytes(array)) is not None:
        array = packed
    in_pairs = array is not None and dtype.bits < 8 and array.dtype != dtype.numpy
    known = data if array is None else array
    sizes = (
        known.shape if known is not None and len(known.shape) == len(wanted) else (1,) * len(wanted)
    )
    sizes = doubled(sizes) if in_pairs else sizes
    extents = [int(m if is_free else n) for n, m, is_free in zip(wanted, sizes, free, strict=True)]
    own = spec(extents, dtype, declared.format.name)
    size_bytes, elements = own.size_bytes if in_pairs else own.host_bytes, None
    if array is not None:
        if array.nbytes < size_bytes or not array.flags.c_contiguous:
            raise InputError(f"{name} is declared as {own}. Pass {size_bytes:,} contiguous bytes.")
        raw = as_storage(array)[:size_bytes]
        elements = unpacked(raw, dtype, own.shape) if in_pairs else raw.view(dtype.numpy)
    shape = [run_time(n, name, a) if free[a] else n for a, n in enumerate(extents)]
    return Passed(own, shape, elements)


def is_description(given: Any) -> bool:
    return isinstance(given, Tensor) and given._data is not None


def described_operand(name: str, described: Tensor) -> Passed:
    """For what from_torch has made."""
    data = tensor_of(described._data)
    if not (data is None or isinstance(data, Spec) or data.flags.c_contiguous):
        raise InputError(f"{name} must be contiguous. Give from_torch its .contiguous().")
    return operand_of(name, described, data)._replace(given=described._data)
