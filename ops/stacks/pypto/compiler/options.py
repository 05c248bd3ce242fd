"""PyPTO's options by group: their defaults, and the values that each release takes.

The facts come from each release's config.py and tile_fwk_config_schema.json, and for the merge
settings from n_buffer_merge.cpp.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from ascendsim.configs.errors import excerpt, unknown
from ascendsim.ops.ir.directives import ACROSS_NEIGHBOURS, DEFAULT, EVERY_KIND
from ascendsim.ops.stacks.pypto.compiler.refusals import By

Check = Callable[[Any], str]  # Says what a value should have been, or nothing if it is right.
OF_ONE_FUNCTION = re.compile(r"func\d+_\d+")  # A key whose number only the compiler knows.
_MOST = 2**31 - 1


def _whole(least: int, most: int = _MOST) -> Check:
    wanted = f"a whole number from {least} " + ("up" if most == _MOST else f"to {most}")
    return lambda x: (
        "" if isinstance(x, int) and type(x) is not bool and least <= x <= most else wanted
    )


def _a(kind: Any, wanted: str) -> Check:
    return lambda x: "" if isinstance(x, kind) else wanted


def _one_of(*choices: str) -> Check:
    return lambda x: "" if x in choices else f"one of {', '.join(map(repr, choices))}"


def _either(first: Check, second: Check) -> Check:
    return lambda x: first(x) and second(x) and f"{first(x)}, or {second(x)}"


_FLAG, _TEXT, _LIST = _a(bool, "True or False"), _a(str, "a string"), _a(list | tuple, "a list")
_STAGE = _either(_a(Enum, "a pypto.CompStage"), _whole(0, 5))


def _scope(given: Any) -> str:
    number, *flags = given if isinstance(given, tuple | list) and given else (given, False, False)
    is_right = not _whole(-1)(number) and list(map(type, flags)) == [bool, bool]
    return "" if is_right else "a whole number from -1 up, or such a number and two bools"


def _merges(least_key: int, least_count: int, named: bool, sided: bool = False) -> Check:
    """With `named`, a key may be a string. With `sided`, a count may come with a side."""

    def check(setting: Any) -> str:
        if not isinstance(setting, Mapping):
            return "a dict such as {-1: 4}"
        numbered = [key for key in setting if isinstance(key, int)]
        if not named and len(numbered) < len(setting):
            return "a dict with numbers for keys, such as {-1: 4}"
        if numbered and any(k == DEFAULT or OF_ONE_FUNCTION.fullmatch(str(k)) for k in setting):
            return f'a dict that has numbers for keys or "{DEFAULT}", and not both'
        if min(numbered, default=0) < least_key:
            return f"a dict whose keys are from {least_key} up"
        for key, value in setting.items():
            count, least = value, least_count
            if sided and isinstance(value, tuple | list) and len(value) == 2:
                count, least = value[0], 1
            if key == ACROSS_NEIGHBOURS:
                if count != 1 and setting != {key: 0}:
                    return "{-2: 0} alone, or has -2: 1 beside other keys"
            elif not (isinstance(count, int) and least <= count <= _MOST):
                return f"a dict whose values are whole numbers from {least} up"
        return ""

    return check


class Option(NamedTuple):
    default: Any  # As in 9.2.
    old: Check | None  # None if that release lacks it.
    new: Check | None
    has_keyword: bool = (
        True  # In its group's setter, and so in jit. Else only set_options takes it.
    )


def _both(default: Any, check: Check) -> Option:
    return Option(default, check, check)


def _new(default: Any, check: Check) -> Option:
    return Option(default, None, check)


def _old(check: Check) -> Option:
    return Option(None, check, None)


def _unlisted(old: Check | None, new: Check) -> Option:
    return Option(None, old, new, has_keyword=False)


OPTIONS: dict[str, dict[str, Option]] = {
    "pass_options": {
        "vec_nbuffer_setting": Option(
            {}, _merges(ACROSS_NEIGHBOURS, 1, False), _merges(ACROSS_NEIGHBOURS, 1, True)
        ),
        "cube_l1_reuse_setting": Option(
            {}, _merges(EVERY_KIND, 0, False), _merges(EVERY_KIND, 0, True, sided=True)
        ),
        "cube_nbuffer_setting": Option(
            {-1: 1}, _merges(EVERY_KIND, 1, False), _merges(EVERY_KIND, 1, True)
        ),
        "sg_set_scope": Option((-1, False, False), _whole(-1), _scope),
        "auto_mix_partition": _new(0, _either(_whole(0, 1), _FLAG)),
        "sg_set_ooo_scope": _new(-1, _either(_whole(1, 100_000), lambda x: "-1" * (x != -1))),
        "ooo_sched_mode": _new("", _one_of("", "GAPMIN", "HLF")),
        "sg_set_tunevf_mode": _new(0, _whole(0, 2)),
        "enable_slice": _new(False, _FLAG),
        "pg_skip_partition": _old(_FLAG),
        "pg_upper_bound": _old(_whole(0)),
        "pg_lower_bound": _unlisted(_whole(0), _whole(0)),
        "pg_parallel_lower_bound": _unlisted(_whole(0), _whole(0)),
        "mg_copyin_upper_bound": _unlisted(_whole(0), _whole(0)),
        "mg_vec_parallel_lb": _unlisted(_whole(1, 48), _whole(1, 48)),
        "copyout_resolve_coalescing": _unlisted(_whole(0, 10**6), _whole(0, 10**6)),
        "pg_partition_algorithm": _unlisted(None, _one_of("Iso", "OspSarkar", "OspBsp")),
        "ooo_sort_mode_aic": _unlisted(None, _TEXT),
        "ooo_sort_mode_aiv": _unlisted(None, _TEXT),
    },
    "runtime_options": {
        "device_sched_mode": _both(0, _whole(0, 3)),
        "run_mode": _both(0, _whole(0, 1)),
        "stitch_function_max_num": _both(128, _whole(1, 1024)),
        "valid_shape_optimize": _both(0, _whole(0, 1)),
        "ready_on_host_tensors": _both([], _LIST),
        "max_workspace_kb": _new(0, _whole(0)),
        "device_sched_parallelism": _new(1, _whole(1, 8)),
        "launch_sched_aicpu_num": _new(7, _whole(1, 7)),
        "launch_early_mode": _new(0, _whole(0, 2)),
        "stitch_function_inner_memory": _old(_whole(1)),
        "stitch_function_outcast_memory": _old(_whole(1)),
        "stitch_function_num_initial": _old(_whole(1, 1024)),
        "stitch_function_num_step": _old(_whole(0, 1024)),
        "stitch_cfgcache_size": _old(_whole(0, 10**8)),
        "stitch_function_size": _old(_whole(1, 65535)),
        "triple_stream_sched": _old(_FLAG),
    },
    "host_options": {
        "compile_stage": _both(0, _STAGE),
        "compile_monitor_enable": Option(1, _FLAG, _either(_whole(0, 2), _FLAG)),
        "compile_timeout": _both(600, _whole(0)),
        "compile_timeout_stage": Option(0, _whole(-1), _whole(0)),
        "compile_monitor_print_interval": _both(60, _whole(0)),
    },
    "codegen_options": {
        "support_dynamic_aligned": _both(False, _FLAG),
        "soc_version": _new("", _TEXT),
        "enable_pmu_trace": _new(False, _FLAG),
        "vf_options": _new("", _TEXT),
    },
    "verify_options": {
        "enable_pass_verify": _both(False, _FLAG),
        "pass_verify_save_tensor": _both(False, _FLAG),
        "pass_verify_save_tensor_dir": _both("", _TEXT),
        "pass_verify_pass_filter": _both([], _either(_LIST, _TEXT)),
        "pass_verify_error_tol": _both([0.001, 0.001], _LIST),
    },
    "debug_options": {
        "compile_debug_mode": Option(0, _whole(0, 1), _whole(0, 2)),
        "runtime_debug_mode": Option(0, _whole(0, 3), _whole(0, 4)),
        "dump_pass_graph": _new([], _LIST),
    },
    "operation_options": {"combine_axis": _both(True, _FLAG), "force_combine_axis": _old(_FLAG)},
}
DEFAULTS = {
    group: {name: x.default for name, x in options.items() if x.default is not None}
    for group, options in OPTIONS.items()
}
# What only 0.1.0 and 0.1.1 have. Where their ranges differ, this is the wider.
RETIRED_OPTIONS: dict[str, dict[str, Check]] = {
    "pass_options": {
        "vec_nbuffer_mode": _whole(0, 2),
        "cube_nbuffer_mode": _whole(0, 2),
        "cube_l1_reuse_mode": _whole(0),
    },
    "runtime_options": {
        "cfgcache_device_task_num": _whole(0, 100),
        "cfgcache_root_task_num": _whole(0, 1000),
        "cfgcache_leaf_task_num": _whole(0, 10_000),
    },
    "host_options": {"only_codegen": _FLAG},
    "codegen_options": {"codegen_expression_fusion": _FLAG},
}
_ONCE_KEYWORDS = (
    "pg_lower_bound", "pg_parallel_lower_bound", "mg_copyin_upper_bound", "mg_vec_parallel_lb",
)  # fmt: skip
RETIRED_SETTERS = {
    "set_runtime_options": "runtime_options",
    "set_operation_config": "operation_options",
}
FIRST_JIT_KEYWORDS = (*list(OPTIONS)[:-1], "infer_controlflow_shape")
JIT_KEYWORDS = (*list(OPTIONS)[:-1], "new_ir", "create_new_logical_tensor")
SCOPE_KEYWORDS = (
    *OPTIONS,
    "vec_tile_shapes",
    "cube_tile_shapes",
    "conv_tile_shapes",
    "matrix_size",
)
SETTERS = (
    *(f"set_{group}" for group in OPTIONS if group != "runtime_options"), "set_print_options",
    "set_matrix_size", "set_global_config", "set_pass_config", "set_pass_default_config",
)  # fmt: skip


def _sentence(error: Exception) -> str:
    return f"U{str(error)[1:]}"


def keyword_faults(given: Mapping[str, Any], known: tuple[str, ...]) -> Iterator[tuple[str, By]]:
    for name in given:
        if name not in known:
            yield _sentence(unknown("group of options", name, known)), By.BOTH
        elif name in JIT_KEYWORDS[-2:]:
            yield f"Its jit has no {name}.", By.OLD


def _fault(check: Check | None, name: str, value: Any) -> str:
    if check is None:
        return f"It has no option {name}. Delete it."
    wanted = "" if value is None else check(value)
    return wanted and f"{name} is {wanted}, not {excerpt(value)}."


def option_faults(
    group: str, given: Mapping[str, Any], as_keywords: bool
) -> Iterator[tuple[str, By]]:
    """`as_keywords` says that they go through the group's own setter, and not set_options."""
    for name, value in given.items() if group in OPTIONS else ():
        # 0.2.0's set_options looks a key up only to find the range of a number.
        old_ignores = not as_keywords and isinstance(value, bool | str)
        if check := RETIRED_OPTIONS.get(group, {}).get(name):
            if wrong := _fault(check, name, value):
                yield wrong, By.BOTH
            else:
                setting = name.replace("_mode", "_setting")
                mend = f"Use {setting} alone." if setting != name else "Delete it."
                yield f"Only PyPTO 0.1 has {name}. {mend}", By.NEW if old_ignores else By.LATER
        elif (option := OPTIONS[group].get(name)) is None:
            homes = [other for other, names in OPTIONS.items() if name in names]
            hint = f"It belongs in {homes[0]}." if homes else ""
            message = _sentence(unknown(f"key of {group}", name, DEFAULTS[group], hint))
            yield message, By.NEW if old_ignores else By.BOTH
        elif as_keywords and not option.has_keyword:
            message = f"Only set_options takes {name}. Write pypto.set_options({group}=...)."
            yield message, By.LATER if name in _ONCE_KEYWORDS else By.BOTH
            if name in _ONCE_KEYWORDS and (wrong := _fault(option.old, name, value)):
                yield wrong, By.BOTH
        else:
            old = "" if old_ignores and not option.old else _fault(option.old, name, value)
            new = _fault(option.new, name, value)
            if old and new:
                yield (new if option.new else old), By.BOTH
            elif old or new:
                yield (old, By.OLD) if old else (new, By.NEW)
