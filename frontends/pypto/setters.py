"""PyPTO's functions that set and get tiles, labels and options."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

from ascendsim.api.profiles import consulted_device
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.options import CubeTile, parse_cube_tile, parse_tile
from ascendsim.ops.ir.sites import CUBE_TILE, VEC_TILE, Line, Site, user_line
from ascendsim.ops.ir.tensors import Shape, integers
from ascendsim.ops.stacks.pypto.compiler.options import (
    DEFAULTS,
    RETIRED_SETTERS,
    SCOPE_KEYWORDS,
    SETTERS,
    keyword_faults,
    option_faults,
)
from ascendsim.ops.stacks.pypto.compiler.refusals import (
    By,
    NotModelledError,
    collected,
    refusal,
    report,
)
from ascendsim.pypto.directives import directives_of, dispatch_of, scope_of
from ascendsim.pypto.enums import CachePolicy
from ascendsim.pypto.scalars import is_run_time, need_constants
from ascendsim.pypto.settings import Settings, change, current
from ascendsim.pypto.sites import MERGES, STITCHED, UNCACHED, merge_setting
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import running, surveying


def set_vec_tile_shapes(*shapes: int) -> None:
    need_constants(shapes, "A tile", "Use a constant, which may exceed the tensor.")
    if surveying():  # It has said what is wrong, and its stand-in for the number would add to that.
        shapes = tuple(max(1, int(n)) if is_run_time(n) else n for n in shapes)
    _set_vec_tile(parse_tile(shapes), user_line())


def _chosen(site: Site, own: Any) -> Any:
    tracer = running.get()
    return tracer.chosen(site, own) if tracer else own


def _set_vec_tile(own: Shape, line: Line) -> None:
    change(tile=_chosen(Site(VEC_TILE, line), own), site=line)


def _set_cube_tile(own: CubeTile, k_tiles: Shape, line: Line) -> None:
    tile = _chosen(Site(CUBE_TILE, line), own)
    change(cube_tile=tile, k_tiles=k_tiles if tile == own else (*tile.k, tile.k[1]), cube_site=line)


def _tunable_merges() -> Sequence[str]:
    """No one form of vec_nbuffer_setting suits all of 0.1's releases."""
    return [
        x for x in MERGES if not (x == "vec_nbuffer_setting" and current.get().is_first_release)
    ]


def apply_choices(head: Line, tensors: Mapping[str, Tensor]) -> None:
    """As lines at the top of a kernel would. Tiles that were set before it are sites too."""
    now = current.get()
    if now.tile and now.site:
        _set_vec_tile(now.tile, now.site)
    if now.cube_tile and now.cube_site:
        _set_cube_tile(now.cube_tile, now.k_tiles, now.cube_site)
    for kind in _tunable_merges():
        if count := _chosen(Site(kind, head, is_new=True), None):
            note_options("pass_options", {kind: merge_setting(kind, count)})
    is_open = STITCHED not in now.options and not now.is_first_release
    if is_open and (count := _chosen(Site(STITCHED, head, is_new=True), None)):
        note_options("runtime_options", {STITCHED: count}, as_keywords=False)
    for name, tensor in tensors.items():
        if _chosen(Site(UNCACHED, head, name, is_new=True), False):
            tensor.set_cache_policy(CachePolicy.NONE_CACHEABLE)


def get_vec_tile_shapes() -> list[int]:
    return list(current.get().tile or ())


def _splits_k(flags: Sequence[bool], keywords: Mapping[str, Any]) -> bool:
    """Up to 0.1.1 another flag came first, which has had two names."""
    retired = "enable_multi_data_load", "set_l1_tile"
    is_early = len(flags) > 1 or current.get().is_first_release
    names = (retired[0], "enable_split_k") if is_early else ("enable_split_k",)
    given = dict(zip(names, flags, strict=False))
    if len(flags) > len(names) or given.keys() & keywords.keys():
        _refuse("set_cube_tile_shapes has too many flags. Pass enable_split_k alone.", By.BOTH)
    given |= keywords
    for name in sorted(given.keys() - {"enable_split_k"}):
        message = f"set_cube_tile_shapes has no keyword {name}, only enable_split_k."
        _refuse(message, By.LATER if name in retired else By.BOTH)
    return bool(given.get("enable_split_k"))


def set_cube_tile_shapes(
    m: Sequence[int],
    k: Sequence[int],
    n: Sequence[int],
    *flags: bool,
    **keywords: Any,
) -> None:
    """If A and B have their own kL1, the smaller serves both."""
    splits_k = _splits_k(flags, keywords)
    for sizes in (m, k, n):
        need_constants(sizes, "A tile", "Use a constant, which may exceed the tensor.")
        if not isinstance(sizes, list | tuple) or len(sizes) < 2:
            _refuse("Each axis of a cube tile is [L0, L1], such as [128, 128].", By.BOTH)
    depths = integers(k, "k", "[64, 256]")
    tile = parse_cube_tile((m, (*depths[:1], min(depths[1:] or depths, default=0)), n))
    _set_cube_tile(tile, (*depths, depths[-1], depths[-1])[:3], user_line())
    change(split_k=splits_k)


def get_cube_tile_shapes() -> list[Any]:
    now = current.get()
    if now.cube_tile is None:
        return [[0, 0], [0, 0, 0], [0, 0], False]
    return [list(now.cube_tile.m), list(now.k_tiles), list(now.cube_tile.n), now.split_k]


def set_semantic_label(label: str) -> None:
    change(label=str(label))


def _refuse(message: str, by: By, line: Line | None = None) -> None:
    finding = refusal("option", message, by, line or user_line())
    if collected.get() is not None:
        report(finding)
    elif finding not in current.get().refused:
        change(refused=(*current.get().refused, finding))


def note_options(
    group: str, given: Mapping[str, Any], line: Line | None = None, as_keywords: bool = True
) -> None:
    """Options have no effect on values. None leaves one as it is."""
    for fault in option_faults(group, given, as_keywords):
        _refuse(*fault, line)
    if given := {name: x for name, x in given.items() if x is not None}:
        every = {**current.get().options, **given}
        try:
            dispatch_of(every)
            change(options=every, directives=directives_of(every), scope=scope_of(every))
        except InputError as error:
            _refuse(str(error), By.BOTH, line)


def option_setter(name: str) -> Callable[..., None]:
    def setter(*ignored: Any, **options: Any) -> None:
        if name not in SETTERS:
            message = f"PyPTO has no {name}. Give such options to jit or to set_options."
            _refuse(message, By.LATER if name in RETIRED_SETTERS else By.BOTH)
        for kind in options.keys() & _tunable_merges():
            if count := _chosen(Site(kind, user_line()), None):
                options[kind] = merge_setting(kind, count)
        group = name.removeprefix("set_") if name in SETTERS else RETIRED_SETTERS.get(name, "")
        note_options(group, options)

    setter.__name__ = name
    return setter


def option_getter(group: str) -> Callable[[], dict[str, Any]]:
    def getter() -> dict[str, Any]:
        now = current.get().options
        return {name: now.get(name, copy(default)) for name, default in DEFAULTS[group].items()}

    getter.__name__ = f"get_{group}"
    return getter


def reset_options() -> None:
    current.set(Settings())


def set_groups(groups: Mapping[str, Any], known: tuple[str, ...], line: Line | None = None) -> None:
    for fault in keyword_faults(groups, known):
        _refuse(*fault, line)
    if groups.get("vec_tile_shapes") is not None:
        set_vec_tile_shapes(*groups["vec_tile_shapes"])
    if groups.get("cube_tile_shapes") is not None:
        set_cube_tile_shapes(*groups["cube_tile_shapes"])
    for name, group in groups.items():
        if isinstance(group, Mapping):
            # jit hands each group to its setter, but for the runtime's, which has none.
            note_options(
                name, group, line, known is not SCOPE_KEYWORDS and f"set_{name}" in SETTERS
            )


def set_options(**groups: Any) -> None:
    set_groups(groups, SCOPE_KEYWORDS)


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

    @npuarch.setter
    def npuarch(self, asked: str) -> None:
        if asked != self.npuarch:
            raise NotModelledError(f"the device is a {self.npuarch}, not {asked}. Choose another.")
