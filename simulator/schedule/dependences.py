"""Which waves must wait for which, from the boxes that they touch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ascendsim.ops.ir.cells import Touch, history
from ascendsim.ops.ir.program import Array


def dependences(touches: Sequence[Touch], families: Array) -> Array:
    """Rows of (earlier, later) in the touches' `when`, some of them repeated."""
    if not any(touch.writes for touch in touches):
        return np.zeros((0, 2), np.int64)
    past = history(touches, families)
    writer, overwriter = past.last_before(past.writes), past.first_after(past.writes)
    after_write = writer >= 0
    before_write = (overwriter >= 0) & ~past.writes
    earlier = np.concatenate([past.when[writer[after_write]], past.when[before_write]])
    later = np.concatenate([past.when[after_write], past.when[overwriter[before_write]]])
    return np.column_stack([earlier, later]).compress(earlier != later, 0)


def distinct_pairs(pairs: Array) -> Array:
    packed = np.unique(pairs[:, 0].astype(np.int64) << 32 | pairs[:, 1])
    return np.stack([packed >> 32, packed & 0xFFFFFFFF], 1)
