"""The one way from Paddle's calls to the simulator. PyPTO's rules do not bind them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ascendsim.api.arrays import ArrayCall, has_values, spec_of, without_values
from ascendsim.api.path import result_or_raise
from ascendsim.api.profiles import current_profile, record
from ascendsim.api.subjects import OpCall
from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.subject import Need
from ascendsim.ops.ir.tensors import MAX_RANK, Scalar, Shape, Spec, pad_rank
from ascendsim.reports.results.result import RuleError
from ascendsim.simulator.search.search import with_tile


def launch(
    op: str, shape: Shape, dtype: DType, /, *operands: Array | Scalar, **keywords: Any
) -> Array:
    """Simulates `op`, whose result has `shape` and `dtype`, unless that result is empty."""
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    context = current_profile()
    options = context.options | {"force": True, "strict": False}
    first = [(x.shape, x.dtype) for x in operands if isinstance(x, np.ndarray)][:1]
    if op == "matmul" or first != [(shape, dtype.numpy)]:
        options["inplace"] = False  # A profile's `inplace` is for the calls that can be.
    if any(np.ndim(x) > MAX_RANK for x in operands):
        operands = tuple(_folded(x, shape) if isinstance(x, np.ndarray) else x for x in operands)
    # Paddle's values keep subnormals, which the 950's bare instructions would flush.
    vector = context.device.vector.model_copy(update={"intrinsic_subnormals": "kept"})
    device = context.device.model_copy(update={"vector": vector})
    valued = all(has_values(x) for x in operands if isinstance(x, np.ndarray))
    try:
        given = operands if valued else tuple(map(spec_of, operands))
        trace = OpCall(op, given, options | keywords).trace(device, None, Need.VALUES)
        result = result_or_raise(trace := trace.with_kernels(with_tile), device)
    except RuleError as error:
        # Paddle's own checks have passed, so what is left is the size of the device.
        findings = error.verdict.findings
        sizes = [finding.message for finding in findings if finding.code == "size"]
        cause = sizes[0] if sizes else "Its on-chip memory is too small. Choose another device."
        raise InputError(f"{context.device.name} cannot run this call. {cause}") from None
    output = without_values(Spec(shape, dtype)) if result.output is None else result.output
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    record(result, ArrayCall(trace.launches[0].kernel, arrays, output))
    return output.reshape(shape)


def _folded(x: Array, shape: Shape) -> Array:
    """Paddle allows one axis more than the simulator, so the first two of `shape` become one."""
    x = x.reshape(pad_rank(x.shape, MAX_RANK + 1))
    if x.shape[:2] != (1, 1):
        x = np.broadcast_to(x, shape[:2] + x.shape[2:])
    return x.reshape(-1, *x.shape[2:])


def full(shape: Shape, value: Scalar, dtype: DType) -> Array:
    size = shape if len(shape) <= MAX_RANK else (shape[0] * shape[1], *shape[2:])
    return launch("full", shape, dtype, size=size, fill_value=value, dtype=dtype)
