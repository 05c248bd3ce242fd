"""What a tuner may change in a launch: its constexprs, its grid and multibuffer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ascendsim.configs.errors import InputError, SimError, need
from ascendsim.configs.model import Device
from ascendsim.ops.ir.sites import Line, Move, Params, Site, check_like, sizes_round
from ascendsim.ops.ir.tensors import Shape, ceil_div, with_extent
from ascendsim.simulator.values.sameness import ANOTHER_RESULT, FEWER_STEPS, is_lowered
from ascendsim.triton.editor import (
    CONFIG,
    CONSTEXPR,
    GRID,
    OPTION,
    Assigned,
    Passing,
    grid_follows,
    grid_rounds_down,
    is_a_launch,
    is_passed,
    launch_line,
)
from ascendsim.triton.equivalence import Reference, arithmetic_of
from ascendsim.triton.mends import sizes_of
from ascendsim.triton.tracing import Settled

_MOST_ADDED_STATEMENTS = 500


def setting_of(key: str) -> str:
    """The constexpr or option that a site's key names, or GRID. A bare name will do too."""
    return key.rpartition(" ")[2]


def _scaled(grid: Shape, axis: int | None, old: int, new: int) -> Shape:
    return grid if axis is None else with_extent(grid, axis, ceil_div(grid[axis] * old, new))


@dataclass
class Search:
    """One launch's sites, and the launch under other values for them."""

    own: Settled
    changed: Callable[[Mapping[str, Any]], Settled]
    caller: Line | None
    params: Params
    passed: Collection[str]  # The names that the launch itself sets, or leaves at their defaults.
    autotuned: Collection[str]
    has_grid_function: bool
    device: Device
    # By constexpr, the axis of a fixed grid that has to shrink as it grows.
    _axes: dict[str, int | None] = field(default_factory=dict)

    @cached_property
    def _line(self) -> Line:
        return launch_line(self.caller, self.own.jit.source)

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self.own)

    def _sizes_round(self, name: str, size: int) -> tuple[int, ...]:
        """Where it unrolls code, only those for which that stays short."""
        added = 0
        with suppress(SimError):
            own, doubled = (x.compiled[0] for x in (self.own, self.changed({name: 2 * size})))
            added = len(doubled.statements) - len(own.statements)
        return tuple(
            x for x in sizes_round(size) if (x / size - 2) * max(0, added) <= _MOST_ADDED_STATEMENTS
        )

    def _leaves_steps_out(self, name: str, value: Any) -> bool:
        """Another constexpr's new shapes would hide it, so it is changed alone."""
        with suppress(SimError):
            if is_lowered(self.own.setting(name), value):
                alone = self.changed({name: value})
                return arithmetic_of(alone).is_a_part_of(arithmetic_of(self.own))
        return False

    def _probe(self, name: str, size: int) -> tuple[bool, int | None]:
        """Whether it sets the shape of a block or of the grid, and the grid's axis that must
        follow it."""
        own = self.own
        for other in (size // 2, 2 * size) if size > 1 else (2,):
            with suppress(SimError):
                launch = self.changed({name: other})
                is_shaping = _shapes(launch) != _shapes(own)
                # Too many programs may go unnoticed behind their masks, but too few do not.
                axes = [None, 0, 1, 2] if other < size else [0, 1, 2, None]
                for axis in [] if self.has_grid_function else axes:
                    grid = _scaled(own.grid, axis, size, other)
                    if (axis is None or grid != own.grid) and self._reference.is_covered_by(
                        self.changed({name: other, GRID: grid})
                    ):
                        return is_shaping or axis is not None, axis
                if self.has_grid_function:
                    return is_shaping, None
        return False, None

    def _constexprs(self, line: Line) -> Iterator[Site]:
        source, sizes = self.own.jit.source, sizes_of(self.own)
        was_run = is_a_launch(self.caller)
        by_default = not (self.params or self.autotuned)
        for position, name in enumerate(source.signature.parameters):
            is_asked = name in self.params and name in source.constexprs
            trials = self.params.get(name) or ()
            if not trials and name in sizes and (is_asked or by_default):
                trials = self._sizes_round(name, sizes[name])
            if is_asked and not trials:
                raise InputError(f"{name} is no size. List its values, as in {name}=A,B,C.")
            check_like(name, sizes.get(name), self.params.get(name) or ())
            if name in self.autotuned:
                yield Site(CONFIG, source.line, name, trials=trials * is_asked)
            elif is_asked or (by_default and name in sizes and name in self.passed):
                is_a_size, axis = self._probe(name, sizes[name]) if name in sizes else (False, None)
                if is_asked or is_a_size:  # One that a heuristic sets has no place in the launch.
                    self._axes[name] = axis
                    where = line if name in self.passed else source.line
                    yield Site(
                        CONSTEXPR,
                        where,
                        name,
                        trials=trials,
                        detail=Passing(position, axis, was_run),
                        is_asked=is_asked,
                    )

    def _constants(self, line: Line) -> Iterator[Site]:
        """The constexprs that are no parameters."""
        constants, was_run = self.own.jit.constants.by_name, is_a_launch(self.caller)
        sizes = [x for x in constants.values() if type(x.value) is int and x.value > 0]
        by_default = not (self.params or self.autotuned)
        for name, constant in constants.items():
            is_asked, is_size = name in self.params, constant in sizes
            is_free = by_default and is_size and not constant.follows(sizes)
            if not (is_asked or (is_free and not is_passed(constant, line))):
                continue
            listed = self.params.get(name) or ()
            need(listed or is_size, f"{name} is no size. List its values, as in {name}=A,B,C.")
            check_like(name, constant.value, listed)
            is_a_size, axis = self._probe(name, constant.value) if is_size else (False, None)
            if is_asked or is_a_size:
                self._axes[name] = axis
                is_fixed = axis is not None and not grid_follows(constant, line)
                detail = Assigned(
                    constant, axis if is_fixed else None, was_run, line if is_fixed else None
                )
                trials = listed or self._sizes_round(name, constant.value)
                yield Site(CONSTEXPR, constant.line, name, False, trials, detail, is_asked=is_asked)

    @cached_property
    def sites(self) -> list[Site]:
        own, line = self.own, self._line
        found, code = [*self._constexprs(line), *self._constants(line)], own.compiled[0]
        cores = self.device.cores_of("cube" if code.uses_cube else "vector")
        # A kernel that reads its grid's size strides over its work, so any size will do.
        strided = {x.detail for x in code.statements if x.op == "num_programs"}
        counts = (cores, cores // 2, 2 * cores) * (not self.autotuned)
        if not self.has_grid_function:
            grids = tuple(with_extent(own.grid, axis, n) for axis in strided for n in counts)
            found.append(Site(GRID, line, trials=grids))
        doubles = own.switches.multibuffer
        is_off = self.device.triton.defaults == "plain" if doubles is None else not doubles
        if is_off and not self.autotuned and any(x.op == "for" for x in code.statements):
            found.append(Site(OPTION, line, "multibuffer", trials=(True,)))
        return found

    def sites_under(self, launch: Settled) -> dict[Site, set[Any]]:
        return {
            site: {launch.grid if site.kind == GRID else launch.setting(site.argument)}
            for site in self.sites
        }

    def move(self, sizes: Mapping[str, Any]) -> Move:
        """To these sizes, if they keep the result."""
        found = {site.key: sizes[site.argument] for site in self.sites if site.argument in sizes}
        with suppress(SimError):
            return found if self.under(found, is_proven=True) else {}
        return {}

    def move_to_fewer_programs(self) -> Move:
        """The least growth of one constexpr that brings the grid within its limit."""
        for site in (x for x in self.sites if x.kind == CONSTEXPR):
            for size in sorted(x for x in site.trials if type(x) is int):
                with suppress(SimError):
                    if not self.under({site.key: size}).bare().is_past_the_grid_limit:
                        return self.move({site.argument: size})
        return {}

    def under(self, choices: Mapping[str, Any], is_proven: bool = False) -> Settled:
        """Raises InputError if the launch would then give another result."""
        settings, grid = dict[str, Any](), self.own.grid
        for site in (x for x in self.sites if x.key in choices):
            settings[setting_of(site.key)] = new = choices[site.key]
            if (axis := self._axes.get(site.argument)) is not None:
                need(type(new) is int and new > 0, f"{site.argument} is a size, and not {new!r}.")
                old = self.own.setting(site.argument)
                if isinstance(site.detail, Assigned) and site.detail.axis is None:
                    is_cut = grid[axis] * old % new and grid_rounds_down(self._line)
                    need(not is_cut, "the grid then rounds down. Work it out with triton.cdiv.")
                grid = _scaled(grid, axis, old, new)
        launch = self.changed(({GRID: grid} if grid != self.own.grid else {}) | settings)
        need(not any(self._leaves_steps_out(*x) for x in settings.items()), FEWER_STEPS)
        is_same = not settings or self._reference.is_matched_by(launch, self.device, is_proven)
        need(is_same, ANOTHER_RESULT)
        return launch


def _shapes(launch: Settled) -> Any:
    return launch.grid, {x.shape for s in launch.compiled[0].statements for x in s.results}
