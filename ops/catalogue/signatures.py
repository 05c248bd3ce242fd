"""Checks operands against the shapes that an op's manual gives them, such as "B S Hk Dk"."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NoReturn

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import FLOATS, parse_real
from ascendsim.ops.ir.op import Call, Keyword, MeaninglessCallError, Objection, Page
from ascendsim.ops.ir.tensors import Spec

FLOAT_PAGE = Page(dtypes=FLOATS, any_size=True)


def refuse(message: str, code: str = "shape") -> NoReturn:
    raise MeaninglessCallError(code, message)


def operand(call: Call, name: str) -> Spec | None:
    given = call.arguments[call.op.operands.index(name)]
    return given if isinstance(given, Spec) else None


def extents(call: Call, known: dict[str, int] | None = None, /, **axes: str) -> dict[str, int]:
    """The extent of each named axis. Operands must agree on them, and with those `known`."""
    found = dict(known or {})
    for name, text in axes.items():
        if (tensor := operand(call, name)) is None:
            continue
        labels = text.split()
        wanted = f"{call.op.name} takes {name} as [{', '.join(labels)}]"
        if len(tensor.shape) != len(labels):
            refuse(f"{wanted}, not {tensor.shape}. Reshape it.", "rank")
        if 0 in tensor.shape:
            refuse(f"{wanted}, and {tensor} is empty. Every extent must be at least 1.", "size")
        for label, extent in zip(labels, tensor.shape, strict=True):
            expected = int(label) if label.isdigit() else found.setdefault(label, extent)
            if extent != expected:
                axis = "that axis" if label.isdigit() else label
                refuse(f"{wanted}, not {tensor.shape}. Make {axis} {expected:,}.")
    return found


def floats(call: Call, *names: str) -> None:
    for name in names:
        if (tensor := operand(call, name)) and not is_plain_float(tensor):
            refuse(_not_a_float(call, name, tensor), "dtype")


def indices(call: Call, *names: str) -> None:
    for name in names:
        if (tensor := operand(call, name)) and tensor.dtype not in (DType.INT32, DType.INT64):
            message = f"{call.op.name}'s {name} must be int32 or int64, not {tensor.dtype}."
            refuse(f"{message} Cast it.", "dtype")


def by_column(call: Call, columns: int, *names: str, or_one: bool = False) -> None:
    """Each has a float for each column, as [N] or [1, N]; or with `or_one`, one for all."""
    floats(call, *names)
    allowed = [shape for n in (columns, *[1] * or_one) for shape in ((n,), (1, n))]
    for name in names:
        if (tensor := operand(call, name)) and tensor.shape not in allowed:
            message = f"{call.op.name} takes {name} as ({columns},), not {tensor.shape}."
            refuse(f"{message} Give one for each column.", "broadcast")


def _not_a_float(call: Call, name: str, tensor: Spec) -> str:
    return f"{call.op.name}'s {name} must be fp16, bf16 or fp32, not {tensor.dtype}. Cast it."


def all_floats(call: Call, device: Device) -> Iterator[Objection]:
    for name in call.op.operands:
        tensor = operand(call, name)
        if tensor and name not in call.op.uniform and not is_plain_float(tensor):
            yield Objection("dtype", _not_a_float(call, name, tensor), despite_force=True)


def is_plain_float(tensor: Spec) -> bool:
    return tensor.dtype.kind == "f" and not tensor.dtype.is_low_precision


def _parse_epsilon(name: str, given: object) -> float:
    if (value := parse_real(name, given)) < 0:
        raise InputError(f"{name} must be 0 or more, not {excerpt(given)}.")
    return value


EPSILON = Keyword(1e-6, _parse_epsilon)
