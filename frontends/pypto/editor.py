"""Which of a PyPTO kernel's sites a tuner may change, and to what."""

from __future__ import annotations

import linecache
from collections.abc import Collection, Mapping
from typing import Any

from ascendsim.api.constants import use_elsewhere, use_outside
from ascendsim.ops.ir.sites import CONSTANT, CUBE_TILE, VEC_TILE, Move, Site, SiteValues
from ascendsim.ops.ir.subject import Editor
from ascendsim.ops.ir.trace import Kernel
from ascendsim.pypto import patches
from ascendsim.pypto.sites import MERGES, STITCHED, UNCACHED, UNROLL

_MERGE_COUNTS = (2, 4, 8, 16, 1)
_MERGED_UNIT = dict(zip(MERGES, ("cube", "cube", "vector"), strict=True))
_UNROLLS = ((2, 1), (4, 1), (4, 2, 1), (8, 1), (1,))
_SAMPLES: dict[str, Any] = {UNROLL: (2, 1), UNCACHED: True} | dict.fromkeys((*MERGES, STITCHED), 2)
_WORTH_BYPASSING_BYTES = 256 << 10
# Only one doubling of the runtime's batch is tried, since its workspace grows with it.
_USUALLY_STITCHED, _MORE_STITCHED = 128, 256
# For each further iteration of the first batch: in PyPTO's performance guide, 384 more delay the
# start by 204 us.
_LATER_START_US = 204 / 384


class PyptoEditor(Editor):
    kinds = (VEC_TILE, CUBE_TILE, UNROLL, UNCACHED, CONSTANT, STITCHED, *MERGES)

    def may_change(self, site: Site, values: set[Any], kernels: Collection[Kernel]) -> bool:
        """Its source must have a form that a patch can rewrite, if it has a source at all."""
        if site.kind == CONSTANT:
            return not self.hindrance(site, kernels)
        users = (kernel for kernel in kernels if site in kernel.sites)
        if site.kind == UNCACHED and not all(_only_reads(kernel, site) for kernel in users):
            return False
        if site.kind == STITCHED and not any(map(_has_many_batches, users)):
            return False
        if not linecache.getlines(site.line.file):
            return True
        if site.kind == UNROLL and not patches.is_innermost_loop(site):
            return False
        return patches.can_rewrite(site, _SAMPLES.get(site.kind, next(iter(values))), values)

    def hindrance(self, site: Site, kernels: Collection[Kernel]) -> str:
        return (
            use_elsewhere(site.detail, (x.name for x in kernels)) if site.kind == CONSTANT else ""
        )

    def caveat_on(self, changes: Mapping[Site, Any]) -> str:
        uses = (use_outside(x.detail) for x in changes if x.kind == CONSTANT)
        return " ".join(filter(None, [super().caveat_on(changes), *uses]))

    def surcharge_us(self, kernel: Kernel) -> float:
        chosen = (x for key, x in (kernel.choices or {}).items() if key.endswith(STITCHED))
        stitched = kernel.dataflow.dispatch.stitched if kernel.dataflow else None
        return (_MORE_STITCHED - _USUALLY_STITCHED) * _LATER_START_US * (stitched in chosen)

    def moves(self, sites: SiteValues, units: Collection[str]) -> list[list[Move]]:
        found: list[list[Move]] = []
        for site in sites:
            if _MERGED_UNIT.get(site.kind) in units:
                found.append([{site.key: count} for count in _MERGE_COUNTS])
            elif site.kind == UNROLL:
                # It comes first, since only tasks of one body can be merged.
                found.insert(0, [{site.key: factors} for factors in _UNROLLS])
        uncached = [site.key for site in sites if site.kind == UNCACHED]
        each = ({key: x} for key in uncached for x in (True, False))
        stitching = [[{site.key: _MORE_STITCHED}] for site in sites if site.kind == STITCHED]
        return [*found, *stitching, [dict.fromkeys(uncached, True), *each]]

    def text(self, site: Site, value: Any) -> str:
        return patches.value_text(site, value)

    def patch(self, changes: Mapping[Site, Any], own: SiteValues) -> dict[str, str]:
        return patches.patch_of(changes, own)


def _has_many_batches(kernel: Kernel) -> bool:
    return bool(kernel.dataflow and kernel.dataflow.instances > 2 * _MORE_STITCHED)


def _only_reads(kernel: Kernel, site: Site) -> bool:
    """And whether the argument is large enough to matter."""
    names, dataflow = [x.argument for x in kernel.sites if x.kind == UNCACHED], kernel.dataflow
    if dataflow is None or len(names) != dataflow.arguments:  # One array may be passed twice.
        return False
    storage = names.index(site.argument)
    large = dataflow.storage_bytes[storage] >= _WORTH_BYPASSING_BYTES
    return bool(large) and storage not in dataflow.written_arguments()
