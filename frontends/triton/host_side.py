"""What host code asks of Triton beside its decorators: the driver, and `triton.testing`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

from ascendsim.api.profiles import consulted_device, profile


class GPUTarget(NamedTuple):
    backend: str
    arch: str
    warp_size: int


def _properties(device: Any = 0) -> dict[str, int]:
    chip = consulted_device()
    return {"max_shared_mem": 1, "num_aicore": chip.cube_cores, "num_vectorcore": chip.vector_cores}


active = SimpleNamespace(
    utils=SimpleNamespace(
        get_device_properties=_properties,
        get_arch=lambda: f"Ascend{consulted_device().name}",
        get_aicore_num=lambda: consulted_device().cube_cores,
        get_aivector_core_num=lambda: consulted_device().vector_cores,
    ),
    get_current_target=lambda: GPUTarget("npu", f"Ascend{consulted_device().name}", 0),
    get_current_device=lambda: 0,
    get_current_stream=lambda device=0: 0,
    get_active_torch_device=lambda: "npu",
)


def do_bench(
    fn: Callable[[], object], *counts: Any, quantiles: Sequence[float] | None = None, **more: Any
) -> Any:
    """In milliseconds: the simulated time of the kernels that one call launches."""
    with profile() as opened:
        fn()
    consulted_device()
    time_ms = opened.time_us / 1e3
    return time_ms if quantiles is None or len(quantiles) == 1 else [time_ms] * len(quantiles)


def libentry() -> Callable[[Any], Any]:
    """On the chip it only spares the host some work at each launch."""
    return lambda kernel: kernel


def without_effect(*arguments: Any, **keywords: Any) -> AbstractContextManager[None]:
    return nullcontext()
