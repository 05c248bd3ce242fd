"""Follows a kernel's lines in a survey, for the rules that depend on which statements run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from ascendsim.ops.ir.sites import Line
from ascendsim.ops.stacks.pypto.compiler.refusals import By, refuse
from ascendsim.ops.stacks.pypto.compiler.syntax import arithmetic_tests, python_loops


class _Follower:
    """The trace function of one call of a function that PyPTO parses."""

    def __init__(self, code: CodeType, reached: set[int]) -> None:
        self._file, self._loops = code.co_filename, python_loops(code, code.co_filename)
        self._tests = arithmetic_tests(code, code.co_filename)
        self._reached, self._previous = reached, 0
        self._entered: tuple[range, range] | None = None  # A loop whose body has not yet run.

    def __call__(self, frame: FrameType, event: str, argument: Any) -> _Follower:
        line = frame.f_lineno if event == "line" else 0
        if event == "exception":
            self._entered = None
        elif self._entered and line not in self._entered[0]:
            if line not in self._entered[1]:
                message = "A Python loop cannot be empty. Put it under an if."
                refuse("syntax", message, By.OLD, Line(self._file, self._entered[0].start))
            self._entered = None
        if line:
            for head, body in self._loops:
                if line in head and not head.start <= self._previous < body.stop:
                    self._entered = head, body
            names = frame.f_globals | frame.f_locals if line in self._tests else None
            if names and all(type(names.get(name)) is int for name in self._tests[line]):
                message = "An if takes a bool or a run-time scalar, and no int. Compare it with 0."
                refuse("syntax", message, By.OLD, Line(self._file, line))
            self._reached.add(line)
            self._previous = line
        return self


@contextmanager
def followed(
    kernel: CodeType | None, is_parsed: Callable[[CodeType], bool], reached: set[int]
) -> Iterator[None]:
    """`reached` gains the lines of the kernel that run. What 0.2.0's parser refuses only
    when it gets there, an empty Python loop or an if on an int, is reported."""

    def on_call(frame: FrameType, event: str, argument: Any) -> _Follower | None:
        code = frame.f_code
        return _Follower(code, reached if code is kernel else set()) if is_parsed(code) else None

    outer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(outer)
