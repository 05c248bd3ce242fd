"""Ambient settings: tiles, labels and options. Each op takes those current when it is called."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from ascendsim.ops.ir.directives import Directives, Scope
from ascendsim.ops.ir.options import CubeTile, parse_cube_tile, parse_tile
from ascendsim.ops.ir.tensors import Shape, integers
from ascendsim.profiles import consulted_device
from ascendsim.pypto.directives import directives_of, scope_of


@dataclass(frozen=True)
class Settings:
    tile: Shape | None = None
    cube_tile: CubeTile | None = None
    k_tiles: Shape = ()  # As they were given: L0, and L1 for A and for B.
    split_k: bool = False
    label: str = ""
    in_loop: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # All that were set, by name.
    directives: Directives = Directives()  # noqa: RUF009  It is frozen.
    scope: Scope | None = None


current: ContextVar[Settings] = ContextVar("settings", default=Settings())  # noqa: B039  It is frozen.


def change(**fields: Any) -> None:
    current.set(replace(current.get(), **fields))


def set_vec_tile_shapes(*shapes: int) -> None:
    change(tile=parse_tile(shapes))


def get_vec_tile_shapes() -> list[int]:
    return list(current.get().tile or ())


def set_cube_tile_shapes(
    m: Sequence[int],
    k: Sequence[int],
    n: Sequence[int],
    enable_split_k: bool = False,
    **others: Any,
) -> None:
    """If A and B have their own kL1, the smaller serves both."""
    depths = integers(k, "k", "[64, 256]")
    tile = parse_cube_tile((m, (*depths[:1], min(depths[1:] or depths, default=0)), n))
    change(
        cube_tile=tile, k_tiles=(*depths, depths[-1], depths[-1])[:3], split_k=bool(enable_split_k)
    )


def get_cube_tile_shapes() -> list[Any]:
    now = current.get()
    if now.cube_tile is None:
        return [[0, 0], [0, 0, 0], [0, 0], False]
    return [list(now.cube_tile.m), list(now.k_tiles), list(now.cube_tile.n), now.split_k]


def set_semantic_label(label: str) -> None:
    change(label=str(label))


def note_options(*groups: Mapping[str, Any] | None, **options: Any) -> None:
    """Options have no effect on values. None leaves one as it is."""
    given = {
        name: x
        for group in (*groups, options)
        for name, x in (group or {}).items()
        if x is not None
    }
    if given:
        every = {**current.get().options, **given}
        change(options=every, directives=directives_of(every), scope=scope_of(every))


def option_setter(name: str) -> Callable[..., None]:
    def setter(*ignored: Any, **options: Any) -> None:
        note_options(**options)

    setter.__name__ = name
    return setter


def set_options(
    *,
    vec_tile_shapes: Sequence[int] | None = None,
    cube_tile_shapes: Sequence[Any] | None = None,
    **groups: Any,
) -> None:
    if vec_tile_shapes is not None:
        set_vec_tile_shapes(*vec_tile_shapes)
    if cube_tile_shapes is not None:
        set_cube_tile_shapes(*cube_tile_shapes)
    note_options(*(group for group in groups.values() if isinstance(group, Mapping)))


@contextmanager
def options(name: str = "", **groups: Any) -> Iterator[None]:
    """A scope for settings: a context manager, and a decorator."""
    outer = current.get()
    try:
        set_options(**groups)
        yield
    finally:
        current.set(outer)


class Platform:
    @property
    def npuarch(self) -> str:
        return f"DAV_{consulted_device().architecture}"
