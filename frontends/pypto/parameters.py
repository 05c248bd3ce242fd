"""Binds a kernel's operands to its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ascendsim.configs.errors import InputError
from ascendsim.operands import tensor_of
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec, spec
from ascendsim.pypto.enums import StatusType, own_dtype
from ascendsim.pypto.scalars import SymbolicScalar
from ascendsim.pypto.tensors import Tensor


class Passed(NamedTuple):
    spec: Spec
    shape: list[int]  # With its dynamic axes symbolic.
    array: Array | None


def operands_of(arguments: Mapping[str, Any], annotations: Mapping[str, Any]) -> dict[str, Passed]:
    """The arguments that are tensors."""
    found = {}
    for name, given in arguments.items():
        declared, tensor = annotations.get(name), tensor_of(given)
        if tensor is None:
            if isinstance(declared, Tensor) and given is not None:
                raise InputError(
                    f"{name} must be an array, a torch tensor or a spec, not "
                    f"{type(given).__name__}."
                )
            continue
        declared = declared if isinstance(declared, Tensor) else Tensor()
        array = None if isinstance(tensor, Spec) else tensor
        if array is not None and not (array.flags.c_contiguous and array.dtype.isnative):
            raise InputError(
                f"{name} must be contiguous and in this machine's byte order. Pass "
                f"{name}.contiguous() or np.ascontiguousarray({name})."
            )
        layout = "NZ" if getattr(tensor, "format", "") == "NZ" else declared.format.name
        own = spec(tensor.shape, tensor.dtype, layout)
        found[name] = Passed(own, _shape_of(name, own, declared), array)
    return found


def _shape_of(name: str, given: Spec, declared: Tensor) -> list[int]:
    """Dynamic axes become symbolic. What the annotation fixes must match."""
    wanted, dtype = declared.shape or [...], given.dtype
    if ... not in wanted and any(isinstance(n, StatusType) for n in wanted):
        wanted.append(...)  # Such an annotation speaks only of the leading axes.
    if ... in wanted:
        at = wanted.index(...)
        wanted[at : at + 1] = [StatusType.STATIC] * (len(given.shape) - len(wanted) + 1)
    fixed = (
        (n, m) for n, m in zip(wanted, given.shape, strict=False) if isinstance(n, int) and n >= 0
    )
    if (
        len(wanted) != len(given.shape)
        or any(n != m for n, m in fixed)
        or (declared._dtype is not None and own_dtype(declared._dtype) is not dtype)
    ):
        raise InputError(
            f"{name} is annotated {declared}, but {dtype} of shape {list(given.shape)} was passed."
        )
    dynamic = [n is StatusType.DYN or n == -1 for n in wanted]
    return [SymbolicScalar(n) if free else n for n, free in zip(given.shape, dynamic, strict=True)]
