"""Ambient settings: tiles, labels and options. Each op takes those current when it is called."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from ascendsim.ops.ir.directives import Directives, Scope
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import Shape


@dataclass(frozen=True)
class Settings:
    tile: Shape | None = None
    cube_tile: CubeTile | None = None
    k_tiles: Shape = ()  # As they were given: L0, and L1 for A and for B.
    split_k: bool = False
    conv_tile: tuple[Any, Any] | None = None  # For L1, and for L0 if that was given.
    label: str = ""
    in_loop: bool = False
    is_first_release: bool = False  # In a kernel that is written for PyPTO 0.1.
    options: Mapping[str, Any] = field(default_factory=dict)  # All that were set, by name.
    directives: Directives = Directives()  # noqa: RUF009  It is frozen.
    scope: Scope | None = None
    site: Line | None = None  # Where the vector tile was set.
    cube_site: Line | None = None  # Where the cube tile was set.
    refused: tuple[Finding, ...] = ()  # On options that were set outside any kernel.


current: ContextVar[Settings] = ContextVar("settings", default=Settings())  # noqa: B039  It is frozen.


def change(**fields: Any) -> None:
    current.set(replace(current.get(), **fields))
