"""Products of matrices on the host, which give a cube its values."""

from __future__ import annotations

from functools import cache
from threading import Lock

import numpy as np
from threadpoolctl import ThreadpoolController

from ascendsim.ops.ir.program import Array

_THREADED_FROM_MACS = 1 << 27  # A few milliseconds of one core.
_LIMITING = Lock()  # The limit is the whole process's, so two callers must not undo each other's.
_pools = cache(ThreadpoolController)


def product_of(left: Array, right: Array) -> Array:
    """`left @ right`, on one thread where each matrix is small.

    BLAS's threads meet after every matrix. On a busy machine each meeting waits for the operating
    system, and a kernel's thousands of tiles then take 25 times as long as on one thread.
    """
    if left.shape[-2] * left.shape[-1] * right.shape[-1] >= _THREADED_FROM_MACS:
        return np.asarray(left @ right)
    with _LIMITING, _pools().limit(limits=1, user_api="blas"):
        return np.asarray(left @ right)
