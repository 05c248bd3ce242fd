"""The device figures that calibration fits. configs/model.py says what each one means."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ascendsim.configs.model import Device


class Parameter(NamedTuple):
    key: str
    low: float
    high: float
    acts_on: Literal["launch", "vector", "cube", "both", "tasks", "blocks"] = "both"
    by_memory: bool = False  # Fitted for each memory system, and not for the whole architecture.
    only_on: str = ""  # On another architecture, fitting it made a left-out source come out worse.

    def scope(self, device: Device) -> str:
        return device.memory_system if self.by_memory else device.architecture


PARAMETERS = (
    Parameter("launch.base_us", 0.1, 10, "launch"),
    Parameter("launch.strided_setup_us", 0.01, 5, "launch"),
    Parameter("launch.cube_setup_us", 0.01, 8, "launch", only_on="2201"),
    Parameter("launch.mixed_setup_us", 0.01, 10, "launch"),
    Parameter("launch.operator_setup_us", 0.01, 10, "launch"),
    Parameter("launch.code_fetch_per_core_us", 0.001, 0.5, "launch"),
    Parameter("launch.flushed_per_core_us", 0.0005, 0.3, "launch"),
    Parameter("launch.strided_fetch_factor", 0.1, 6, "launch"),
    Parameter("launch.cube_fetch_factor", 0.1, 6, "launch"),
    Parameter("runtime.startup_us", 0.5, 500, "launch"),
    Parameter("runtime.task_setup_us", 0.05, 20, "tasks"),
    Parameter("runtime.scheduler_cycles_per_task", 50, 20_000, "tasks"),
    Parameter("triton.base_us", 0.05, 10, "launch"),
    Parameter("triton.dispatch_ns", 5, 300, "blocks"),
    Parameter("triton.block_setup_ns", 10, 2000, "blocks"),
    Parameter("bandwidth.hbm_efficiency", 0.2, 1, by_memory=True),
    Parameter("bandwidth.hbm_write_cost", 0.8, 2, by_memory=True),
    Parameter("cache.read_crowding", 0.3, 10, by_memory=True),
    Parameter("cache.in_model_resident_share", 0.002, 1),
    Parameter("transfer.l0c_store.l2_cost", 0.2, 3, "cube", only_on="2201"),
    Parameter("transfer.picked_burst_bytes", 2, 384),
    Parameter("vector.emulation_factor", 1, 200, "vector"),
    Parameter("vector.row_cycles", 0.2, 50, "vector"),
    Parameter("transfer.cube_core_hbm_gb_s", 30, 280, "cube", only_on="2201"),
    Parameter("scalar.multiply_ns", 20, 600, "cube", only_on="2201"),
    Parameter("transfer.nd_to_nz_bytes_per_cycle", 48, 256, "cube"),
)
