"""What a kernel tells PyPTO's compiler and runtime about making and handing out its tasks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

EVERY_KIND, ACROSS_NEIGHBOURS, DEFAULT = -1, -2, "DEFAULT"  # Keys of PyPTO's merge settings.


class Scope(NamedTuple):
    """Connected ops of one scope make one subgraph."""

    number: int
    takes_parallel: bool = False  # So do those that are not connected.
    takes_outsiders: bool = False  # It may merge with ops that have no scope.


class Merge(NamedTuple):
    """One entry of a merge setting."""

    key: int | str  # One of the above, a kind's place among the kinds, or a semantic label.
    subgraphs: int
    shares_left: bool = False  # For L1 reuse: the matmuls of a task share A, and not B.


@dataclass(frozen=True, slots=True)
class Directives:
    """Those of one block. Where a setting has no entry, PyPTO chooses."""

    vec_nbuffer: tuple[Merge, ...] = ()
    cube_l1_reuse: tuple[Merge, ...] = ()
    cube_nbuffer: tuple[Merge, ...] = (Merge(EVERY_KIND, 1),)
    mixes: bool = False
    combines_axes: bool = True


@dataclass(frozen=True, slots=True)
class Dispatch:
    """Those of a whole kernel. None leaves it to the runtime."""

    stitched: int | None = None  # How many instances make a batch.
    schedulers: int | None = None
