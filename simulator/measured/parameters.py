"""The device figures that calibration fits. configs/model.py says what each one means."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ascendsim.configs.model import Device


class Parameter(NamedTuple):
    key: str
    low: float
    high: float
    acts_on: Literal["launch", "vector", "cube", "both", "tasks", "blocks", "algorithms"] = "both"
    by_memory: bool = False  # Fitted for each memory system, and not for the whole architecture.

    def scope(self, device: Device) -> str:
        return device.memory_system if self.by_memory else device.architecture


PARAMETERS = (
    Parameter("launch.base_us", 0.3, 10, "launch"),
    Parameter("launch.per_core_us", 0.001, 0.3, "launch"),
    Parameter("launch.strided_setup_us", 0.01, 5, "launch"),
    Parameter("launch.cube_setup_us", 0.01, 8, "launch"),
    Parameter("launch.mixed_setup_us", 0.01, 10, "launch"),
    Parameter("launch.operator_setup_us", 0.01, 10, "launch"),
    Parameter("launch.code_fetch_us", 0.01, 5, "launch"),
    Parameter("launch.code_fetch_per_core_us", 0.001, 0.5, "launch"),
    Parameter("launch.strided_fetch_factor", 0.1, 6, "launch"),
    Parameter("launch.cube_fetch_factor", 0.1, 6, "launch"),
    Parameter("runtime.startup_us", 0.5, 500, "launch"),
    Parameter("runtime.task_setup_us", 0.05, 20, "tasks"),
    Parameter("runtime.scheduler_cycles_per_task", 50, 20_000, "tasks"),
    Parameter("triton.base_us", 0.05, 10, "launch"),
    Parameter("triton.dispatch_ns", 5, 300, "blocks"),
    Parameter("triton.block_setup_ns", 10, 2000, "blocks"),
    Parameter("bandwidth.hbm_efficiency", 0.2, 1.05, by_memory=True),
    Parameter("bandwidth.hbm_write_cost", 0.8, 2, by_memory=True),
    Parameter("cache.read_crowding", 0.3, 10, by_memory=True),
    Parameter("cache.in_model_resident_share", 0.005, 1),
    Parameter("bandwidth.l2_write_efficiency", 0.1, 1.1),
    Parameter("transfer.miss_latency_ns", 20, 1000),
    Parameter("transfer.hidden_latency_share", 0.05, 1),
    Parameter("transfer.core_hbm_gb_s", 30, 240, "vector"),
    Parameter("transfer.padded_row_cycles", 0.2, 21, "vector"),
    Parameter("transfer.short_store_cycles", 1, 60, "vector"),
    Parameter("transfer.simt_request_cycles", 1, 20, "vector"),
    Parameter("vector.scalar_read_ns", 20, 500, "vector"),
    Parameter("vector.instructions.reorder.repeat_cycles.fp32", 2, 200, "vector"),
    Parameter("vector.instructions.sort.repeat_cycles.fp32", 8, 200, "vector"),
    Parameter("vector.emulation_factor", 1, 200, "vector"),
    Parameter("vector.issue_efficiency", 0.4, 1, "vector"),
    Parameter("vector.row_cycles", 0.2, 50, "vector"),
    Parameter("vector.instructions.div_precise.repeat_cycles.fp32", 5, 100, "vector"),
    Parameter("vector.instructions.mask.repeat_cycles.fp32", 2, 400, "algorithms"),
    Parameter("transfer.cube_core_hbm_gb_s", 30, 280, "cube"),
    # The library's matmuls pull these further, but then the tuned samples could not be as fast.
    Parameter("transfer.l1_load.bytes_per_cycle", 100, 256, "cube"),
    Parameter("transfer.l1_load.l2_cost", 0.8, 1.22, "cube"),
)
