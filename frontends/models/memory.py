"""What a step needs of a die's memory."""

from __future__ import annotations

from ascendsim.configs.model import Device
from ascendsim.models.subject import ModelStep
from ascendsim.ops.ir.subject import Need
from ascendsim.reports.summary.model import Memory
from ascendsim.simulator.schedule.lifetimes import peak_activation_bytes

SERVER_UTILISATION = 0.9  # vLLM's default gpu_memory_utilization.


def memory_of(subject: ModelStep, device: Device) -> Memory:
    held, trace = (
        subject.held(subject.precision.on(device)),
        subject.trace(device, None, Need.VERDICT),
    )
    runtime_bytes = min(device.memory.driver_bytes, device.memory.hbm_bytes // 2)
    margin_bytes = (device.memory.hbm_bytes - runtime_bytes) * (1 - SERVER_UTILISATION)
    return Memory(
        held.weight_bytes, held.cache_bytes, peak_activation_bytes(trace), runtime_bytes,
        round(margin_bytes) * trace.is_served + held.unused_page_bytes,
    )  # fmt: skip
