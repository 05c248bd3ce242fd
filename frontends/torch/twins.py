"""Meta tensors that stand for the caller's, and the few values that may steer a program."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any

import torch

from ascendsim.torch.aten import UNINITIALISED, name_of, written_by
from ascendsim.torch.rows import Arguments, storage_id, tensors_in, unrecorded, with_tensors
from ascendsim.torch.sharded import is_sharded, local_of

_MOST_KNOWN_ELEMENTS = 1 << 22


def _on(storage: Any, like: Any) -> Any:
    made = torch.empty(0, dtype=like.dtype, device=storage.device)
    return made.set_(storage, like.storage_offset(), like.shape, like.stride())


def _is_small(x: Any) -> bool:
    return bool(x.untyped_storage().nbytes() <= _MOST_KNOWN_ELEMENTS * x.element_size())


def _may_steer(x: Any) -> bool:
    """Whole numbers, such as lengths, and masks that are added to scores."""
    if x.requires_grad or x.is_complex():
        return False
    if not x.is_floating_point():
        return True
    return x.element_size() > 1 and bool((x == -inf).any())


class KnownValues:
    """What follows from constants alone. It is computed only if the program asks for it."""

    def __init__(self) -> None:
        self._known: dict[int, Any] = {}  # Meta storages, held so that their ids stay their own.
        self._on_cpu: dict[int, Any] = {}
        self._pending: list[tuple[Any, ...]] = []

    def add(self, twin: Any, given: Any) -> None:
        self._known[storage_id(twin)] = twin.untyped_storage()
        self._on_cpu[storage_id(twin)] = given.untyped_storage().clone()

    def has(self, x: Any) -> bool:
        return not x.is_meta or storage_id(local_of(x)) in self._known

    def follow(self, func: Any, args: Sequence[Any], kwargs: Arguments, result: Any) -> None:
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return
        made = [x for x in tensors_in(result) + written_by(func, args, kwargs) if x.is_meta]
        if (
            made
            and all(map(self.has, tensors_in((args, kwargs))))
            and all(map(_is_small, made))
            and torch.Tag.nondeterministic_seeded not in func.tags
            and name_of(func) not in UNINITIALISED
        ):
            # As they are now, since a later call may change a tensor's shape in place.
            call = with_tensors(torch.detach, (tuple(args), dict(kwargs), tensors_in(result)))
            self._pending.append((func, *call))
            self._known |= {storage_id(x): x.untyped_storage() for x in made}
        else:
            self.forget(made)

    def forget(self, tensors: Sequence[Any]) -> None:
        for x in tensors:
            self._known.pop(storage_id(x), None)

    def of(self, given: Any) -> Any:
        """Arguments, with a CPU tensor for each that is known."""
        with unrecorded():
            for func, args, kwargs, results in self._pending:
                args, kwargs = with_tensors(self._values, (args, kwargs))
                computed = func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
                for result, values in zip(results, tensors_in(computed), strict=True):
                    if storage_id(place := self._values(result)) != storage_id(values):
                        place.copy_(values)
            self._pending.clear()
            return with_tensors(lambda x: self._values(x) if self.has(x) else x, given)

    def _values(self, x: Any) -> Any:
        if not x.is_meta:
            return x
        if storage_id(x) not in self._on_cpu:
            self._on_cpu[storage_id(x)] = torch.UntypedStorage(x.untyped_storage().nbytes())
        return _on(self._on_cpu[storage_id(x)], x)


class Twins:
    def __init__(self) -> None:
        self.values = KnownValues()
        self._twins: dict[int, tuple[Any, Any]] = {}  # By id, with the tensor that has the id.
        self._storages: dict[int, Any] = {}
        self._gradients: dict[int, tuple[Any, Any]] = {}

    def of(self, given: Any, is_constant: bool = False) -> Any:
        """A number on the CPU, such as an optimiser's count of steps, stays there as a copy."""
        if given.is_meta:
            if given.requires_grad and given.is_leaf:
                self._gradients.setdefault(id(given), (given, given.grad))
            return given
        if id(given) not in self._twins:
            with unrecorded():
                stays = not (given.ndim or given.requires_grad or is_sharded(given))
                twin = given.clone() if stays else self._meta_twin(given, is_constant)
            self._twins |= {id(given): (given, twin), id(twin): (twin, twin)}
        return self._twins[id(given)][1]

    def _meta_twin(self, given: Any, is_constant: bool) -> Any:
        if is_sharded(given):
            twin = type(given)(self.of(local_of(given)), given._spec, requires_grad=False)
        else:
            twin = self._on_meta(given, is_constant)
        twin.requires_grad_(given.requires_grad)
        if given.is_leaf and given.grad is not None:
            twin.grad = self.of(given.grad)
        return twin

    def _on_meta(self, given: Any, is_constant: bool) -> Any:
        is_new = storage_id(given) not in self._storages
        fresh = torch.UntypedStorage(given.untyped_storage().nbytes(), device="meta")
        twin = _on(self._storages.setdefault(storage_id(given), fresh), given)
        if is_new and _is_small(given) and (is_constant or _may_steer(given)):
            self.values.add(twin, given)
        return twin

    def restore_gradients(self) -> None:
        """Of the caller's own meta tensors, which have no twin to take them."""
        for leaf, gradient in self._gradients.values():
            leaf.grad = gradient
