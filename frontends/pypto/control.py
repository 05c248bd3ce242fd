"""Loops and conditions. The body runs as ordinary Python, with the sizes known."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.tensors import integers
from ascendsim.pypto import settings
from ascendsim.pypto.launch import active
from ascendsim.pypto.scalars import LoopIndex, SymbolicScalar
from ascendsim.simulator.kernels.recording import MAX_KERNEL_OPS

Item = TypeVar("Item")


def _range(bounds: tuple[Any, ...], keywords: dict[str, Any]) -> range:
    given = dict(
        zip(
            ("stop",) if len(bounds) == 1 and "stop" not in keywords else ("start", "stop", "step"),
            bounds,
            strict=False,
        )
    )
    given = {"start": 0, "step": 1} | given | keywords
    start, stop, step = integers(
        [given.get(n) for n in ("start", "stop", "step")], "a loop's bounds", "0, 8"
    )
    if not step:
        raise InputError("a loop's step cannot be 0.")
    if len(indices := range(start, stop, step)) > MAX_KERNEL_OPS:
        raise InputError(
            f"a loop may run {MAX_KERNEL_OPS:,} times, not {len(indices):,}. Simulate fewer."
        )
    return indices


def _index(value: int, step: int, whole: range) -> LoopIndex:
    index = LoopIndex(value)
    index.is_first, index.is_last = value == whole.start, value + step not in whole
    return index


def _scoped(items: Iterable[Item], keywords: dict[str, Any]) -> Iterator[Item]:
    """Each iteration starts from the settings before the loop, and so does what follows it."""
    recording = active().recording
    settings.note_options(**keywords)
    outer = settings.current.get()
    inner = replace(outer, label=outer.label or str(keywords.get("name") or ""))
    try:
        for item in items:
            recording.cut()
            settings.current.set(inner)
            yield item
    finally:
        recording.cut()
        settings.current.set(outer)


def loop(*bounds: Any, **keywords: Any) -> Iterator[LoopIndex]:
    """loop(stop) or loop(start, stop, step=1)"""
    whole = _range(bounds, keywords)
    return _scoped((_index(value, whole.step, whole) for value in whole), keywords)


def loop_unroll(*bounds: Any, **keywords: Any) -> Iterator[tuple[LoopIndex, int]]:
    """Yields (index, n). Each factor, from the largest down to 1, takes as many chunks as fit."""
    whole = _range(bounds, keywords)
    factors = {1, *integers(list(keywords.pop("unroll_list", None) or ()), "unroll_list", "[4, 2]")}
    if min(factors) < 1:
        raise InputError("the factors of unroll_list must be at least 1.")

    def chunks() -> Iterator[tuple[LoopIndex, int]]:
        done = 0
        for factor in sorted(factors, reverse=True):
            while len(whole) - done >= factor:
                yield _index(whole[done], factor * whole.step, whole), factor * whole.step
                done += factor

    return _scoped(chunks(), keywords)


def _loop_index(scalar: Any) -> LoopIndex:
    if not isinstance(scalar, LoopIndex):
        raise InputError("is_loop_begin and is_loop_end take the index of a pypto.loop itself.")
    return scalar


def is_loop_begin(scalar: LoopIndex) -> SymbolicScalar:
    return SymbolicScalar(_loop_index(scalar).is_first)


def is_loop_end(scalar: LoopIndex) -> SymbolicScalar:
    return SymbolicScalar(_loop_index(scalar).is_last)


def cond(scalar: Item) -> Item:
    return scalar
