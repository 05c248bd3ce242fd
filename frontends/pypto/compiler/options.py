"""PyPTO's options by group, with their defaults, and which release knows which."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ascendsim.configs.errors import excerpt, unknown
from ascendsim.pypto.compiler.refusals import By

# As in 9.2.
DEFAULTS: dict[str, dict[str, Any]] = {
    "pass_options": {
        "vec_nbuffer_setting": {}, "cube_l1_reuse_setting": {}, "cube_nbuffer_setting": {-1: 1},
        "sg_set_scope": (-1, False, False), "auto_mix_partition": 0, "sg_set_ooo_scope": -1,
        "ooo_sched_mode": "", "sg_set_tunevf_mode": 0, "enable_slice": False,
    },
    "runtime_options": {
        "device_sched_mode": 0, "run_mode": 0, "stitch_function_max_num": 128,
        "valid_shape_optimize": 0, "ready_on_host_tensors": [], "max_workspace_kb": 0,
        "device_sched_parallelism": 1, "launch_sched_aicpu_num": 7, "launch_early_mode": 0,
    },
    "host_options": {
        "compile_stage": 0, "compile_monitor_enable": 1, "compile_timeout": 600,
        "compile_timeout_stage": 0, "compile_monitor_print_interval": 60,
    },
    "codegen_options": {
        "support_dynamic_aligned": False, "soc_version": "", "enable_pmu_trace": False,
        "vf_options": "",
    },
    "verify_options": {
        "enable_pass_verify": False, "pass_verify_save_tensor": False,
        "pass_verify_save_tensor_dir": "", "pass_verify_pass_filter": [],
        "pass_verify_error_tol": [0.001, 0.001],
    },
    "debug_options": {"compile_debug_mode": 0, "runtime_debug_mode": 0, "dump_pass_graph": []},
    "operation_options": {"combine_axis": True},
}  # fmt: skip
_ONLY_NEW = """
    auto_mix_partition sg_set_ooo_scope ooo_sched_mode sg_set_tunevf_mode enable_slice
    max_workspace_kb device_sched_parallelism launch_sched_aicpu_num launch_early_mode soc_version
    enable_pmu_trace vf_options dump_pass_graph
""".split()
_ONLY_OLD = {
    "pass_options": "pg_skip_partition pg_upper_bound",
    "runtime_options": "stitch_function_inner_memory stitch_function_outcast_memory "
    "stitch_function_num_initial stitch_function_num_step stitch_cfgcache_size "
    "stitch_function_size triple_stream_sched",
    "operation_options": "force_combine_axis",
}
# From the schema of 9.2's configuration.
_RANGES = {
    "device_sched_mode": (0, 3), "stitch_function_max_num": (1, 1024), "run_mode": (0, 1),
    "valid_shape_optimize": (0, 1), "device_sched_parallelism": (1, 8), "launch_early_mode": (0, 2),
    "auto_mix_partition": (0, 1), "sg_set_tunevf_mode": (0, 2), "compile_debug_mode": (0, 2),
    "runtime_debug_mode": (0, 4), "launch_sched_aicpu_num": (1, 7),
}  # fmt: skip
JIT_KEYWORDS = (*list(DEFAULTS)[:-1], "new_ir", "create_new_logical_tensor")
SCOPE_KEYWORDS = (
    *DEFAULTS,
    "vec_tile_shapes",
    "cube_tile_shapes",
    "conv_tile_shapes",
    "matrix_size",
)

SETTERS = (
    *(f"set_{group}" for group in DEFAULTS if group != "runtime_options"), "set_print_options",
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


def _is_within(value: Any, least: int, most: int) -> bool:
    return value is None or (isinstance(value, int) and least <= value <= most)


def option_faults(group: str, given: Mapping[str, Any]) -> Iterator[tuple[str, By]]:
    for name in given if group in DEFAULTS else ():
        if name in _ONLY_OLD.get(group, "").split():
            yield f"It has no option {name}. Delete it.", By.NEW
        elif name not in DEFAULTS[group]:
            homes = [other for other, names in DEFAULTS.items() if name in names]
            hint = f"It belongs in {homes[0]}." if homes else ""
            yield _sentence(unknown(f"key of {group}", name, DEFAULTS[group], hint)), By.BOTH
        elif name in _RANGES and not _is_within(given[name], *_RANGES[name]):
            least, most = _RANGES[name]
            yield (
                f"{name} is a whole number from {least} to {most}, not {excerpt(given[name])}.",
                By.BOTH,
            )
        elif name in _ONLY_NEW:
            yield f"It has no option {name}.", By.OLD
