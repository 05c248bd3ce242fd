"""The kernel that the vendor's library launches for a workload inside a model."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace
from functools import lru_cache

from ascendsim.configs.model import Device
from ascendsim.configs.system import System
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.trace import Kernel
from ascendsim.simulator.measured.workload import Workload

_KERNELS_KEPT = 4096


@dataclass(frozen=True)
class Die:
    """Equal for products that differ only in name, as A2 and A3 do."""

    figures: str
    roomy: Device = field(compare=False)  # What does not fit HBM is timed as if it did.

    @staticmethod
    def of(device: Device) -> Die:
        figures = device.model_dump_json(exclude={"name", "product", "provenance", "accuracy"})
        memory = device.memory.model_copy(update={"hbm_bytes": sys.maxsize})
        return Die(figures, device.model_copy(update={"memory": memory}))


def library_kernel(workload: Workload, die: Die, cache: str = "in-model") -> Kernel:
    """Equal calls get one kernel, which is lowered once, and timed once in each state of L2."""
    if find_op(workload.op).collective:
        return _on_links(workload, die.roomy.system)
    return _on_cores(workload, die, cache)


@lru_cache(_KERNELS_KEPT)
def _on_cores(workload: Workload, die: Die, cache: str) -> Kernel:
    return replace(workload, options=Options(cache=cache, force=True)).kernel(die.roomy)


@lru_cache(_KERNELS_KEPT)
def _on_links(workload: Workload, system: System) -> Kernel:
    return replace(workload, options=Options(cache="in-model", force=True)).on_links(system)
