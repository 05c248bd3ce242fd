"""A launch's arguments: which are known when it is compiled, and where its tensors lie."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ascendsim.api.deferred import Span, handed_out
from ascendsim.api.operands import storage_of
from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Shape, Spec, dense_strides
from ascendsim.ops.stacks.triton.code.builder import constant_array
from ascendsim.simulator.values.grid.driver import Operands
from ascendsim.simulator.values.grid.memory import Storage, address_of
from ascendsim.triton.language import TYPES
from ascendsim.triton.language.types import DTYPES, dtype, pointer_type, type_of_number, unwrapped
from ascendsim.triton.reader import AtRunTime
from ascendsim.triton.source import Source


class Reinterpreted(NamedTuple):
    """What `triton.reinterpret` gives: a tensor whose bytes are read as another type."""

    base: Any
    dtype: dtype


class _Tensor(NamedTuple):
    spec: Spec
    size_bytes: int  # Of its whole storage, all of which a kernel may reach.
    offset_bytes: int = 0
    data: Array | None = None


def _bytes_of(array: Array) -> Array:
    """From the first that it covers to the last."""
    low, high = byte_bounds(array)
    corner = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in array.strides) or ...]
    first = np.lib.stride_tricks.as_strided(corner, (1,), (array.itemsize,)).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first, ((high - low) * bool(array.size),), (1,))


def _tensor(name: str, given: Any) -> _Tensor | None:
    torch = sys.modules.get("torch")
    if isinstance(given, Spec):
        return _Tensor(given, given.size_bytes)
    if isinstance(given, np.ndarray):
        owner = given
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        data = _bytes_of(owner).view()
        data.flags.writeable = given.flags.writeable and data.flags.writeable
        like = Spec(given.shape, parse_dtype(given.dtype))
        return _Tensor(like, len(data), given.ctypes.data - data.ctypes.data, data)
    if torch is None or not isinstance(given, torch.Tensor):
        return None
    like, storage = Spec(tuple(given.shape), parse_dtype(given.dtype)), storage_of(given)
    offset_bytes = given.storage_offset() * given.element_size()
    if given.is_meta:
        return _Tensor(like, storage.nbytes(), offset_bytes)
    return _Tensor(
        like,
        storage.nbytes(),
        offset_bytes,
        Span(storage.data_ptr(), storage.nbytes()).bytes(storage),
    )


@dataclass
class Arguments:
    compiled_as: dict[str, Any] = field(default_factory=dict)  # A constant, or AtRunTime.
    values: list[Array] = field(default_factory=list)  # Of those that are AtRunTime.
    storages: list[Storage] = field(default_factory=list)
    tensors: dict[str, tuple[int, Any]] = field(default_factory=dict)  # Its storage, and as given.
    texts: list[str] = field(default_factory=list)

    @property
    def has_values(self) -> bool:
        return all(x.data is not None for x in self.storages)

    def operands(self, grid: Shape) -> Operands:
        return Operands(grid, self.values, self.storages, handed_out.bytes_at)

    def _add_tensor(self, name: str, given: Any, found: _Tensor, element: dtype | None) -> None:
        if found.spec.dtype not in DTYPES:
            raise InputError(
                f"Triton has no type for the {found.spec.dtype} of {name}. Pass its bytes as uint8."
            )
        span = None if found.data is None else Span.of(found.data)
        same = [x.data is not None and Span.of(x.data) == span for x in self.storages]
        if not any(same):
            self.storages.append(Storage(name, found.size_bytes, found.data, found.spec.dtype))
        number = [*same, True].index(True)
        self.tensors[name] = number, given
        self.compiled_as[name] = AtRunTime(pointer_type(element or DTYPES[found.spec.dtype]))
        self.values.append(np.array([address_of(number, found.offset_bytes)], np.int64))
        self.texts.append(str(found.spec))

    def _add_number(self, name: str, number: float, annotation: str, is_specialised: bool) -> None:
        declared = TYPES.get(annotation.rpartition(".")[2]) or dtype(annotation)
        held = declared.held_as if declared in DTYPES.values() else type_of_number(number)
        held = DType.INT64 if held is DType.UINT32 and declared not in DTYPES.values() else held
        self.texts.append(f"{number:g}" if isinstance(number, float) else str(number))
        if is_specialised and type(number) is int and number == 1:
            self.compiled_as[name] = 1  # On Ascend this decides whether a stride is contiguous.
        else:
            self.compiled_as[name] = AtRunTime(DTYPES[held])
            self.values.append(constant_array(number, held))


def arguments_of(
    source: Source, named: Mapping[str, Any], unspecialised: Collection[str]
) -> Arguments:
    found = Arguments()
    for name in source.signature.parameters:
        given, element = unwrapped(named[name]), None
        given = given.item() if isinstance(given, np.generic) else given
        if isinstance(given, Reinterpreted):
            given, element = given
        if tensor := _tensor(name, given):
            if name in source.constexprs:
                raise InputError(f"{name} is a tl.constexpr, so it cannot be a tensor.")
            found._add_tensor(name, given, tensor, element)
        elif isinstance(given, int | float) and name not in source.constexprs:
            found._add_number(name, given, source.annotation(name), name not in unspecialised)
        else:
            found.compiled_as[name] = tuple(given) if isinstance(given, list) else given
            found.texts.append(f"{name}={excerpt(getattr(given, '__name__', given), 24)}")
    return found


class ShapeOnly(Spec):
    """A spec that answers what a grid, a heuristic or an autotuner's key asks of a tensor."""

    def numel(self) -> int:
        return self.elements

    def dim(self) -> int:
        return len(self.shape)

    def element_size(self) -> int:
        return self.dtype.size_bytes

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def stride(self, axis: int | None = None) -> Any:
        strides = dense_strides(self.shape)
        return strides if axis is None else strides[axis]
