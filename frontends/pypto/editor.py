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
from ascendsim.pypto.sites import MERGES, UNCACHED, UNROLL

_MERGE_COUNTS = (2, 4, 8, 16, 1)
_MERGED_UNIT = dict(zip(MERGES, ("cube", "cube", "vector"), strict=True))
_UNROLLS = ((2, 1), (4, 1), (4, 2, 1), (8, 1), (1,))
_SAMPLES: dict[str, Any] = {UNROLL: (2, 1), UNCACHED: True} | dict.fromkeys(MERGES, 2)
_WORTH_BYPASSING_BYTES = 256 << 10


class PyptoEditor(Editor):
    kinds = (VEC_TILE, CUBE_TILE, UNROLL, UNCACHED, CONSTANT, *MERGES)

    def may_change(self, site: Site, values: set[Any], kernels: Collection[Kernel]) -> bool:
        """Its source must have a form that a patch can rewrite, if it has a source at all."""
        if site.kind == CONSTANT:
            return not self.hindrance(site, kernels)
        users = (kernel for kernel in kernels if site in kernel.sites)
        if site.kind == UNCACHED and not all(_only_reads(kernel, site) for kernel in users):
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
        return [*found, [dict.fromkeys(uncached, True), *each]]

    def text(self, site: Site, value: Any) -> str:
        return patches.value_text(site, value)

    def patch(self, changes: Mapping[Site, Any], own: SiteValues) -> dict[str, str]:
        return patches.patch_of(changes, own)


def _only_reads(kernel: Kernel, site: Site) -> bool:
    """And whether the argument is large enough to matter."""
    names, dataflow = [x.argument for x in kernel.sites if x.kind == UNCACHED], kernel.dataflow
    if dataflow is None or len(names) != dataflow.arguments:  # One array may be passed twice.
        return False
    storage = names.index(site.argument)
    large = dataflow.storage_bytes[storage] >= _WORTH_BYPASSING_BYTES
    return bool(large) and storage not in dataflow.written_arguments()
