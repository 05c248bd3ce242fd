"""The jit decorator: traces a kernel on its operands, and launches it."""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import redirect_stdout
from copy import copy
from dataclasses import replace
from functools import cached_property, partial, update_wrapper
from types import CodeType
from typing import Any

from ascendsim.api.calling import launch_or_capture
from ascendsim.api.deferred import deferred
from ascendsim.api.profiles import profile
from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.configs.model import Device
from ascendsim.ops.ir.binding import OPTION_NAMES
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.options import Options, parse_options
from ascendsim.ops.ir.sites import Choices, Line, user_line
from ascendsim.ops.ir.subject import Bindable, Need, Subject
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.stacks.pypto.compiler.options import JIT_KEYWORDS
from ascendsim.ops.stacks.pypto.compiler.refusals import By, MistakeError, refuse
from ascendsim.ops.stacks.pypto.compiler.syntax import statement_findings
from ascendsim.pypto.editor import PyptoEditor
from ascendsim.pypto.launches import launch_body
from ascendsim.pypto.parameters import (
    arrays_of,
    check_operands,
    keyword_findings,
    operands_of,
    signature_findings,
)
from ascendsim.pypto.setters import apply_choices, set_groups
from ascendsim.pypto.sites import parse_choices
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import active, running
from ascendsim.pypto.tracing import Body, trace_for_verdict


class JitFunction(Bindable):
    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        decorator: Line,
        findings: tuple[Finding, ...] = (),
    ) -> None:
        """`findings` are those on its decorator."""
        self._function, self._options = function, options  # Read at each call: scripts edit them.
        self._decorator, self._findings = decorator, findings
        self._warned: set[str] = set()
        update_wrapper(self, function)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self
        bound = type(self)(
            self._function.__get__(instance), self._options, self._decorator, self._findings
        )
        bound._warned = self._warned
        return bound

    @property
    def parameters(self) -> Collection[str]:
        return inspect.signature(self._function).parameters

    @cached_property
    def _code(self) -> CodeType:
        code: CodeType = inspect.unwrap(self._function).__code__
        return code

    @cached_property
    def _annotations(self) -> dict[str, Any] | None:
        try:
            return inspect.get_annotations(inspect.unwrap(self._function), eval_str=True)
        except NameError:  # They name locals that are gone, so the arguments go unchecked.
            return None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if running.get() is not None:  # One kernel calls another: it is inlined.
            message = "A kernel cannot call another. Mark that one @pypto.frontend.function."
            refuse("call", message, By.OLD)
            return self._function(*arguments, **keywords)
        with deferred.paused():
            body = self._body(arguments, keywords, user_line())
        launch_or_capture(partial(launch_body, body, self._warned))
        return None

    def bind(self, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Subject:
        keywords, choices = dict(keywords), None
        if "tile" not in self.parameters or isinstance(keywords.get("tile"), Choices):
            choices = keywords.pop("tile", None)
        if not isinstance(choices, Mapping | None):
            raise InputError(
                "a kernel sets its own tiles, so its tile is the `best.tile` that `tune` gives, or "
                f"nothing. It cannot be {excerpt(choices)}."
            )
        own = {name: keywords.pop(name) for name in list(keywords) if name in self.parameters}
        for name in keywords.keys() - set(OPTION_NAMES):
            raise unknown("keyword", name, (*self.parameters, "device", *OPTION_NAMES))
        given = {name: x for name, x in keywords.items() if x is not None}
        options = parse_options({"runtime": "pypto"} | given)
        return _BoundKernel(self._body(operands, own), options, choices)

    def _signed(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> inspect.BoundArguments:
        signature = inspect.signature(self._function)
        try:
            return signature.bind(*arguments, **keywords)
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise WrongArgumentsError(
                "call", f"{self._code.co_name} takes {names}: {error}."
            ) from None

    def _refused(self, error: InputError, caller: Line | None, *findings: Finding) -> Body:
        """For arguments that it cannot take. With no `caller`, that slip is not the kernel's."""
        if caller is None:
            raise error
        code = self._code
        mistake = error if isinstance(error, MistakeError) else MistakeError("call", str(error))
        mistake.line, head = caller, Line(code.co_filename, code.co_firstlineno)
        return Body(code.co_name, head, {}, partial(_raise, mistake), code, findings)

    def _body(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any], caller: Line | None = None
    ) -> Body:
        """With no `caller`, a verb was given the kernel, and takes keywords as it likes."""
        code, annotations = self._code, self._annotations
        head = Line(code.co_filename, code.co_firstlineno)
        findings = [*self._findings, *statement_findings(code, code.co_filename)]
        try:
            bound = self._signed(arguments, keywords)
            operands = operands_of(bound.arguments, annotations or {})
        except InputError as error:
            return self._refused(error, caller, *findings)

        groups = {name: copy(group) for name, group in self._options.items()}

        def run(tensors: dict[str, Tensor]) -> None:
            check_operands(bound.arguments, operands, annotations or {}, caller or head)
            given = inspect.BoundArguments(bound.signature, bound.arguments | tensors)
            set_groups(groups, JIT_KEYWORDS, self._decorator)
            active().graphs.renames_targets = bool(groups.get("create_new_logical_tensor"))
            active().uses_old_front_end = not groups.get("new_ir", True)
            apply_choices(head, tensors)
            self._function(*given.args, **given.kwargs)

        findings += signature_findings(inspect.unwrap(self._function), annotations, operands)
        findings += keyword_findings(code, keywords, operands, caller) if caller else ()
        names = inspect.unwrap(self._function).__globals__
        return Body(code.co_name, head, operands, run, code, tuple(findings), names=names)


class _BoundKernel(Subject):
    """A kernel on its operands. It is traced once for all devices, unless it asks for its own."""

    editor = PyptoEditor()

    def __init__(self, body: Body, options: Options, choices: Mapping[str, Any] | None) -> None:
        self._body, self._options, self._given = body, options, choices
        self._portable: dict[Need, Trace] = {}

    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        if choices is not None:
            with redirect_stdout(io.StringIO()):
                return self._traced(device, choices, need)[0]
        if need in self._portable:
            return self._portable[need]
        if self._given is not None:
            own = self.trace(device, Choices(), Need.VERDICT).launches[0].kernel
            choices = parse_choices(self._given, own.sites) if own.dataflow else Choices()
        trace, is_portable = self._traced(device, choices, need)
        return self._portable.setdefault(need, trace) if is_portable else trace

    def _traced(self, device: Device, choices: Choices | None, need: Need) -> tuple[Trace, bool]:
        body = replace(self._body, choices=choices)
        arrays = arrays_of(body.operands) if need is Need.VALUES else None
        with profile(device) as opened:
            surveys = need is not Need.TRIAL
            kernel = trace_for_verdict(body, device, self._options, arrays is None, surveys)
        return Trace.of(kernel, arrays), not opened.consulted


class WrongArgumentsError(MistakeError, TypeError):
    """A TypeError too, as from any function."""


def _raise(error: Exception, tensors: object) -> None:
    raise error


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Makes a kernel of a function. It is called with arrays and writes its outputs in place."""
    decorate = partial(JitFunction, options=options, decorator=user_line())
    return decorate if func is None else decorate(func)
