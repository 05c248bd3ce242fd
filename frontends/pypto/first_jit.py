"""pypto.jit. In 9.2 it is the jit of the front end. In 0.1 it ran the function as plain Python
under the builder API, on tensors from from_torch. The arguments tell which of them is meant."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

from ascendsim.api.operands import tensor_of
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.sites import Line, user_line
from ascendsim.ops.rules.rule import ONE_RELEASE
from ascendsim.ops.stacks.pypto.compiler.options import FIRST_JIT_KEYWORDS
from ascendsim.ops.stacks.pypto.compiler.refusals import By, MistakeError, refusal
from ascendsim.pypto import settings
from ascendsim.pypto.descriptions import described_operand, from_torch, is_description
from ascendsim.pypto.kernel import JitFunction
from ascendsim.pypto.setters import apply_choices, note_options, set_groups
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracing import Body

_FOR_FIRST_RELEASE = (
    "This kernel is written for PyPTO 0.1, and is judged as such. For 0.2.0 or 9.2, write "
    "pypto.frontend.jit, annotate the tensors, and pass them without from_torch."
)


class _ShortJit(JitFunction):
    def _body(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any], caller: Line | None = None
    ) -> Body:
        is_annotated = any(isinstance(x, Tensor) for x in (self._annotations or {}).values())
        if caller is None and not is_annotated:  # A verb passes its operands bare.
            arguments = [x if tensor_of(x) is None else from_torch(x) for x in arguments]
        if not any(map(is_description, arguments)):
            return super()._body(arguments, keywords, caller)
        return self._first_body(arguments, keywords, caller)

    def _names(self, count: int) -> Iterator[str]:
        """Of so many positional arguments."""
        for at, x in enumerate(inspect.signature(self._function).parameters.values()):
            many = x.kind is x.VAR_POSITIONAL
            yield from (f"{x.name}[{n}]" for n in range(count - at)) if many else (x.name,)

    def _first_body(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any], caller: Line | None
    ) -> Body:
        head = Line(self._code.co_filename, self._code.co_firstlineno)
        named = dict(zip(self._names(len(arguments)), arguments, strict=False))
        try:
            self._signed(arguments, keywords)
            _check_tensors(named, keywords)
            operands = {n: described_operand(n, x) for n, x in named.items() if is_description(x)}
        except InputError as error:
            return self._refused(error, caller)
        groups = {name: copy(group) for name, group in self._options.items()}
        # A report keeps `run`, which must therefore keep no array alive.
        positional, tensors = list(named), list(operands)

        def run(given: dict[str, Any]) -> None:
            settings.change(is_first_release=True)
            if "combine_axis" not in settings.current.get().options:  # It became the default later.
                note_options("operation_options", {"combine_axis": False})
            set_groups(groups, FIRST_JIT_KEYWORDS, self._decorator)
            apply_choices(head, {name: given[name] for name in tensors})
            self._function(*(given[x] for x in positional), **{x: given[x] for x in keywords})

        note = Finding("release", "warning", "compiler", _FOR_FIRST_RELEASE, ONE_RELEASE)
        return Body(
            self._code.co_name, head, operands, run, findings=(self._decorator.holding(note),),
            function=self._function, is_first_release=True,
            passed={name: x for name, x in {**named, **keywords}.items() if name not in operands},
        )  # fmt: skip


def _check_tensors(positional: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
    for name, given in {**positional, **keywords}.items():
        if tensor_of(given) is not None:
            message = f"{name} is a bare tensor, beside some from from_torch. Convert it too."
            raise MistakeError("call", message)
        if name in keywords and is_description(given):
            message = f"The tensor {name} is passed by keyword. Pass tensors by position."
            raise MistakeError("call", message)


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    line = user_line()
    lacking = refusal("missing", "It has no pypto.jit. Write pypto.frontend.jit.", By.OLD, line)
    decorate = partial(_ShortJit, options=options, decorator=line, findings=(lacking,))
    return decorate if func is None else decorate(func)
