"""From an op type of the vendor's library, with its operands, to a workload."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import Any

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library import (
    attention,
    convolution,
    elementwise,
    experts,
    indexing,
    matmuls,
    moves,
    norms,
    optimisers,
    reductions,
)
from ascendsim.simulator.measured.library.request import Request, Rule, need
from ascendsim.simulator.measured.workload import Workload

_FAMILIES = (
    elementwise, reductions, norms, matmuls, attention, convolution, moves, indexing, experts,
    optimisers,
)  # fmt: skip
_TAKE_NZ = frozenset(matmuls.RULES.values())


def type_key(kernel_type: str) -> str:
    """Without case, underscores or a version."""
    return re.sub(r"v\d+d?$", "", re.sub(r"[^a-z0-9]", "", kernel_type.lower()))


@cache
def _table() -> dict[str, Rule]:
    return {
        type_key(name): rule
        for family in _FAMILIES
        for names, rule in family.RULES.items()
        for name in names.split()
    }


def rule_of(kernel_type: str) -> Rule:
    key = type_key(kernel_type)
    # A final D marks a variant that takes its axes as attributes.
    for name in (key, key.removesuffix("d"), key.removeprefix("inplace")):
        if name in _table():
            return _table()[name]
    raise InputError(f"{excerpt(kernel_type)} is not modelled")


def workload_of(
    type: str,
    inputs: Sequence[Spec | None],
    outputs: Sequence[Spec],
    attributes: Mapping[str, Any] = MappingProxyType({}),
) -> Workload:
    """Specs have logical shapes, and a scalar is None or has no axis. `attributes` override what
    would be inferred from the shapes or assumed; the result lists its assumptions."""
    rule = rule_of(type)
    if rule not in _TAKE_NZ:  # To the vector cores, fractals are only another order of elements.
        inputs = [x and Spec(x.shape, x.dtype) for x in inputs]
    try:
        empty = next((x for x in (*inputs[:1], *outputs[:1]) if x and not x.elements), None)
        need(empty is None, f"the tensor {empty} is empty")
        inputs = [x if x and x.elements else None for x in inputs]
        return rule(Request(inputs, [x for x in outputs if x.elements], attributes))
    except InputError as error:
        raise InputError(f"{type}: {error}") from None
