"""PyPTO's builder API: a kernel is the body of `with pypto.function(...)`, and is run later."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

import numpy as np

from ascendsim.api.operands import tensor_of
from ascendsim.api.profiles import current_profile, rules_in_force
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.sites import user_line
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.stacks.pypto.compiler.refusals import NotModelledError
from ascendsim.ops.stacks.pypto.compiler.survey import Survey
from ascendsim.ops.stacks.pypto.compiler.syntax import module_of
from ascendsim.pypto import settings
from ascendsim.pypto.descriptions import operand_of
from ascendsim.pypto.launches import insist, launch_body, launch_kernel, note_refusal
from ascendsim.pypto.parameters import Passed
from ascendsim.pypto.scalars import is_run_time
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import Tracer, running
from ascendsim.pypto.tracing import Body, finished, survey_body, tensors_of, tracing


class _Built(NamedTuple):
    tensors: dict[str, Tensor]
    launch: Callable[[dict[str, Passed]], None]


_latest: ContextVar[_Built | None] = ContextVar("built", default=None)


def _become(own: Mapping[str, Tensor], bound: Mapping[str, Tensor]) -> None:
    for name, tensor in own.items():
        vars(tensor).update(vars(bound[name]))


def _block_at(frame: FrameType) -> CodeType | None:
    """The body of the with statement that `frame` is entering."""
    for node in ast.walk(module_of(frame.f_code)):
        if isinstance(node, ast.With) and node.lineno <= frame.f_lineno < node.body[0].lineno:
            targets = [item.optional_vars for item in node.items if item.optional_vars]
            once = [ast.parse(f"{ast.unparse(x)} = (None,)").body[0] for x in targets]
            return compile(ast.Module([*once, *node.body], []), frame.f_code.co_filename, "exec")
    return None


class Function:
    """The block is traced as it runs. One that needs its data is run again once that has come."""

    def __init__(self, name: str, *tensors: Any) -> None:
        self._name, self._stack = name, ExitStack()
        given = [x for x in tensors if isinstance(x, Tensor)]
        names = [x.name for x in given]
        self._tensors = {
            x.name if x.name and names.count(x.name) == 1 else f"argument {number + 1}": x
            for number, x in enumerate(given)
        }

    def __enter__(self) -> tuple[None]:
        """Old kernels iterate over what this gives, once."""
        if running.get() is not None:
            raise InputError("pypto.function cannot be nested. Use pypto.loop inside it.")
        frame, self._rules = sys._getframe(1), rules_in_force()
        self._block, self._settings = _block_at(frame), settings.current.get()
        self._names = frame.f_globals | frame.f_locals
        operands = {name: operand_of(name, x, None) for name, x in self._tensors.items()}
        self._body = Body(self._name, user_line(), operands, self._run_again)
        dynamic = any(is_run_time(n) for x in operands.values() for n in x.shape)
        device, options = self._rules.device, self._rules.options
        self._tracer = Tracer(
            device, options, partial(insist, self._rules), survey=Survey() if dynamic else None
        )
        self._views = self._stack.enter_context(tracing(self._tracer, self._body))
        _become(self._tensors, tensors_of(self._body, self._views))
        return (None,)

    def __exit__(self, kind: Any, error: BaseException | None, frames: Any) -> bool:
        tracer, gate, rules = self._tracer, current_profile().gate, self._rules
        if gate and self._block:
            surveyed = survey_body(self._body, rules.device, rules.options)
            note_refusal(self._body, surveyed, rules)
        put_off = (
            tracer.survey
            or tracer.steered_by
            or (error and gate and gate.only_checks and self._block)
        )
        if put_off and not isinstance(error, KeyboardInterrupt):
            self._stack.close()
            _latest.set(_Built(self._tensors, self._launch_anew))
            return True
        with self._stack:
            if error is not None:
                raise error
            traced = self._body.traced(
                rules.options, finished(tracer, self._body, self._views), tracer
            )
        _latest.set(_Built(self._tensors, partial(self._launch, traced)))
        return False

    def _launch(self, traced: Kernel, operands: dict[str, Passed]) -> None:
        if (gate := current_profile().gate) and gate.launches is not None:
            self._launch_anew(operands)
            return
        rules = rules_in_force()
        launch_kernel(replace(traced, options=rules.options), operands, rules, set())

    def _launch_anew(self, operands: dict[str, Passed]) -> None:
        launch_body(replace(self._body, operands=operands), set())

    def _run_again(self, bound: dict[str, Tensor]) -> None:
        if self._block is None:
            raise NotModelledError("this function depends on its data, so it needs a source file.")
        _become(self._tensors, bound)
        settings.current.set(self._settings)
        exec(self._block, dict(self._names))


def run_latest(*tensors: Tensor) -> None:
    """Runs the function that was built last, on tensors that from_torch has made."""
    if (built := _latest.get()) is None:
        raise InputError("there is nothing to run. Build a kernel with pypto.function first.")
    arrays = [tensor_of(getattr(x, "_data", None)) for x in tensors]
    if len(arrays) != len(built.tensors) or not all(isinstance(x, np.ndarray) for x in arrays):
        raise InputError(f"the function takes {len(built.tensors)} tensors, each from from_torch.")
    pairs = zip(built.tensors.items(), cast(list[Array], arrays), strict=True)
    built.launch({name: operand_of(name, declared, array) for (name, declared), array in pairs})
