"""Reads PyPTO's options as directives, and tells which of them have no effect here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.directives import EVERY_KIND, Directives, Dispatch, Merge, Scope
from ascendsim.ops.ir.options import parse_choice, parse_count
from ascendsim.ops.stacks.pypto.compiler.options import OF_ONE_FUNCTION
from ascendsim.pypto.sites import MERGES

_MODES = {name.replace("_setting", "_mode"): name for name in MERGES}
_FOR_TASKS = (
    *MERGES, *_MODES, "sg_set_scope", "auto_mix_partition", "combine_axis", "unroll_list",
    "submit_before_loop", "stitch_function_max_num", "launch_sched_aicpu_num",
)  # fmt: skip
_SIDES = ("auto", "left", "right")


def _merges(name: str, setting: Any) -> tuple[Merge, ...]:
    if not isinstance(setting, Mapping):
        raise InputError(f"{name} is a dict such as {{-1: 4}}, not {excerpt(setting)}.")
    found = []
    for key, value in setting.items():
        sided = isinstance(value, tuple | list) and len(value) == 2
        count, side = value if sided else (value, "auto")
        count = parse_count(f"each value of {name}", int(count) if count is True else count, 0)
        found.append(Merge(key, max(1, count), parse_choice("side", side, _SIDES) == "left"))
    return tuple(found)


def _by_modes(options: Mapping[str, Any]) -> dict[str, Any]:
    """0.1's modes, as the settings that replaced them: 1 leaves it to the compiler, and the others
    merge only what a setting asks for. In 0.1.0 that of L1 reuse is itself a count."""
    settings = {}
    for mode, name in _MODES.items():
        if mode in options and not options.get(name):
            given = parse_count(mode, options[mode], 0)
            count = max(1, given) if mode == "cube_l1_reuse_mode" else 1
            settings[name] = {} if given == 1 else {EVERY_KIND: count}
    return settings


def directives_of(options: Mapping[str, Any]) -> Directives:
    options = {**options, **_by_modes(options)}
    merges = {
        name.removesuffix("_setting"): _merges(name, options[name])
        for name in MERGES
        if name in options
    }
    mixes, combines = options.get("auto_mix_partition"), options.get("combine_axis", True)
    return Directives(**merges, mixes=bool(mixes), combines_axes=bool(combines))


def scope_of(options: Mapping[str, Any]) -> Scope | None:
    given = options.get("sg_set_scope", -1)
    number, *flags = given if isinstance(given, tuple | list) and given else (given,)
    number = parse_count("sg_set_scope", int(number) if isinstance(number, int) else number, -1)
    return None if number < 0 else Scope(number, *map(bool, flags[:2]))


def dispatch_of(options: Mapping[str, Any]) -> Dispatch:
    """As in PyPTO, a count of schedulers that is not positive leaves it to the runtime."""
    stitched, schedulers = (
        options.get("stitch_function_max_num"),
        options.get("launch_sched_aicpu_num"),
    )
    return Dispatch(
        None if stitched is None else parse_count("stitch_function_max_num", stitched),
        schedulers if isinstance(schedulers, int) and schedulers > 0 else None,
    )


def unmodelled(options: Mapping[str, Any], as_tasks: bool) -> Iterator[str]:
    for name, value in options.items():
        if name != "run_mode" and not (as_tasks and name in _FOR_TASKS):
            yield name
        elif name in MERGES:
            yield from (f"{key} of {name}" for key in value if OF_ONE_FUNCTION.fullmatch(str(key)))
