"""A launch of the vendor's library on torch's tensors, and what the translations to it share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch


class Row(NamedTuple):
    name: str  # As torch calls it.
    type: str  # As the library does.
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    attributes: Mapping[str, Any] = {}
    overlaps: bool = False  # A collective that the die does not wait for.


Arguments = Mapping[str, Any]  # Of an aten call, by the names in its schema.
Launches = Iterator[tuple[Any, ...]]  # Each has the fields of a Row after its name.
Translation = Callable[[Arguments, list[Any]], Launches]
Translations = Mapping[str, Translation]  # A key is one or more aten names, separated by spaces.

unrecorded = torch._C._DisableTorchDispatch


def tensors_in(given: Any) -> list[Any]:
    """Of a call's arguments or results. It runs for every call, so it leaves pytree alone."""
    if isinstance(given, dict):
        given = list(given.values())
    if isinstance(given, list | tuple):
        return [x for item in given for x in tensors_in(item)]
    return [given] if isinstance(given, torch.Tensor) else []


def with_tensors(change: Callable[[Any], Any], given: Any) -> Any:
    """A call's arguments, with each tensor changed."""
    if type(given) in (list, tuple):
        return type(given)(with_tensors(change, item) for item in given)
    if type(given) is dict:
        return {name: with_tensors(change, item) for name, item in given.items()}
    return change(given) if isinstance(given, torch.Tensor) else given


def storage_id(x: Any) -> int:
    """It stays its own only while the storage lives."""
    return int(x.untyped_storage()._cdata)


def without_repeats(x: Any) -> Any:
    """An expanded tensor, as what it expands."""
    if 0 not in x.stride():
        return x
    shape = [n if stride else min(n, 1) for n, stride in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(shape, x.stride())


def laid(x: Any, *shape: int) -> Any:
    """A dense tensor on the storage of `x` if that is large enough, as near to `x` as it fits."""
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    spare = x.untyped_storage().nbytes() // x.element_size() - prod(shape)
    if spare < 0:
        return x.new_empty(shape)
    return x.detach().as_strided(shape, strides, min(spare, x.storage_offset()))


def read_as(x: Any, *shape: int) -> Any:
    """All of `x`, in the shape that a kernel takes. Its strides still decide if it is copied."""
    dense = laid(x, *shape)
    if not (window := window_of(x)).is_contiguous():
        dense._ascendsim_window = window
    return dense


def window_of(x: Any) -> Any:
    """The tensor whose strides say where the elements of a row's operand lie."""
    return getattr(x, "_ascendsim_window", x)


def flat(x: Any) -> Any:
    return read_as(x, x.numel())
