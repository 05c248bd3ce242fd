"""The jit decorator: traces a kernel on its operands, and launches it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from functools import cached_property, partial, update_wrapper
from types import CodeType
from typing import Any

from ascendsim.api.calling import launch_or_capture
from ascendsim.api.deferred import deferred
from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.ops.ir.binding import OPTION_NAMES
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.options import parse_options
from ascendsim.ops.ir.sites import Choices, Line, user_line
from ascendsim.ops.ir.subject import Bindable, Subject
from ascendsim.ops.stacks.pypto.compiler.options import JIT_KEYWORDS
from ascendsim.ops.stacks.pypto.compiler.refusals import By, MistakeError, refuse
from ascendsim.ops.stacks.pypto.compiler.syntax import statement_findings
from ascendsim.pypto.bound import BoundKernel
from ascendsim.pypto.launches import launch_body
from ascendsim.pypto.parameters import (
    check_operands,
    keyword_findings,
    operands_of,
    signature_findings,
)
from ascendsim.pypto.setters import apply_choices, set_groups
from ascendsim.pypto.tracer import active, running
from ascendsim.pypto.tracing import Body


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
        return BoundKernel(self._body(operands, own), options, choices)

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

        # A report keeps `run`, which must therefore keep no array alive.
        signature = bound.signature
        specs = {name: x._replace(array=None, given=None) for name, x in operands.items()}

        def run(named: dict[str, Any]) -> None:
            check_operands(specs, annotations or {}, caller or head)
            given = inspect.BoundArguments(signature, named)
            set_groups(groups, JIT_KEYWORDS, self._decorator)
            active().graphs.renames_targets = bool(groups.get("create_new_logical_tensor"))
            active().uses_old_front_end = not groups.get("new_ir", True)
            apply_choices(head, {name: named[name] for name in specs})
            self._function(*given.args, **given.kwargs)

        findings += signature_findings(inspect.unwrap(self._function), annotations, operands)
        findings += keyword_findings(code, keywords, operands, caller) if caller else ()
        passed = {name: x for name, x in bound.arguments.items() if name not in operands}
        return Body(
            code.co_name, head, operands, run, code, tuple(findings), None, self._function, passed
        )


class WrongArgumentsError(MistakeError, TypeError):
    """A TypeError too, as from any function."""


def _raise(error: Exception, tensors: object) -> None:
    raise error


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Makes a kernel of a function. It is called with arrays and writes its outputs in place."""
    decorate = partial(JitFunction, options=options, decorator=user_line())
    return decorate if func is None else decorate(func)
