"""Wraps each of PyPTO's functions. A survey goes on past a call that fails, so that all findings
come at once, and any other trace compares the call with those of earlier iterations."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

from ascendsim.configs.errors import SimError
from ascendsim.ops.ir.op import MeaninglessCallError
from ascendsim.ops.ir.sites import user_line
from ascendsim.ops.stacks.pypto.compiler.refusals import NotModelledError, finding_of, report
from ascendsim.ops.stacks.pypto.compiler.survey import AbandonedError
from ascendsim.pypto.repeats import note_call
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import running

Function = TypeVar("Function", bound=Callable[..., Any])


class Failed(Tensor):
    """What such a call gives. Whatever takes it fails too, without a word."""

    def _abandon(self) -> NoReturn:
        raise AbandonedError

    __iter__ = __bool__ = _abandon
    shape = dtype = dim = _nominal = property(_abandon)


def forgiving(function: Function) -> Function:
    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        tracer = running.get()
        if tracer is None or tracer.compiled.is_in_call:
            return function(*arguments, **keywords)
        if tracer.survey is None:
            note_call(tracer, function.__name__, arguments, keywords)
            tracer.compiled.is_in_call = True
            try:
                return function(*arguments, **keywords)
            finally:
                tracer.compiled.is_in_call = False
        try:
            return function(*arguments, **keywords)
        except NotModelledError:
            raise
        except (AbandonedError, MeaninglessCallError):  # The op's rules tell of the second.
            pass
        except (SimError, TypeError) as error:
            report(finding_of(error, user_line()))
        return Failed()

    return cast(Function, wrapper)
