"""A Triton kernel with its grid and its arguments, and what its programs were seen to do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.stacks.triton.code.statements import Code

MAX_BLOCKS = 65_535  # The runtime's limit on one launch.


@dataclass(frozen=True)
class Switches:
    """The launch options that change what is modelled. None leaves one at the chip's default."""

    multibuffer: bool | None = None
    shares_vector_work: bool | None = None  # Between the two vector cores of a cube core.
    loops_over_blocks: bool = False  # TRITON_ALL_BLOCKS_PARALLEL: one block a core, with a loop.


class Moved(NamedTuple):
    """What one load or store moves."""

    storage: int
    extents: Shape
    strides_bytes: Shape
    alignment_bytes: int  # Each time that the statement runs, it starts at a multiple of this.


class Course(NamedTuple):
    """One way through a scope, which stands for `times` that are like it."""

    times: int
    moved: Mapping[int, Moved]  # By the number of each access that moves anything.
    inner: Mapping[int, tuple[tuple[int, Course], ...]]  # By loop or branch: a scope, and a way.


class Footprint(NamedTuple):
    """What a whole launch reads of one storage, or writes."""

    moved_bytes: float
    first_byte: int
    end_byte: int
    axes: frozenset[int]  # Those of the grid along which programs go to different places.


class Census(NamedTuple):
    courses: tuple[Course, ...]  # Of the programs.
    footprints: Mapping[tuple[int, bool], Footprint]  # By storage, and whether it is written.


class Answer(NamedTuple):
    """What the real compiler said."""

    release: str
    refusal: str = ""  # Empty if it compiles.
    overflowing: str | None = None  # The memory, if that is the cause.


@dataclass(frozen=True, eq=False, kw_only=True)
class TritonKernel(Kernel):
    code: Code | None  # None if its source is refused.
    grid: Shape
    switches: Switches
    census: Census | None = None  # None if only its verdict is wanted.
    mends: Mapping[str, str] = field(default_factory=dict)  # By the code of a finding.
    answer: Answer | None = None  # If the real compiler was asked.

    @property
    def blocks(self) -> int:
        return prod(self.grid)

    @property
    def is_past_the_grid_limit(self) -> bool:
        return self.blocks > MAX_BLOCKS and not self.switches.loops_over_blocks
