"""Ops whose result on a partly valid tensor is not simply that of the valid part."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

from ascendsim.ops.catalogue.lanes import PATTERNS
from ascendsim.ops.catalogue.reductions import axes_of
from ascendsim.ops.op import Call
from ascendsim.ops.tensors import Shape, View


def on_valid_part(call: Call, nominal: Shape) -> Call:
    """What PyPTO runs for `call`, whose first operand is the valid part of the shape `nominal`."""
    op, x = call.op, call.arguments[0]
    if not isinstance(x, View):
        return call
    if op.name in ("var", "rms_norm"):  # Their divisors are constants of the compiled kernel.
        assert op.expand is not None
        count = prod(nominal[axis] for axis in axes_of(call.keywords.get("dim", -1), len(nominal)))
        return replace(call, op=replace(op, expand=partial(op.expand, count=count)))
    if left_over := x.shape[-1] % _group(call):
        whole_groups = x.narrowed(len(x.shape) - 1, 0, x.shape[-1] - left_over)
        return replace(call, arguments=(whole_groups, *call.arguments[1:]))
    return call


def _group(call: Call) -> int:
    """How many neighbours give one element of the result."""
    if call.op.name == "gathermask":
        return PATTERNS[call.keywords["pattern_mode"]][0]
    if call.op.name == "unpack":
        return int(call.keywords["dstDataType"].size_bytes)
    return 2 if call.op.name == "deinterleave" and len(call.tensors) == 1 else 1
