"""What a run reports, as plain frozen data. These fields are the JSON format."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ascendsim.ops.ir.compile_cost import CompileCost
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.rules.judgement import PYPTO
from ascendsim.simulator.measured.trust import Trust
from ascendsim.simulator.pipes.links import LINKS
from ascendsim.simulator.schedule.step import Split
from ascendsim.simulator.schedule.tracks import Timeline
from ascendsim.simulator.search.next_step import NextStep

PlainTile = tuple[int, ...] | tuple[tuple[int, int], ...]


@dataclass(frozen=True, kw_only=True)
class Request:
    """What was asked."""

    op: str
    call: str
    device: str
    product: str
    options: dict[str, Any] = field(default_factory=dict)  # Those that are not at their default.
    tile: PlainTile | None = None


@dataclass(frozen=True)
class PipeUse:
    busy_us: float  # The mean over the cores that had work.
    utilization: float  # As a share of the whole time, launch included.


@dataclass(frozen=True)
class BufferUse:
    name: str
    size_bytes: int
    addresses: tuple[int, ...]


@dataclass(frozen=True)
class MemoryUse:
    peak_bytes: int
    capacity_bytes: int
    buffers: tuple[BufferUse, ...]


@dataclass(frozen=True)
class PathUse:
    """What all cores together move from one memory to another."""

    source: str
    target: str
    size_bytes: int
    gb_s: float  # Over the whole time.
    peak_gb_s: float | None  # None for the side paths, such as that to the table of biases.


@dataclass(frozen=True)
class Traffic:
    gm_read_bytes: int
    gm_write_bytes: int
    hbm_bytes: int  # The part of both that L2 does not absorb.
    hbm_gb_s: float
    hbm_peak_gb_s: float
    sent_bytes: int = 0  # By one die, over its links.
    paths: tuple[PathUse, ...] = ()  # Those that carry any bytes.
    l2_hit_share: float | None = None  # Of the bytes read.


@dataclass(frozen=True)
class Cores:
    unit: str
    used: int
    available: int
    tiles: int
    most_tiles_per_core: int
    steps_per_tile: int = 1  # Along a reduced axis, or along k.
    tasks: dict[str, int] | None = None  # By kind of core, where a runtime hands them out.


@dataclass(frozen=True)
class Breakdown:
    """Parts that add up to the time."""

    launch_us: float
    ideal_us: float  # On the bounding pipe, shared evenly between all cores.
    padding_us: float  # Padding, short bursts and instruction start-up.
    memory_wait_us: float  # Latency, and other cores' use of HBM and L2.
    fill_drain_us: float  # The bounding pipe waits for the others.
    uneven_cores_us: float


@dataclass(frozen=True)
class Roofline:
    compute_us: float  # The arithmetic alone, with every core at its peak.
    memory_us: float  # The bytes that must cross HBM, at its peak.
    compute_share: float
    memory_share: float
    cube_us: float | None = None  # The cube's arithmetic alone.


@dataclass(frozen=True)
class SourceTime:
    source: str
    text: str
    label: str
    busy_us: float  # Summed over the cores.
    share: float  # Of the elapsed time. Tasks that run together share each moment equally.
    elapsed_us: float = 0
    pipe: str = ""  # The one that it keeps busiest.
    tasks: int = 0  # That it is part of.
    gm_bytes: int = 0


@dataclass(frozen=True)
class PathStep:
    """The tasks on the critical path that come from one line, and waited for one thing."""

    source: str  # The costliest line of each.
    unit: str
    tasks: int
    working_us: float
    waiting_us: float
    waited_for: str


@dataclass(frozen=True)
class Share:
    """The launches of one op, or of one kind of layer, in a model."""

    name: str
    launches: int
    time_us: float
    share: float
    gm_bytes: int
    longest: str  # The call that takes longest.
    tile: str  # That call's tile.


@dataclass(frozen=True)
class Yardstick:
    call: str
    time_us: float


@dataclass(frozen=True)
class Listing:
    """A function's source."""

    file: str  # As in a line's `source`.
    first_line: int
    lines: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Run(Request):
    time_us: float
    aicore_us: float  # From the first task's start to the last one's end.
    # Of a model: its time on the wall, and for how long the host is busy with launching it.
    step_us: float | None = None
    host_busy_us: float | None = None
    split: Split | None = None
    cycles: int
    bound: str
    verdict: str
    trust: Trust
    cores: Cores
    pipes: dict[str, PipeUse]
    memory: dict[str, MemoryUse]
    traffic: Traffic
    breakdown: Breakdown
    roofline: Roofline
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    sources: tuple[SourceTime, ...] = ()
    critical_path: tuple[PathStep, ...] = ()
    by_op: tuple[Share, ...] = ()
    by_layer: tuple[Share, ...] = ()
    missing: tuple[Share, ...] = ()  # Ops that are timed as a mere copy.
    choices: dict[str, Any] | None = None  # Put in place of a kernel's own tiles and options.
    next_step: NextStep | None = None
    later_steps: tuple[NextStep, ...] = ()  # Of a kernel. Each is simulated without the others.
    library: Yardstick | None = None  # The op that the user holds it against.
    timeline: Timeline | None = None
    swimlane: Timeline | None = None  # A slice for each task.
    listing: tuple[Listing, ...] = ()
    compile_cost: CompileCost | None = None
    form: str = ""  # Which of the library's kernels for the op it is timed as.

    @property
    def is_on_links(self) -> bool:
        """Whether it is nothing but collectives, so that it has no buffers and no roofline."""
        return not self.cores.tiles and LINKS in self.pipes

    @property
    def step_bound(self) -> str:
        if (split := self.split) is None:
            return "device"
        host_busy_us = self.host_busy_us or 0
        if host_busy_us > max(self.time_us, split.bubble_us):
            return "host"
        parts = {
            "device": split.compute_us,
            "links": split.communication_us,
            "bubble": split.bubble_us,
        }
        return max(parts, key=parts.__getitem__)


@dataclass(frozen=True, kw_only=True)
class Check(Request):
    ok: bool
    compiles: bool
    findings: tuple[Finding, ...]
    suggestion: PlainTile | None
    memory: dict[str, MemoryUse] = field(default_factory=dict)  # As the compiler counts it.
    notes: tuple[str, ...] = ()
    of_kernel: bool = False  # Then each finding has its own mend, and there is no one suggestion.
    compiler: str = PYPTO  # The one that `compiles` is about.
    beyond_compiler: bool = False  # It cannot be asked about such a call.
    compile_cost: CompileCost | None = None  # Of a kernel that passes.
