"""What a step needs of a die's memory."""

from __future__ import annotations

from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.reports.summary.model import Layout, Memory

SERVER_UTILISATION = 0.9  # vLLM's default gpu_memory_utilization.


class OnDie(NamedTuple):
    """In bytes, what the model itself keeps on one die."""

    weights: int
    cache: int
    activations: int  # At their peak.
    unused_pages: int = 0
    gradients: int = 0
    optimiser: int = 0
    dispatch_buffer: int = 0  # That the experts' fused dispatch needs of the library.


def _runtime_bytes(device: Device) -> int:
    return min(device.memory.driver_bytes, device.memory.hbm_bytes // 2)


def usable_bytes(device: Device, is_served: bool) -> int:
    left_bytes = device.memory.hbm_bytes - _runtime_bytes(device)
    return round(left_bytes * SERVER_UTILISATION) if is_served else left_bytes


def memory_of(held: OnDie, device: Device, layout: Layout, is_served: bool) -> Memory:
    margin_bytes = usable_bytes(device, False) - usable_bytes(device, is_served)
    groups = sum(n > 1 for n in (layout.tp, layout.dp, layout.pp, layout.ep))
    each_bytes = device.system.hccl.buffer_bytes
    return Memory(
        held.weights, held.cache, held.activations, _runtime_bytes(device), margin_bytes,
        held.unused_pages, held.gradients, held.optimiser,
        groups * each_bytes + max(0, held.dispatch_buffer - each_bytes),
    )  # fmt: skip


def lasting_bytes(memory: Memory) -> int:
    """What the model keeps from step to step."""
    return memory.total_bytes - memory.runtime_bytes - memory.server_bytes - memory.activation_bytes
