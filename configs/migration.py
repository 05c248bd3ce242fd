"""Device files of earlier releases, in today's figures."""

from __future__ import annotations

from ascendsim.configs.figures import Figures

_RETIRED = ("launch.cold_code_factor", "launch.cold_code_factor_per_core", "launch.scale_setup_us")


def migrated(own: Figures, base: Figures) -> Figures:
    # `mask` stood in for the steps of causal attention, which are now those of the library.
    kept = {key: x for key, x in own.items() if not key.startswith("vector.instructions.mask.")}
    return _with_fetch_times(kept, base)


def _with_fetch_times(own: Figures, base: Figures) -> Figures:
    """The first files gave the fetch of cold code as a share of the launch, and not as a time."""
    known = {k: x for k, (x, _) in (base | own).items() if isinstance(x, int | float) and x >= 0}
    retired = own.keys() & known.keys() & set(_RETIRED)  # Any other value is refused as unknown.
    if not retired:
        return own
    share, share_per_core, scale_us = (known.get(key, 0) for key in _RETIRED)
    base_us, strided_us, reduction_us, cube_us, mixed_us = (
        known.get(f"launch.{name}_us", 0)
        for name in ("base", "strided_setup", "reduction_setup", "cube_setup", "mixed_setup")
    )
    new = {"mixed_setup_us": mixed_us + scale_us} if scale_us else {}
    if base_us and (share or share_per_core):
        new |= {
            "code_fetch_us": (share + share_per_core) * base_us,
            "code_fetch_per_core_us": share_per_core * base_us,
            "strided_fetch_factor": 1 + (strided_us + reduction_us) / base_us,
            "cube_fetch_factor": 1 + cube_us / base_us,
        }
    origin = own[min(retired)][1]
    kept = {key: figure for key, figure in own.items() if key not in retired}
    return kept | {f"launch.{name}": (value, origin) for name, value in new.items()}
