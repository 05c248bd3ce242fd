"""From an op type of the vendor's library, with its operands, to a workload."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import Any

from ascendsim.configs.errors import InputError, excerpt, need
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library import (
    attention,
    convolution,
    elementwise,
    experts,
    grouped,
    hybrids,
    indexing,
    matmuls,
    moves,
    norms,
    optimisers,
    quantisers,
    reductions,
    resizes,
    sparse,
)
from ascendsim.simulator.measured.library.request import Request, Rule
from ascendsim.simulator.measured.workload import Input, Workload

_FAMILIES = (
    elementwise, reductions, norms, quantisers, matmuls, grouped, attention, convolution, resizes,
    moves, indexing, experts, optimisers, hybrids, sparse,
)  # fmt: skip
_TAKE_NZ = frozenset([*matmuls.RULES.values(), *grouped.RULES.values()])
# These read the second axis as channels.
TAKE_IMAGES = frozenset(
    [*convolution.RULES.values(), *resizes.RULES.values(), *norms.BY_CHANNEL.values()]
)


def _key(kernel_type: str) -> str:
    return re.sub(r"[^a-z0-9]", "", kernel_type.lower())


@cache
def rules() -> dict[str, Rule]:
    """By op type, without case or underscores."""
    return {
        _key(name): rule
        for family in _FAMILIES
        for names, rule in family.RULES.items()
        for name in names.split()
    }


def type_key(kernel_type: str) -> str:
    """Its entry in `rules`, if it has one. A version needs its own only if its inputs differ."""
    exact = _key(kernel_type)
    key = re.sub(r"v\d+d?$", "", exact)
    # A final D marks a variant that takes its axes as attributes.
    variants = key.removesuffix("d"), key.removeprefix("inplace"), key.removesuffix("inplace")
    return next((name for name in (exact, key, *variants) if name in rules()), key)


def rule_of(kernel_type: str) -> Rule:
    key = type_key(kernel_type)
    need(key in rules(), f"{excerpt(kernel_type)} is not modelled")
    return rules()[key]


def workload_of(
    type: str,
    inputs: Sequence[Spec | None],
    outputs: Sequence[Spec],
    attributes: Mapping[str, Any] = MappingProxyType({}),
) -> Workload:
    """Specs have logical shapes, and a scalar is None or has no axis. `attributes` replace what
    would be assumed; the result lists its assumptions."""
    rule = rule_of(type)
    if rule not in _TAKE_NZ:  # To the vector cores, fractals are only another order of elements.
        inputs = [x and replace(x, format="ND") for x in inputs]
    try:
        empty = next((x for x in (*inputs[:1], *outputs[:1]) if x and not x.elements), None)
        need(empty is None, f"the tensor {empty} is empty")
        inputs = [
            Input(x.shape, x.dtype, x.format, place) if x and x.elements else None
            for place, x in enumerate(inputs)
        ]
        return rule(Request(inputs, [x for x in outputs if x.elements], attributes))
    except InputError as error:
        raise InputError(f"{type}: {error}") from None
