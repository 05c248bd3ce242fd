"""Runs the body of a kernel under a tracer, and makes a Kernel of what it did."""

from __future__ import annotations

import io
import os
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType
from typing import Any

from ascendsim.api.computing import place_of
from ascendsim.configs.errors import SimError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.finding import Finding, has_error
from ascendsim.ops.ir.folding.varying import UnfoldableError
from ascendsim.ops.ir.op import MeaninglessCallError
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.sites import Choices, Line, all_sites, is_ours
from ascendsim.ops.ir.tensors import View, dense_strides
from ascendsim.ops.ir.trace import Kernel, Use
from ascendsim.ops.rules.rule import ASIDE, TRAP, WRONG_RESULT
from ascendsim.ops.stacks.pypto.compiler.coverage import followed
from ascendsim.ops.stacks.pypto.compiler.graphs import Logical
from ascendsim.ops.stacks.pypto.compiler.refusals import (
    MistakeError,
    NotModelledError,
    collected,
    finding_of,
    in_first_release,
    report,
)
from ascendsim.ops.stacks.pypto.compiler.survey import AbandonedError, Survey
from ascendsim.ops.stacks.pypto.compiler.syntax import lines_under_ifs_not_taken
from ascendsim.ops.stacks.pypto.rules.kernel import KernelRules
from ascendsim.pypto import settings
from ascendsim.pypto.branches import is_parsed
from ascendsim.pypto.parameters import Passed, storages_of
from ascendsim.pypto.scalars import is_run_time, shadow_of, symbolic
from ascendsim.pypto.tensors import Tensor, made_outside
from ascendsim.pypto.tracer import LOOP_STATE, WRONG_IF_OLD, Tracer, running
from ascendsim.pypto.traps import check_outputs, check_reads, check_writes
from ascendsim.simulator.values.memory import as_storage


@dataclass(frozen=True)
class Body:
    """A kernel on its operands."""

    name: str
    head: Line
    operands: Mapping[str, Passed]
    run: Callable[[dict[str, Any]], object]  # Takes a tensor for each operand, and `passed`.
    code: CodeType | None = None  # If PyPTO would parse it.
    findings: tuple[Finding, ...] = ()  # Those that need no tracing.
    choices: Choices | None = None
    function: Callable[..., Any] | None = None  # The user's, if it is one.
    passed: Mapping[str, Any] = field(default_factory=dict)  # The arguments that are no tensors.
    is_first_release: bool = False  # It is written for PyPTO 0.1.

    def line_of(self, error: BaseException, lines: Mapping[str, Line]) -> Line:
        """The line of the instruction that failed, or else the user's innermost line."""
        line = self.head
        for frame, number in traceback.walk_tb(error.__traceback__):
            if not is_ours(frame) and "site-packages" not in frame.f_code.co_filename.removeprefix(
                os.path.dirname(self.head.file)
            ):
                line = Line(frame.f_code.co_filename, number)
        return getattr(error, "line", None) or lines.get(getattr(error, "source", "")) or line

    def traced(self, options: Options, dataflow: Dataflow | None, *tracers: Tracer) -> Kernel:
        uses = {key: use for tracer in tracers for key, (use, _) in tracer.uses.items()}
        passed_over = set[int]().union(*(tracer.lines_passed_over for tracer in tracers))
        own = (x for x in self.findings if x.code != "syntax" or x.line not in passed_over)
        found = [*own, *(x for tracer in tracers for x in tracer.findings.values())]
        found = list(in_first_release(found)) if self.is_first_release else found
        scopes = {at: x for tracer in tracers for at, x in tracer.graphs.mixed_scopes.items()}
        unmodelled = ", ".join(sorted(tracers[0].unmodelled)) if tracers else ""
        cautions = tuple(tracers[0].cautions.values()) if tracers else ()
        operands = ", ".join(str(operand.spec) for operand in self.operands.values())
        specs = [self.operands[name].spec for name in storages_of(self.operands)]
        written = dataflow.written_arguments() if dataflow else ()
        note = f"Options that were set but are not modelled: {unmodelled}."
        return Kernel(
            name=self.name,
            call=f"{self.name}({operands})",
            options=options,
            dataflow=dataflow,
            input_specs=tuple(x for n, x in enumerate(specs) if n not in written),
            uses=tuple(uses.values()),
            stretches=tuple(tracers[0].bodies.stretches) if dataflow else (),
            lines=tracers[0].lines if tracers else {},
            findings=_settled(_distinct(found)),
            mixed_scopes=tuple(scopes.values()),
            notes=(note,) * bool(unmodelled) + cautions,
            cautions=cautions,
            sites=all_sites(tracer.sites for tracer in tracers),
            choices=self.choices,
            traced_ops=tracers[0].recorded_ops if tracers else 0,
            steering=frozenset(storage for tracer in tracers for storage in tracer.steering.read),
        )


def _distinct(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Several tracers may meet one mistake, and tell it with other numbers."""
    first: dict[Hashable, Finding] = {}
    for x in findings:
        each_counts = x.rule == TRAP or x.code == "annotation"
        first.setdefault((x.file, x.line, x.level, x.basis, x.code, x.message * each_counts), x)
    return tuple(first.values())


def _settled(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """What a compiled kernel would get wrong does not matter to a release that refuses it."""
    old_refuses = any(x.basis == "compiler" for x in findings)
    # Where an index is used as a Python number, that is why the iterations differ.
    index_leaks = any(x.code == "symbolic" for x in findings)
    of_old = {"level": "warning", "rule": ASIDE} if old_refuses else {"rule": WRONG_RESULT}
    return tuple(
        replace(x, **of_old) if x.rule == WRONG_IF_OLD else x  # type: ignore[arg-type]
        for x in findings
        if not (index_leaks and x.code == LOOP_STATE)
    )


@contextmanager
def tracing(tracer: Tracer, body: Body) -> Iterator[dict[str, View]]:
    """Gives the view of each operand. Settings and tensors from outside are put back after."""
    outer, states = settings.current.get(), [(x, dict(vars(x))) for x in made_outside.values()]
    tokens = running.set(tracer), collected.set(tracer.findings)
    tracer.parsed_code, tracer.choices = body.code, body.choices or {}
    tracer.uses_old_front_end = body.code is None
    try:
        for finding in outer.refused:
            report(finding)
        yield _declared(tracer, body.operands)
    except SimError as error:
        error.place = error.place or place_of(body.line_of(error, tracer.lines))
        raise
    finally:
        running.reset(tokens[0])
        collected.reset(tokens[1])
        settings.current.set(outer)
        for tensor, state in states:
            vars(tensor).update(state)


def _declared(tracer: Tracer, operands: Mapping[str, Passed]) -> dict[str, View]:
    views, storages = {}, dict[Hashable, int]()
    for name, operand in operands.items():
        own, array, memory = operand.spec, operand.array, operand.key_of(name)
        if memory not in storages:  # One array passed twice is one storage.
            storages[memory] = tracer.recorder.argument(own).storage
            tracer.argument_specs[storages[memory]] = own
            tracer.steering.argument(
                storages[memory], name, None if array is None else as_storage(array)
            )
            if array is not None:
                tracer.arrays[storages[memory]] = array
        views[name] = View(
            own.shape, own.dtype, own.format, storages[memory], dense_strides(own.shape)
        )
    return views


def tensors_of(body: Body, views: Mapping[str, View]) -> dict[str, Tensor]:
    tensors = {}
    for name, view in views.items():
        # A survey's scalars are of another class, so they are made anew.
        shape = [
            symbolic(int(n), shadow_of(n)) if is_run_time(n) else n
            for n in body.operands[name].shape
        ]
        tensors[name] = Tensor._of(view, shape, window=True)
        tensors[name].name, tensors[name]._is_argument = name, True
    return tensors


def finished(tracer: Tracer, body: Body, views: Mapping[str, View]) -> Dataflow:
    tracer.note(settings.current.get().options)
    dataflow, allocations = (tracer.folder or tracer.recorder).dataflow()
    check_reads(tracer, dataflow, allocations)
    check_writes(tracer)
    check_outputs(tracer, dataflow, body.head, body.code, {n: x.storage for n, x in views.items()})
    return dataflow


def _run(tracer: Tracer, body: Body) -> Dataflow | None:
    with tracing(tracer, body) as views:
        try:
            body.run({**body.passed, **tensors_of(body, views)})
        except MeaninglessCallError:  # The rules will say what is wrong with the last use.
            return None
        return finished(tracer, body, views)


def trace_body(
    body: Body,
    device: Device,
    options: Options,
    fold: bool,
    surveyed: Sequence[Tracer],
    on_use: Callable[[Use], object] = lambda use: None,
) -> Kernel:
    """Nothing is written yet. Without `fold` the body runs once an iteration, as in Python."""
    notes: tuple[str, ...] = ()
    try:
        dataflow = _run(tracer := Tracer(device, options, on_use, fold=fold), body)
    except UnfoldableError as obstacle:
        notes = (f"Its loops were run iteration by iteration, because {obstacle}.",)
        dataflow = _run(tracer := Tracer(device, options, on_use), body)
    if tracer.state_outlives_a_loop and not has_error(tracer.findings.values()):
        _compare_with_first_iterations(tracer, body)
    if not surveyed and any(
        x.rule == WRONG_IF_OLD or x.code == LOOP_STATE for x in tracer.findings.values()
    ):
        surveyed = survey_body(body, device, options)  # It shows whether PyPTO gets so far.
    traced = body.traced(options, dataflow, tracer, *surveyed)
    return replace(traced, notes=notes + traced.notes)


def _compare_with_first_iterations(tracer: Tracer, body: Body) -> None:
    """Runs each loop's body once, as PyPTO does, to see whether the code after it then differs."""
    once = Tracer(tracer.device, tracer.run_options)
    once.only_first_iterations, once.compiled.calls = True, tracer.compiled.calls
    with redirect_stdout(io.StringIO()), suppress(Exception), tracing(once, body) as views:
        body.run({**body.passed, **tensors_of(body, views)})
    tracer.findings |= {key: x for key, x in once.findings.items() if x.code == LOOP_STATE}


def survey_body(body: Body, device: Device, options: Options) -> list[Tracer]:
    """A tracer for each attempt. One that fails is followed by one that avoids its last branch."""
    survey, attempts = Survey(), list[Tracer]()
    with redirect_stdout(io.StringIO()):
        while not options.force:
            attempts.append(tracer := Tracer(device, options, survey=survey))
            if copy_context().run(_survey, tracer, survey, body) or not survey.turn_back():
                break
    return attempts


def _survey(tracer: Tracer, survey: Survey, body: Body) -> bool:
    """Whether it came to the end."""
    with tracing(tracer, body) as views:
        outer, logicals = settings.current.get(), {name: Logical() for name in views}
        reached = set[int]()
        try:
            for _ in tracer.paths(survey):
                tracer.graphs.cut()
                settings.current.set(outer)
                tensors = tensors_of(body, views)
                for name, tensor in tensors.items():
                    tensor._logical = logicals[name]
                with followed(body.code, partial(is_parsed, tracer=tracer), reached):
                    body.run({**body.passed, **tensors})
        except (AbandonedError, NotModelledError, MeaninglessCallError):
            return False
        except Exception as error:
            report(finding_of(error, body.line_of(error, tracer.lines)))
            return False
        tracer.graphs.settle()
        if body.code and reached:
            tracer.lines_passed_over = lines_under_ifs_not_taken(body.code, reached)
    return True


def trace_for_verdict(
    body: Body, device: Device, options: Options, fold: bool, surveys: bool = True
) -> Kernel:
    """As `trace_body`, but what PyPTO would refuse comes as findings, and is not raised."""
    surveyed = survey_body(body, device, options) if surveys else []
    try:
        return trace_body(body, device, options, fold, surveyed)
    except Exception as error:
        return _failure(body, error, surveyed, KernelRules(device, options))


def _failure(
    body: Body, error: Exception, surveyed: Sequence[Tracer], rules: KernelRules
) -> Kernel:
    """A kernel that `error` has ended, for the rules to refuse. Raises it if PyPTO would not."""
    traced = body.traced(rules.options, None, *surveyed)
    if isinstance(error, MistakeError) or not (
        isinstance(error, SimError) or has_error(rules.findings(traced))
    ):
        own = finding_of(error, body.line_of(error, {}))
        return replace(body, findings=(*body.findings, own)).traced(rules.options, None, *surveyed)
    if not has_error(rules.findings(traced)):
        raise error
    return traced
