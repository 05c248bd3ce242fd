"""The kernel that is being traced: its recording, its lines and what is known of its data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ascendsim.api.deferred import Span, deferred
from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.bodies import Bodies
from ascendsim.ops.ir.directives import Directives
from ascendsim.ops.ir.finding import Finding, Level
from ascendsim.ops.ir.folding.loops import LoopFolder
from ascendsim.ops.ir.folding.varying import UnfoldableError, Varying, leading
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.recorder import Recorder
from ascendsim.ops.ir.sites import Line, Site, user_frame, user_line
from ascendsim.ops.ir.tensors import Spec, View
from ascendsim.ops.ir.trace import Use
from ascendsim.ops.rules.rule import TRAP, WRONG_RESULT
from ascendsim.ops.stacks.pypto.compiler.graphs import Graphs, Logical
from ascendsim.ops.stacks.pypto.compiler.once import CompiledCalls
from ascendsim.ops.stacks.pypto.compiler.refusals import By, Findings, MistakeError
from ascendsim.ops.stacks.pypto.compiler.survey import Survey
from ascendsim.ops.stacks.pypto.stack import PyptoStack
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.pypto import settings
from ascendsim.pypto.directives import dispatch_of, unmodelled
from ascendsim.pypto.parallel import ParallelWrites
from ascendsim.simulator.values.steering import Steering

_WRITES_REMEMBERED = 64
LOOP_STATE = "loop_counter"
WRONG_IF_OLD = "wrong_if_old"  # The rule of a finding until it is known whether 0.2.0 compiles it.

running: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def active() -> Tracer:
    if (tracer := running.get()) is None:
        raise InputError(
            "PyPTO's ops run only inside a kernel. Decorate the function with @pypto.frontend.jit."
        )
    return tracer


def surveying() -> bool:
    return (tracer := running.get()) is not None and tracer.survey is not None


@dataclass
class Declared:
    """A temporary that begins unwritten."""

    name: str  # Empty for the gaps between the valid parts of a tensor.
    writes: list[View] = field(default_factory=list)  # The first few.

    def may_hold(self, view: View) -> bool:
        seen = replace(view, offset=leading(view.offset))
        return len(self.writes) >= _WRITES_REMEMBERED or any(map(seen.may_overlap, self.writes))


class Tracer:
    def __init__(
        self,
        device: Device,
        options: Options,
        on_use: Callable[[Use], object] = lambda use: None,
        *,
        fold: bool = False,
        survey: Survey | None = None,
    ) -> None:
        """`device` only computes the values that steer or judge the kernel."""
        self.device, self.run_options = device, options
        self.compiled, self.bodies = CompiledCalls(), Bodies()
        self.start_values: set[Hashable] = set()  # Tensors whose names a loop rebinds.
        self.tensors_made = 0
        self.only_first_iterations = False
        self.state_outlives_a_loop = False
        self.uses_old_front_end = False  # Then 9.2 compiles loops as 0.2.0 does.
        self.cautions: dict[str, str] = {}  # The first of each kind.
        self.survey, self.graphs = survey, Graphs()
        self.parsed_code: CodeType | None = None  # The jit function's.
        self.passes = [object()]  # One for the kernel, and for each iteration under way.
        self.parallel = ParallelWrites()
        self.other_paths: dict[Hashable, str] = {}  # Each tensor that only they made, by name.
        self.lines_passed_over: set[int] = set()
        self.choices: Mapping[str, Any] = {}
        self.sites: dict[Site, set[Any]] = {}
        self.rebound: dict[Logical, Line] = {}  # Views that were moved into, and not read since.
        self.recorder = Recorder(leading, self.directives)
        self.builder = self.recorder.builder
        self.folder = LoopFolder(self.recorder) if fold else None
        self.steering = Steering(self.recorder, device, options, self._bring_up_to_date)
        self.on_use = on_use
        self.arrays: dict[int, Array] = {}  # By storage, the memory of each argument that has any.
        self.argument_specs: dict[int, Spec] = {}
        self.uses: dict[Hashable, tuple[Use, tuple[Spec, ...]]] = {}  # With the nominal results.
        self.line, self.recorded_ops = Line("", 0), 0
        self.lines: dict[str, Line] = {}
        self.findings: Findings = {}
        self.options: dict[str, Any] = {}  # Each that was set anywhere, with its last value.
        self.unmodelled: set[str] = set()
        self._as_tasks = isinstance(stack_of(options), PyptoStack)
        self._noted: Mapping[str, Any] = {}
        self.scalars: dict[str, set[float]] = {}  # Those that each line has passed to an op.
        self.windows: dict[int, WeakValueDictionary[int, Any]] = {}  # Views, by storage.
        self.declared: dict[int, Declared] = {}
        self.stand_ins: set[int] = set()  # Copies made where strides could not give an alias.
        self.aliases: dict[int, View] = {}  # For a copy that must follow an original, that view.
        self.stale: set[int] = set()  # Such copies whose original has been written since.
        self.viewed: set[tuple[int, str]] = set()  # An argument, and a line that views it.
        self.computing: set[str] = set()  # The lines that record an op.
        self.steered_by: set[int] = set()
        self.updated: set[int] = set()  # Storages that an op changes in place.
        self._written: set[int] = set()
        self._sources: dict[tuple[str, int, str], str] = {}

    def _bring_up_to_date(self, storage: int) -> None:
        deferred.before_access([Span.of(self.arrays[storage])], may_write=False)

    def locate(self) -> Line:
        """Makes the user's current line the source of the nodes that follow."""
        frame, now = user_frame(), settings.current.get()
        key = frame.f_code.co_filename, frame.f_lineno, now.label
        if key not in self._sources:
            line = Line(*key)
            source = f"{line.where} [{now.label}]" if now.label else line.where
            source = f"{line.file}:{source.partition(':')[2]}" if source in self.lines else source
            self._sources[key], self.lines[source] = source, line
        self.note(now.options)
        self.builder.label, self.builder.scope = now.label, now.scope
        self.builder.source = self._sources[key]
        self.line = self.lines[self.builder.source]
        return self.line

    def note(self, options: Mapping[str, Any]) -> None:
        if options is not self._noted:
            self._noted, self.options = options, self.options | dict(options)
            self.unmodelled.update(unmodelled(options, self._as_tasks))
            self.recorder.dispatch = dispatch_of(self.options)

    def directives(self) -> Directives:
        self.note(settings.current.get().options)
        return settings.current.get().directives

    def trap(self, code: str, message: str, line: Line | None = None, rule: str = TRAP) -> None:
        """With no `line`, it is the current one. A survey's numbers are too unreal for this."""
        line = line or self.line
        if self.survey is None and (line.where, code) not in self.findings:
            quoted = f"{message} The line is: {line.text}" if line.text else message
            finding = Finding(code, "warning", "advice", quoted, rule)
            self.findings[line.where, code] = line.holding(finding)

    def wrong(self, code: str, message: str, line: Line | None = None, by: By = By.BOTH) -> None:
        """The kernel compiles, but under the releases `by` the chip would give a wrong result."""
        if self.run_options.force:
            self.trap(code, message, line)
        elif self.survey is None:
            line, only_old = line or self.line, by is By.OLD and not self.uses_old_front_end
            finding = Finding(
                code, "error", "docs", message, WRONG_IF_OLD if only_old else WRONG_RESULT
            )
            self.findings.setdefault((line.where, code), line.holding(finding))

    def warn(self, code: str, message: str, level: Level) -> None:
        (self.wrong if level == "error" else self.trap)(code, message)

    def compare_call(self, call: Hashable, line: Line | None = None) -> None:
        """With no `line`, it is the user's current one."""
        if self.compiled.agrees(call) or any(code == LOOP_STATE for _, code in self.findings):
            return
        message = (
            "This depends on Python state that changes in a pypto.loop, such as a counter, a list "
            "or an iterator. PyPTO traces a loop's body once, so on the chip that state never "
            "advances. Compute it from the loop's index."
        )
        self.wrong(LOOP_STATE, message, line or user_line())

    def rebinds_across_iterations(self) -> None:
        what = "uses a tensor that an earlier iteration bound to a name"
        mend = "Declare it before the loop, and write name[:] = ..."
        if self.uses_old_front_end:
            message = f"This {what}, which this front end of PyPTO does not carry over. {mend}"
            self.wrong("rebound_in_loop", message, user_line())
        elif "rebound" not in self.cautions:
            said = f"PyPTO 9.2 carries it over, as here, but 0.2.0 does not. {mend}"
            self.cautions["rebound"] = f"{user_line().where} {what}. {said}"

    def chosen(self, site: Site, own: Any) -> Any:
        """The value at `site`: the one that is being tried, or else the kernel's own."""
        value = self.choices.get(site.key, own) if self.choices else own
        self.sites.setdefault(site, set()).add(value)
        return value

    def paths(self, survey: Survey) -> Iterator[int]:
        """Yields for each run of a body. What one path writes, another has not written."""
        mark, written = self.graphs.mark(), list[Logical]()
        for _ in survey.paths():
            written += self.graphs.undo_writes(mark)
            self.recorder.cut()
            yield 0
        self.graphs.redo_writes(written)

    def declare(self, spec: Spec, name: str) -> View:
        """What is left unwritten reads as zeros."""
        view = self.builder.allocate(spec)
        self.declared[view.storage] = Declared(name)
        self.recorder.shared.add(view.storage)
        if not name:
            self.recorder.constants[view.storage] = np.zeros(1, np.uint8)
        return view

    def recorded(self, nodes: Sequence[Node]) -> None:
        self.computing.add(self.line.where)
        self.recorded_ops += len(nodes)
        for view in (view for node in nodes for view in node.outputs):
            self._written.add(view.storage)
            if self.folder and self.folder.in_loop:
                self.folder.written.add(view.storage)
            declared = self.declared.get(view.storage)
            if declared and len(declared.writes) < _WRITES_REMEMBERED:
                declared.writes.append(replace(view, offset=leading(view.offset)))
        self.recorder.cut_if_long()

    def element(self, view: View) -> Any:
        storage, folder = view.storage, self.folder
        if self.survey is not None:
            return 1
        self.steered_by.add(storage)
        if folder and folder.in_loop:
            folder.steering.add(storage)
        if (declared := self.declared.get(storage)) and not declared.may_hold(view):
            raise read_too_soon(declared.name)
        if storage not in self._written:
            data: Array | None = self.steering.unwritten(storage)
        else:
            if any(x.storage == storage for node in self.builder.nodes for x in node.outputs):
                self.recorder.cut()
            if folder:
                folder.book()
            data = self.steering.computed(storage, folder.folded if folder else ())
        if data is None:
            raise UnfoldableError("it is steered by values that its loops compute")
        size = view.dtype.size_bytes
        elements, at = data[: len(data) // size * size].view(view.dtype.numpy), view.offset
        if isinstance(at, Varying) and at.cohort and view.dtype.kind != "f":
            found = elements.take(at.cohort.spread(at), mode="clip")
            self.steering.check_set(storage, found[0])
            return Varying(found.astype(np.int64), at.cohort)
        self.steering.check_set(storage, elements[int(at)])
        return elements[int(at)].item()


def read_too_soon(name: str) -> MistakeError:
    return MistakeError(
        "unwritten_read",
        f"the temporary {name} is read before it is written. pypto.tensor only declares "
        "it: write it first, or start from pypto.zeros.",
    )
