"""How much memory a trace's own tensors take at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ascendsim.ops.ir.trace import Storages, Stored, Trace


def peak_activation_bytes(trace: Trace) -> int:
    """Each tensor is held from the first launch that touches it to the last. Operands are held
    from the start, and results to the end. Weights and caches are not counted."""
    if trace.storages is None:
        return 0
    return peak_bytes([x.reads + x.writes for x in trace.launches], trace.storages)


def peak_bytes(touched: Sequence[Sequence[Stored | None]], storages: Storages) -> int:
    """`touched` has the tensors of each launch in turn."""
    first, last = dict.fromkeys(storages.inputs, 0), dict[int, int]()
    for place, tensors in enumerate(touched):
        for stored in filter(None, tensors):
            first.setdefault(stored.storage, place)
            last[stored.storage] = place
    end = len(touched)
    last |= dict.fromkeys(storages.inputs | storages.results, end)
    changes = np.zeros(end + 2)
    for storage in first.keys() - storages.weights:
        changes[first[storage]] += storages.size_bytes[storage]
        changes[last[storage] + 1] -= storages.size_bytes[storage]
    return int(changes.cumsum().max())
