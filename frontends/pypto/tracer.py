"""The kernel that is being traced: its recording, its lines and what is known of its data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.directives import Directives
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.pruning import needed_nodes
from ascendsim.ops.ir.recorder import Recorder
from ascendsim.ops.ir.tensors import Spec, View
from ascendsim.ops.lowering.stacks import stack_of
from ascendsim.ops.rules.rule import TRAP, Finding
from ascendsim.ops.rules.traced import Line, Site, Use
from ascendsim.pypto import settings
from ascendsim.pypto.compiler.graphs import Graphs, Logical
from ascendsim.pypto.compiler.refusals import Findings, MistakeError, user_frame
from ascendsim.pypto.compiler.survey import Survey
from ascendsim.pypto.directives import dispatch_of, unmodelled
from ascendsim.pypto.folding.loops import LoopFolder
from ascendsim.pypto.folding.varying import UnfoldableError, Varying, leading
from ascendsim.pypto.parallel import ParallelWrites
from ascendsim.simulator.values.steering import Steering

_WRITES_REMEMBERED = 64

running: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def active() -> Tracer:
    if (tracer := running.get()) is None:
        raise InputError(
            "PyPTO's ops run only inside a kernel. Decorate the function with @pypto.jit."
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
        """`device` only computes the values that steer the kernel."""
        self.survey, self.graphs = survey, Graphs()
        self.parsed_code: CodeType | None = None  # The jit function's.
        self.passes = [object()]  # One for the kernel, and for each iteration under way.
        self.parallel = ParallelWrites()
        self.other_paths: dict[Hashable, str] = {}  # Each tensor that only they made, by name.
        self.lines_passed_over: set[int] = set()
        self.choices: Mapping[str, Any] = {}
        self.sites: dict[Site, set[Any]] = {}
        self.loops_seen: set[Hashable] = set()
        self.rebound: dict[Logical, Line] = {}  # Views that were moved into, and not read since.
        self.recorder = Recorder(leading, self.directives)
        self.builder = self.recorder.builder
        self.folder = LoopFolder(self.recorder) if fold else None
        self.steering = Steering(self.recorder, device, options)
        self.on_use = on_use
        self.arrays: dict[str, Array] = {}  # The memory of each argument that has any.
        self.uses: dict[Hashable, tuple[Use, tuple[Spec, ...]]] = {}  # With the nominal results.
        self.line = Line("", 0)
        self.lines: dict[str, Line] = {}
        self.findings: Findings = {}
        self.options: dict[str, Any] = {}  # Each that was set anywhere, with its last value.
        self.unmodelled: set[str] = set()
        self._as_tasks = stack_of(options).dispatches
        self._noted: Mapping[str, Any] = {}
        self.scalars: dict[str, set[float]] = {}  # Those that each line has passed to an op.
        self.windows: dict[int, WeakValueDictionary[int, Any]] = {}  # Views, by storage.
        self.declared: dict[int, Declared] = {}
        self.stand_ins: set[int] = set()  # Copies made where strides could not give an alias.
        self.filled: set[int] = set()  # Storages that hold only what a creation op put there.
        self.viewed: set[tuple[int, str]] = set()  # An argument, and a line that views it.
        self.computing: set[str] = set()  # The lines that record an op.
        self.steered_by: set[int] = set()
        self.updated: set[int] = set()  # Storages that an op changes in place.
        self._written: set[int] = set()
        self._sources: dict[tuple[str, int, str], str] = {}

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

    def recorded(self, nodes: Iterable[Node]) -> None:
        self.computing.add(self.line.where)
        for view in (view for node in nodes for view in node.outputs):
            self._written.add(view.storage)
            if self.folder and self.folder.in_loop:
                self.folder.written.add(view.storage)
            declared = self.declared.get(view.storage)
            if declared and len(declared.writes) < _WRITES_REMEMBERED:
                declared.writes.append(replace(view, offset=leading(view.offset)))
        self.recorder.cut_if_long()

    def derives(self, result: int, origin: int) -> bool:
        """Whether the ops of this iteration computed the storage `result` from `origin`."""
        nodes = needed_nodes(self.builder.nodes, [result])
        return result == origin or any(x.storage == origin for node in nodes for x in node.inputs)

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
