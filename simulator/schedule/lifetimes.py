"""How much memory a trace's own tensors take at once."""

from __future__ import annotations

import numpy as np

from ascendsim.ops.ir.trace import Trace


def peak_activation_bytes(trace: Trace) -> int:
    """Each tensor is held from the first launch that touches it to the last. Operands are held
    from the start, and results to the end. Weights and caches are not counted."""
    if (storages := trace.storages) is None:
        return 0
    first, last = dict.fromkeys(storages.inputs, 0), dict[int, int]()
    for place, launch in enumerate(trace.launches):
        for stored in filter(None, launch.reads + launch.writes):
            first.setdefault(stored.storage, place)
            last[stored.storage] = place
    end = len(trace.launches)
    last |= dict.fromkeys(storages.inputs | storages.results, end)
    changes = np.zeros(end + 2)
    for storage in first.keys() - storages.weights:
        changes[first[storage]] += storages.size_bytes[storage]
        changes[last[storage] + 1] -= storages.size_bytes[storage]
    return int(changes.cumsum().max())
