"""What happens when the user's code asks whether a run-time scalar is true."""

from __future__ import annotations

import ast
import dis
import inspect
from collections.abc import Iterator
from functools import wraps
from types import CodeType, FrameType
from typing import Any

from ascendsim.ops.ir.sites import is_ours
from ascendsim.ops.stacks.pypto.compiler.refusals import By, refuse, report
from ascendsim.ops.stacks.pypto.compiler.syntax import statement_findings, tested_at
from ascendsim.pypto.tracer import Tracer, running

parsed_helpers: set[CodeType] = set()


def parsed_helper(func: Any = None) -> Any:
    """pypto.frontend.function: PyPTO parses such a helper as it does the kernel."""
    if func is None:
        return parsed_helper
    parsed_helpers.add(code := inspect.unwrap(func).__code__)

    @wraps(func)
    def helper(*arguments: Any, **keywords: Any) -> Any:
        for finding in statement_findings(code, code.co_filename, helper=True):
            report(finding)
        return func(*arguments, **keywords)

    return helper


def is_parsed(code: CodeType, tracer: Tracer) -> bool:
    return code is tracer.parsed_code or code in parsed_helpers


def _callers(frame: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    """So that a helper's branch is another one at each call."""
    while frame is not None and not is_ours(frame):
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back


def _asks_python(test: ast.expr) -> bool:
    """Whether Python itself needs a truth value in order to compute `test`."""
    if isinstance(test, ast.Compare):
        return len(test.ops) > 1 or isinstance(test.ops[0], ast.In | ast.NotIn)
    return isinstance(test, ast.BoolOp) or isinstance(getattr(test, "op", None), ast.Not)


def branch(frame: FrameType, condition: int, wrapped: bool, truth: bool) -> bool:
    """The side to take. `wrapped` says that it went through pypto.cond."""
    if (tracer := running.get()) is None:
        return truth
    code = frame.f_code
    statement = tested_at(code, code.co_filename, frame.f_lineno)
    if isinstance(statement, ast.Assert):
        refuse("symbolic", "assert cannot test a run-time scalar. Check it before the call.")
        return truth or tracer.survey is not None
    plain_if = (
        isinstance(statement, ast.If)
        and not _asks_python(statement.test)
        and not dis.opname[code.co_code[frame.f_lasti]].startswith(("CALL", "PRECALL"))
    )
    parsed = is_parsed(code, tracer)
    if parsed and wrapped:
        refuse("symbolic", "A jit kernel's if takes the scalar itself. Drop pypto.cond.", By.OLD)
    elif not (wrapped or (parsed and plain_if)):
        message = (
            "A run-time scalar is tested only by a plain if, and in a helper by pypto.cond. "
            "In place of and, or, not, min and max, nest ifs or use pypto.min and pypto.max."
        )
        refuse("symbolic", message, By.OLD)
    if tracer.survey is not None and not isinstance(statement, ast.While):
        truth = tracer.survey.decide(tuple(_callers(frame)), condition)
    if tracer.survey is None:
        tracer.compare_call((code, frame.f_lineno, condition))
        tracer.compiled.turn(truth)
        tracer.bodies.branch(condition, truth)
    tracer.graphs.branch(truth)
    return truth
