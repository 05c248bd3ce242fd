"""How far a simulated time can be trusted."""

from __future__ import annotations

from ascendsim.configs.model import Device
from ascendsim.ops.options import Options
from ascendsim.simulator.records import Trust


def trust_of(time_us: float, family: str, device: Device, options: Options) -> Trust:
    if options.runtime == "pypto":
        return Trust("extrapolated: PyPTO's runtime is not calibrated against any chip")
    if any(origin.grade == "user" for origin in device.provenance.values()):
        return Trust("extrapolated: this device's figures were changed, and not measured")
    errors = device.accuracy.get(family)
    if errors is None:
        return Trust(f"extrapolated: no {family} op was measured on {device.product}")
    measured_here = device.name in errors.measured_on.split(", ")
    basis = f"8 in 10 of {errors.rows} {family} kernels, cross-validated on {errors.measured_on}"
    basis = basis if measured_here else f"extrapolated to this chip; {basis}"
    return Trust(basis, time_us * errors.low, time_us * errors.high)
