"""Loops and conditions."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.recorder import MAX_RECORDED_OPS
from ascendsim.ops.ir.sites import Line, Site, user_line
from ascendsim.ops.ir.tensors import integers
from ascendsim.ops.stacks.pypto.compiler.refusals import By, NotModelledError, refuse
from ascendsim.ops.stacks.pypto.compiler.survey import Survey
from ascendsim.ops.stacks.pypto.compiler.syntax import rebound_in_loop, uses_chunk_length
from ascendsim.ops.stacks.pypto.compiler.unrolling import Bounds, Chunks, Iteration
from ascendsim.pypto import scalars, settings
from ascendsim.pypto.branches import is_parsed
from ascendsim.pypto.carried import Handed, live_names, python_state
from ascendsim.pypto.parallel import OpenLoop
from ascendsim.pypto.repeats import note_call
from ascendsim.pypto.scalars import SymbolicScalar
from ascendsim.pypto.sites import UNROLL
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import Tracer, active, running, surveying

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
        start, stop, step = scalars.varying_integers(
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
        self._bounds, self._keywords = Bounds(start, stop, step), keywords
        self._given_bounds = [given.get(name) for name in ("start", "stop", "step")]
        self._factors, self._in_chunks = sorted(factors, reverse=True), in_chunks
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
        outer, number, compiled = settings.current.get(), next(_numbers), tracer.compiled
        label = outer.label or str(self._keywords.get("name") or "")
        inner = replace(outer, label=label, in_loop=True)
        depth, first_storage = len(tracer.passes), len(tracer.builder.storage_bytes)
        parallel, state = bool(self._keywords.get("parallel")), _State(tracer, frame, offset)
        if tracer.survey is None:
            note_call(tracer, "loop", self._given_bounds)
        scalars.need_arguments_only(self._given_bounds, "A loop's bound")
        index_name = self._keywords.get("idx_name")
        if index_name and any(x.index_name == index_name for x in tracer.parallel.loops):
            message = f"A loop around this one has the idx_name {index_name!r} too. Rename one."
            refuse("syntax", message, By.OLD)
        if self._in_chunks:
            self._check_chunks(tracer, frame)
        entry, line = compiled.place, Line(frame.f_code.co_filename, frame.f_lineno)
        try:
            with tracer.graphs.in_loop(), tracer.bodies.loop(self._factors, self._in_chunks) as own:
                for chunks, within, position in self._steps(tracer, frame, offset):
                    # Iterations must agree on their index's identity, whichever loop they are in.
                    identity = number if tracer.survey else -depth
                    index = self._index(chunks, position, identity, within)
                    tracer.passes[depth:] = [object()]
                    tracer.parallel.loops[depth - 1 :] = [
                        OpenLoop(
                            number, position, parallel, first_storage, self._bounds, index_name
                        )
                    ]
                    settings.current.set(inner)
                    tracer.bodies.iteration(own, chunks.factor)
                    compiled.place = hash((entry, chunks.factor * self._in_chunks, within))
                    yield (index, self._length(tracer, chunks.factor)) if self._in_chunks else index
                    if tracer.survey is None:
                        tracer.compare_call("end of the body", line)
                        state.after_iteration()
            state.after_loop()
        finally:
            del tracer.passes[depth:], tracer.parallel.loops[depth - 1 :]
            compiled.place = hash((entry, "after"))
            if running.get() is tracer:  # After an error, Python may close this generator late.
                settings.current.set(outer)

    def _steps(
        self, tracer: Tracer, frame: FrameType, offset: int
    ) -> Iterator[tuple[Chunks, int, Any]]:
        """For each run of the body: its chunks, its place in one, and its place in the loop."""
        for chunks in self._bounds.chunks(self._factors, whole_steps=self._in_chunks):
            if tracer.survey is not None:
                passes = _paths(tracer, tracer.survey, frame)
            elif tracer.only_first_iterations:
                passes = _positions(tracer, min(1, chunks.count), frame, offset)
            else:
                passes = _positions(tracer, chunks.count, frame, offset)
            for chunk in passes:
                tracer.graphs.cut()
                for within in range(1 if self._in_chunks or tracer.survey else chunks.factor):
                    yield chunks, within, chunks.first + chunk * chunks.factor + within

    def _index(self, chunks: Chunks, position: Any, *identity: int) -> SymbolicScalar:
        bounds, width = self._bounds, chunks.factor if self._in_chunks else 1
        index = scalars.run_time(bounds.start + position * bounds.step, *identity)
        ends = position == 0, position + width >= bounds.trips
        own_end = chunks.first + chunks.count * chunks.factor
        old_ends = position == chunks.first, position + width >= own_end
        index.iteration = Iteration(ends, old_ends if self._in_chunks else ends)
        return index

    def _length(self, tracer: Tracer, factor: int) -> int:
        return factor if tracer.uses_old_front_end else factor * int(self._bounds.step)

    def _check_chunks(self, tracer: Tracer, frame: FrameType) -> None:
        if tracer.survey is not None:
            return
        if self._bounds.old_chunks_differ(self._factors):
            message = (
                "PyPTO 0.2.0's loop_unroll would skip, repeat or overrun part of this range. Make "
                "each factor divide the next larger, and count in steps of 1."
            )
            tracer.wrong("unroll_range", message, user_line(), By.OLD)
        elif (
            not tracer.uses_old_front_end
            and self._bounds.step != 1
            and uses_chunk_length(frame.f_code, frame.f_code.co_filename, frame.f_lineno)
        ):
            message = (
                "loop_unroll gives the factor times the step in PyPTO 9.2, and the factor alone "
                "in 0.2.0. Count in steps of 1, and multiply the index and the length yourself."
            )
            tracer.wrong("unroll_length", message, user_line(), By.OLD)


class _State:
    """Watches a loop's local variables. If their Python values go on changing after the first
    iteration, the code after the loop may see other values here than in PyPTO."""

    def __init__(self, tracer: Tracer, frame: FrameType, offset: int) -> None:
        code = frame.f_code
        self._tracer, self._frame, self._after_first = tracer, frame, list[Hashable]()
        self._names = sorted(set(live_names(code, offset) or ()) - set(code.co_freevars))
        for name in rebound_in_loop(code, code.co_filename, frame.f_lineno):
            tracer.start_values.update(_tensors_in(frame.f_locals.get(name)))

    def _now(self) -> Hashable:
        local = self._frame.f_locals
        return python_state([local.get(name) for name in self._names])

    def after_iteration(self) -> None:
        self._after_first = self._after_first or [self._now()]

    def after_loop(self) -> None:
        if self._after_first and self._after_first != [self._now()]:
            self._tracer.state_outlives_a_loop = True


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(part)
    elif not callable(value):
        yield from (x for x in getattr(value, "__dict__", {}).values() if isinstance(x, Tensor))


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


def _at_end(index: Any, side: int, name: str) -> SymbolicScalar:
    """`side` is 0 for the loop's beginning, and 1 for its end."""
    iteration: Iteration | None = getattr(index, "__dict__", {}).get("iteration")
    if iteration is None:
        raise InputError("is_loop_begin and is_loop_end take the index of a pypto.loop itself.")
    tracer, answer = active(), iteration.ends[side]
    if tracer.survey is None and tracer.parallel.loops:
        (start, stop, step), at = tracer.parallel.loops[-1].bounds, scalars.plain(index)
        if not tracer.uses_old_front_end and answer != (at == start, at + step >= stop)[side]:
            message = (
                f"PyPTO 9.2's {name} holds the index against the innermost loop and ignores the "
                "unroll factor, so it gives the wrong answer here. Compare the index yourself."
            )
            tracer.wrong("loop_end", message, user_line())
        elif answer != iteration.old_ends[side]:
            message = (
                f"In PyPTO 0.2.0 {name} holds once for each factor of loop_unroll, and not once "
                "for the loop. Compare the index yourself."
            )
            tracer.wrong("loop_end", message, user_line(), By.OLD)
    condition = scalars.run_time(answer, name, index.shadow)
    tracer.bodies.ends.add(scalars.shadow_of(condition))
    return condition


def is_loop_begin(scalar: SymbolicScalar) -> SymbolicScalar:
    return _at_end(scalar, 0, "is_loop_begin")


def is_loop_end(scalar: SymbolicScalar) -> SymbolicScalar:
    return _at_end(scalar, 1, "is_loop_end")


def cond(scalar: Any) -> Any:
    if not scalars.is_run_time(scalar):
        return scalar
    wrapped = scalars.symbolic_scalar(scalar)
    wrapped.wrapped = True
    return wrapped
