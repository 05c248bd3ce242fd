"""Loops and conditions."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.recorder import MAX_RECORDED_OPS
from ascendsim.ops.ir.tensors import integers
from ascendsim.ops.rules.traced import UNROLL, Site
from ascendsim.pypto import scalars, settings
from ascendsim.pypto.branches import is_parsed
from ascendsim.pypto.carried import Handed, live_names
from ascendsim.pypto.compiler.refusals import NotModelledError, refuse, user_line
from ascendsim.pypto.compiler.survey import Survey
from ascendsim.pypto.parallel import OpenLoop
from ascendsim.pypto.scalars import SymbolicScalar
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import Tracer, active, running, surveying
from ascendsim.pypto.traps import check_counters

_NAMES = ("name", "idx_name", "start", "stop", "step")  # Keywords that are no options.
_numbers = count()


class Loop:
    """Each iteration starts from the settings before the loop, and so does what follows it."""

    def __init__(self, bounds: tuple[Any, ...], keywords: dict[str, Any], in_chunks: bool) -> None:
        """With `in_chunks`, the body is given each unrolled chunk whole."""
        if not 1 <= len(bounds) <= 3:
            refuse(
                "call",
                "A loop takes its bounds by position: loop(stop) or loop(start, stop, step).",
            )
        alone = len(bounds) == 1 and "stop" not in keywords
        given = dict(zip(("stop",) if alone else ("start", "stop", "step"), bounds, strict=False))
        given = {"start": 0, "step": 1} | given | keywords
        self._start, stop, step = scalars.varying_integers(
            [given.get(n) for n in ("start", "stop", "step")], "a loop's bounds", "0, 8"
        )
        if not step and not surveying():
            raise InputError("a loop's step cannot be 0.")
        step = step or 1
        factors = {1, *integers(list(keywords.get("unroll_list") or ()), "unroll_list", "[4, 2]")}
        if min(factors) < 1:
            raise InputError("the factors of unroll_list must be at least 1.")
        if not in_chunks and (tracer := running.get()):
            own = tuple(sorted(factors, reverse=True))
            factors = {1, *tracer.chosen(Site(UNROLL, user_line()), own)}
        self._step, self._keywords, self._in_chunks = step, keywords, in_chunks
        self._factors = sorted(factors, reverse=True)
        self._trips = scalars.plain(scalars.max(0, -((self._start - stop) // step)))
        self._items: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._items is not None:
            return self._items
        return self._iterations(sys._getframe(1), sys._getframe(1).f_lasti)

    def __next__(self) -> Any:
        self._items = self._items or self._iterations(sys._getframe(1), 0)
        return next(self._items)

    def _iterations(self, frame: FrameType, offset: int) -> Iterator[Any]:
        tracer = active()
        tracer.note(
            {name: x for name, x in self._keywords.items() if name not in _NAMES and x is not None}
        )
        if self._keywords.get("submit_before_loop"):
            tracer.recorder.submit()
        outer, number = settings.current.get(), next(_numbers)
        label = outer.label or str(self._keywords.get("name") or "")
        inner, done = replace(outer, label=label, in_loop=True), 0
        depth, first_storage = len(tracer.passes), len(tracer.builder.storage_bytes)
        parallel = bool(self._keywords.get("parallel"))
        if self._trips > 1:
            check_counters(tracer, frame, offset)
        try:
            for factor in self._factors:
                chunks, width = (self._trips - done) // factor, factor if self._in_chunks else 1
                if tracer.survey is None:
                    passes = _positions(tracer, chunks, frame, offset)
                else:
                    passes = _paths(tracer, tracer.survey, frame)
                for chunk in passes:
                    tracer.graphs.cut()
                    for within in range(0, factor if tracer.survey is None else 1, width):
                        position = done + chunk * factor + within
                        index = scalars.run_time(
                            self._start + position * self._step, number, within
                        )
                        index.ends = position == 0, position + width >= self._trips
                        tracer.passes[depth:] = [object()]
                        tracer.parallel.loops[depth - 1 :] = [
                            OpenLoop(number, position, parallel, first_storage)
                        ]
                        settings.current.set(inner)
                        yield (index, factor * int(self._step)) if self._in_chunks else index
                done += chunks * factor
        finally:
            del tracer.passes[depth:], tracer.parallel.loops[depth - 1 :]
            tracer.graphs.cut()
            settings.current.set(outer)


def _paths(tracer: Tracer, survey: Survey, frame: FrameType) -> Iterator[int]:
    """Python keeps the names that one path has set. PyPTO's parser gives them to no other."""
    outer, first_storage = set(frame.f_locals), len(tracer.builder.storage_bytes)
    for position in tracer.paths(survey):
        names = dict(frame.f_locals) if is_parsed(frame.f_code, tracer) else {}
        kept = {id(names[name]) for name in outer & names.keys()}
        tracer.other_paths |= {
            x: name
            for name, x in names.items()
            if isinstance(x, Tensor)
            and id(x) not in kept
            and x._view
            and x._view.storage >= first_storage
        }
        yield position
    tracer.other_paths.clear()


def _positions(tracer: Tracer, trips: int, frame: FrameType, offset: int) -> Iterator[Any]:
    folder = tracer.folder
    names = live_names(frame.f_code, offset) if folder else None
    if folder and names is not None and (folder.in_loop or trips > 1):
        yield from folder.positions(trips, partial(Handed, frame, names))
        return
    if trips > MAX_RECORDED_OPS:
        raise NotModelledError(
            f"a loop may run {MAX_RECORDED_OPS:,} times, not {trips:,}. Simulate fewer."
        )
    try:
        for position in range(trips):
            tracer.recorder.cut()
            yield position
    finally:
        tracer.recorder.cut()


def loop(*bounds: Any, **keywords: Any) -> Loop:
    """loop(stop) or loop(start, stop, step=1)"""
    return Loop(bounds, keywords, in_chunks=False)


def loop_unroll(*bounds: Any, **keywords: Any) -> Loop:
    """Yields (index, n). Each factor, from the largest down to 1, takes as many chunks as fit."""
    return Loop(bounds, keywords, in_chunks=True)


def _ends(scalar: Any) -> tuple[Any, Any]:
    ends: tuple[Any, Any] | None = getattr(scalar, "__dict__", {}).get("ends")
    if ends is None:
        raise InputError("is_loop_begin and is_loop_end take the index of a pypto.loop itself.")
    return ends


def is_loop_begin(scalar: SymbolicScalar) -> SymbolicScalar:
    return scalars.run_time(_ends(scalar)[0], "begin", scalar.shadow)


def is_loop_end(scalar: SymbolicScalar) -> SymbolicScalar:
    return scalars.run_time(_ends(scalar)[1], "end", scalar.shadow)


def cond(scalar: Any) -> Any:
    if not scalars.is_run_time(scalar):
        return scalar
    wrapped = scalars.symbolic_scalar(scalar)
    wrapped.wrapped = True
    return wrapped
