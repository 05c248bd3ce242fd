"""Lines of the user's code, and the sites among them at which a tuner may choose."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

from ascendsim.configs.errors import InputError, excerpt, need, unknown
from ascendsim.ops.ir.finding import Finding


class Line(NamedTuple):
    """A place in the user's code."""

    file: str
    number: int
    label: str = ""

    @property
    def where(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def holding(self, finding: Finding) -> Finding:
        message = f"{self.where}: {finding.message}"
        return replace(finding, message=message, file=self.file, line=self.number)


def is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(("ascendsim.", "contextlib")))


def user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and is_ours(frame):
        frame = frame.f_back
    return frame


def user_line() -> Line:
    frame = user_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno)


VEC_TILE, CUBE_TILE = "vec_tile", "cube_tile"  # The kinds of site that set a tile.
CONSTANT = "constant"  # A name whose value changes the kernel's shapes, and so its other sites.
NEW = "new"  # The argument of a site at which a tile's setter could be added.
_MOST_DOUBLINGS, _MOST_HALVINGS = 10, 4


class Site(NamedTuple):
    """A place where a kernel sets, or could set, something that changes only its speed."""

    kind: str  # A language may bring kinds of its own.
    line: Line
    argument: str = ""  # The tensor that the setting is for, if it is for one.
    is_new: bool = False  # Nothing is set yet, and `line` is the kernel's first.
    trials: tuple[Any, ...] = ()  # The values worth trying. Tiles need none: they are searched.
    detail: Any = None  # What its language needs to know of it.
    is_open: bool = False  # Its trials are sizes that nobody listed, so not all need be tried.
    is_asked: bool = False  # The user named it.

    @property
    def key(self) -> str:
        return f"{self.line.where} {self.kind} {self.argument}".rstrip()

    @property
    def name(self) -> str:
        """As a report calls it."""
        if self.argument == NEW:
            return f"a new {self.kind}"
        return self.argument if self.kind == CONSTANT else f"{self.kind} {self.argument}".rstrip()

    @property
    def is_structural(self) -> bool:
        """Whether the other sites, or their values, may differ once it is set."""
        return self.kind == CONSTANT or (self.is_new and self.kind in (VEC_TILE, CUBE_TILE))


class Choices(dict[str, Any]):
    """Values for a kernel's sites, by their keys."""


Params = Mapping[str, tuple[Any, ...] | None]  # Names to search, with their values if listed.
Move = dict[str, Any]  # One step of a search: new values for some sites, by their keys.
SiteValues = Mapping[Site, set[Any]]  # The values that each site took when it was traced.


def is_constant(key: str) -> bool:
    return key.split(" ")[-2:-1] == [CONSTANT]


def unknown_constant(name: str, known: Collection[str]) -> InputError:
    if get_close_matches(name.lower(), [x.lower() for x in known]):
        return unknown("constant", name, sorted(known))
    choice = f"Choose from: {', '.join(sorted(known))}. " * bool(known)
    mend = "To search a bare number, assign it to a name at the top of its file."
    return unknown("constant", name, known, choice + mend)


def check_like(name: str, own: Any, listed: Iterable[Any]) -> None:
    """A word among the values of a number is a slip of the hand."""
    for value in listed if isinstance(own, int | float) else ():
        need(
            isinstance(value, Real), f"{name} is a number, and {excerpt(value)} is not. Correct it."
        )


def sizes_round(size: int) -> tuple[int, ...]:
    """Powers of two, the nearest first."""
    nearest = size.bit_length() - 1
    powers = range(max(0, nearest - _MOST_HALVINGS), nearest + _MOST_DOUBLINGS + 1)
    return tuple(1 << n for n in sorted(powers, key=lambda n: abs(n - nearest - 0.1)))


def all_sites(parts: Iterable[SiteValues]) -> dict[Site, set[Any]]:
    """Each site, with every value that it took in any of the parts."""
    every: dict[Site, set[Any]] = {}
    for site, values in (item for part in parts for item in part.items()):
        every.setdefault(site, set()).update(values)
    return every
