"""How far a simulated time can be trusted."""

from __future__ import annotations

from ascendsim.configs.model import Device
from ascendsim.ops.options import Options
from ascendsim.simulator.records import Trust


def trust_of(time_us: float, family: str, device: Device, options: Options) -> Trust:
    return Trust("extrapolated from the hardware's published figures")
