"""The trace: all that a subject launches. Every front end makes one, and every verb takes one.

A kernel is the code that one launch runs. An op is one launch of a kernel that is one call, and a
model is many such launches, whose operands lie in shared storages.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from itertools import chain
from math import ceil
from typing import Any, ClassVar, NamedTuple

from ascendsim.ops.ir.bodies import Stretch
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.graph import Graph
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import Options, Tile
from ascendsim.ops.ir.program import Array, Program
from ascendsim.ops.ir.sites import Choices, Line, Move, SiteValues
from ascendsim.ops.ir.tensors import Spec


class Use(NamedTuple):
    """An op in a kernel's source, as the compiler sees it: on its nominal shapes."""

    call: Call
    tile: Tile | None
    line: Line
    typed: bool  # Its scalars were given with a dtype.
    site: Line | None = None  # Where its tile was set.


@dataclass(frozen=True)
class Alternative:
    """One of the settings among which a kernel's own autotuner chose."""

    settings: str
    time_us: float | None  # None if it is refused.
    refusal: str = ""  # The code of the finding that refuses it.


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """Equal launches share one, so that it is judged, lowered and timed once."""

    is_an_op: ClassVar[bool] = False  # One call of a listed op, with one tile.

    name: str
    call: str  # Its name with its operands, as reports show it.
    options: Options  # Their `runtime` names its stack.
    dataflow: Dataflow | None  # None if it means nothing, so that it can only be refused.
    tile: Tile | None = None  # For a main op that has no tile of its own.
    merges_axes: bool = False  # Neighbouring axes are merged first, as in a library's kernel.
    # The rest is known of a kernel that was traced from its source.
    uses: tuple[Use, ...] = ()
    stretches: tuple[Stretch, ...] = ()  # Its code as it is compiled.
    lines: Mapping[str, Line] = field(default_factory=dict)  # By the `source` of its nodes.
    findings: tuple[Finding, ...] = ()  # Those that hold on any device.
    mixed_scopes: tuple[Finding, ...] = ()  # Those that hold where cores cannot share a task.
    notes: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()  # Those of the notes that bear on a verdict too.
    sites: SiteValues = field(default_factory=dict)
    first_move: Move = field(default_factory=dict)  # If it is refused: settings that would pass.
    alternatives: tuple[Alternative, ...] = ()  # The fastest first.
    choices: Choices | None = None  # Values that were put in place of the kernel's own.
    input_specs: tuple[Spec, ...] = ()  # The arguments that it does not write.
    traced_ops: int = 0  # Its source was run for so many. A folded loop's body runs several times.
    is_trial: bool = False  # Its time is wanted quickly, so few of its batches are scheduled.
    is_unordered: bool = False  # To see what it loses by its chains: no task waits for another.
    steering: frozenset[int] = frozenset()  # The arguments whose values decided what it does.

    @property
    def binary(self) -> Hashable:
        """Equal for kernels that the chip runs from the same machine code."""
        return self

    @property
    def known_program(self) -> Program | None:
        """Its one program, if it shares that with the rules and the search, to be lowered once."""
        return None

    @property
    def likeness(self) -> Hashable:
        """Equal for two traces of one call that do the same."""
        blocks = self.dataflow.blocks if self.dataflow else ()
        uses = frozenset((str(use.call), use.tile, use.line) for use in self.uses)
        return uses, tuple((len(x.order), x.graph.directives) for x in blocks)

    @cached_property
    def graph(self) -> Graph | None:
        """Its ops, if it is straight code with no loop."""
        flow = self.dataflow
        return flow.blocks[0].graph if flow and flow.instances == 1 else None


class Stored(NamedTuple):
    """Where a tensor lies. One with gaps is taken to lie densely from its first element."""

    storage: int
    offset_bytes: int
    size_bytes: int
    is_dense: bool = True


class Issue(Enum):
    """How the host starts a launch, and what a trace calls that."""

    CALL = "call {}"  # As the first kernel of a torch call.
    BACKWARD = "call {} in autograd"  # The same with no Python, so that the launch hides behind it.
    FURTHER = "launch {}"  # As a later kernel of the same call.
    TRITON = "call {} in Triton"
    COLLECTIVE = "call {} in HCCL"
    REPLAY = "replay a graph"  # As its first kernel.
    CAPTURED = ""  # As a later kernel of that graph, at no cost.


class Launch(NamedTuple):
    """`reads` and `writes` follow the inputs and outputs of the kernel's graph, with None for one
    that is no tensor of the caller's. Tensors that the graph leaves out come after those."""

    kernel: Kernel
    name: str  # As its caller knows it.
    reads: tuple[Stored | None, ...] = ()
    writes: tuple[Stored | None, ...] = ()
    layer: str = ""
    is_missing: bool = False  # Its op is not modelled, so the kernel is a copy of as many bytes.
    issue: Issue = Issue.CALL
    part: int = 0  # See `Pipeline`.
    times: int = 1  # It runs so many times in a row.
    overlaps: bool = False  # The die does not wait for it until it needs the result.
    follows_read: bool = False  # The host reads a result first, and so waits for the die.


@dataclass
class Storages:
    """The memory that a trace's launches share. Storages are numbered as they are allocated."""

    size_bytes: list[int] = field(default_factory=list)
    inputs: set[int] = field(default_factory=set)  # Those of the caller's operands.
    weights: set[int] = field(default_factory=set)  # All others that existed before.
    results: set[int] = field(default_factory=set)  # Those that are needed afterwards.

    def allocate(self, size_bytes: int) -> int:
        self.size_bytes.append(size_bytes)
        return len(self.size_bytes) - 1

    @property
    def lasting(self) -> set[int]:
        return self.inputs | self.weights | self.results


class Course(NamedTuple):
    """The parts that one stage's dies run, in order. Only training has more than the first."""

    forward: tuple[int, ...] = (0,)
    backward: tuple[int, ...] = ()
    last_backward: tuple[int, ...] = ()  # That of the last micro-batch also sums the gradients.
    closing: tuple[int, ...] = ()


class Pipeline(NamedTuple):
    """How a trace's launches run. Those of a layer are a part, which may stand for many layers."""

    stages: tuple[Course, ...] = (Course(),)
    micro_batches: int = 1
    is_cyclic: bool = False  # As in decoding: each micro-batch comes back with its next tokens.

    def runs(self) -> Iterator[tuple[tuple[int, ...], float]]:
        """Each run of parts, with how often it comes on the mean die."""
        counts = self.micro_batches, self.micro_batches - 1, 1, 1
        for course in self.stages:
            for parts, count in zip(course, counts, strict=True):
                if parts and count:
                    yield parts, count / len(self.stages)


@dataclass(frozen=True, eq=False)
class Trace:
    name: str
    call: str
    options: Options
    launches: tuple[Launch, ...]
    # Without storages, each launch meets L2 in the state that its `cache` option names.
    storages: Storages | None = None
    arrays: Mapping[str, Array] | None = None  # A single launch's operands, if they have values.
    findings: tuple[Finding, ...] = ()  # On the whole, and not on one kernel.
    notes: tuple[str, ...] = ()
    fuses: bool = False  # Launches may be joined, as a graph compiler would join them.
    pipeline: Pipeline = Pipeline()  # noqa: RUF009  It is frozen.
    is_served: bool = False  # The die waits while a server prepares the step.
    again: Any = None  # A Subject that traces the kernel anew, for the next steps of its report.

    def __getstate__(self) -> dict[str, Any]:
        """The user's code stays in this process."""
        return vars(self) | {"again": None}

    @staticmethod
    def of(kernel: Kernel, arrays: Mapping[str, Array] | None = None) -> Trace:
        launch = Launch(kernel, kernel.name)
        return Trace(kernel.name, kernel.call, kernel.options, (launch,), arrays=arrays)

    @cached_property
    def kernels(self) -> Counter[Kernel]:
        """Each kernel with how often it is launched, in the order of their first launches."""
        counted = Counter[Kernel]()
        for launch, count in zip(self.launches, self.counts, strict=True):
            counted[launch.kernel] += ceil(count)
        return counted

    @cached_property
    def counts(self) -> list[float]:
        """How often each launch runs on a die. With a pipeline, that is the mean of its stages."""
        runs = defaultdict[int, float](int)
        for parts, share in self.pipeline.runs():
            for part in parts:
                runs[part] += share
        return [launch.times * runs[launch.part] for launch in self.launches]

    @cached_property
    def _places(self) -> Mapping[int, list[int]]:
        places = defaultdict[int, list[int]](list)
        for place, launch in enumerate(self.launches):
            places[launch.part].append(place)
        return places

    def sequence(self, parts: Iterable[int]) -> Iterator[int]:
        """The places of their launches."""
        return chain.from_iterable(self._places[part] for part in parts)

    def once(self) -> Trace:
        """The same, with each launch run once."""
        launches = tuple(x._replace(part=0, times=1) for x in self.launches)
        return replace(self, launches=launches, pipeline=Pipeline())

    @property
    def alone(self) -> Kernel | None:
        """The kernel, if the subject is just that and no model."""
        return self.launches[0].kernel if len(self.launches) == 1 and not self.storages else None

    def folded(self) -> Trace:
        """The same, without `exact`."""
        if not self.options.exact:
            return self
        trace = self.with_kernels(lambda x: replace(x, options=replace(x.options, exact=False)))
        return replace(trace, options=replace(self.options, exact=False))

    def with_kernels(self, change: Callable[[Kernel], Kernel]) -> Trace:
        changed = {kernel: change(kernel) for kernel in self.kernels}
        launches = tuple(x._replace(kernel=changed[x.kernel]) for x in self.launches)
        return replace(self, launches=launches)
