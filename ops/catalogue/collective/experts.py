"""The fused kernels that take tokens to experts on other dies, and bring the results back.

Each die has an equal run of the experts. It holds their rows by expert, then by the die that sent
them, then by token. On specs, every die gets as many rows as it sends.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ascendsim.configs.errors import need
from ascendsim.ops.catalogue.collective.declaring import collective
from ascendsim.ops.ir.exchange import Collective, Summing
from ascendsim.ops.ir.op import Call, Keyword, MeaninglessCallError
from ascendsim.ops.ir.options import parse_count
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec

Given = Sequence[Sequence[Array]]


def _checked(call: Call) -> tuple[Spec, Spec]:
    (rows, chosen, *weights), name = call.tensors, call.op.name
    experts, dies = call.keywords["experts"], call.keywords["dies"]
    if len(rows.shape) != 2 or len(chosen.shape) != 2 or chosen.dtype.kind != "i":
        message = f"{name} takes rows [N, hidden], and whole numbers [tokens, k] as chosen."
        raise MeaninglessCallError("shape", f"{message} These are {rows} and {chosen}.")
    if any(x.shape != chosen.shape for x in weights):
        raise MeaninglessCallError(
            "shape", f"Give the weights the shape of chosen, {chosen.shape}."
        )
    if experts % dies:
        message = f"{dies:,} dies cannot share {experts:,} experts equally. Take a divisor."
        raise MeaninglessCallError("attr", message)
    return rows, chosen


def _dispatched(call: Call) -> Spec:
    x, chosen = _checked(call)
    if x.shape[0] != chosen.shape[0]:
        raise MeaninglessCallError("shape", f"Give chosen a row for each of {x.shape[0]:,} tokens.")
    return Spec((chosen.elements, x.shape[1]), x.dtype)


def _combined(call: Call) -> Spec:
    rows, chosen = _checked(call)
    return Spec((chosen.shape[0], rows.shape[1]), rows.dtype)


def _by_expert(chosen: Sequence[Array], experts: int) -> tuple[Array, Array]:
    """All dies' choices in the order of their experts, and how many of them each die gets."""
    every = np.concatenate(chosen).ravel()
    need(((every >= 0) & (every < experts)).all(), f"chosen must be from 0 to {experts - 1:,}.")
    counts = np.bincount(every // (experts // len(chosen)), minlength=len(chosen))
    return np.argsort(every, kind="stable"), counts


def _dispatch(summed: Summing, given: Given, keywords: Mapping[str, Any]) -> list[Array]:
    order, counts = _by_expert(given[1], keywords["experts"])
    rows = np.concatenate(given[0])[order // given[1][0].shape[1]]
    return np.split(rows, counts.cumsum()[:-1])


def _combine(summed: Summing, given: Given, keywords: Mapping[str, Any]) -> list[Array]:
    rows, chosen, weights = given
    order, counts = _by_expert(chosen, keywords["experts"])
    held = [len(x) for x in rows]
    need(held == counts.tolist(), f"by chosen the dies hold {counts.tolist()} rows, not {held}.")
    back = np.concatenate(rows)[np.argsort(order)].astype(np.float32)
    factors = np.concatenate(weights).astype(np.float32)
    weighted = back.reshape(*factors.shape, -1) * factors[..., None]
    totals = np.add.accumulate(weighted, axis=1)[:, -1].astype(rows[0].dtype)
    return np.split(totals, np.cumsum([len(x) for x in chosen])[:-1])


_EXPERTS = Keyword(None, parse_count, required=True)
collective(
    "moe_dispatch",
    ("x", "chosen"),
    _dispatched,
    Collective(("route",), _dispatch),
    experts=_EXPERTS,
)
collective(
    "moe_combine",
    ("rows", "chosen", "weights"),
    _combined,
    Collective(("route",), _combine),
    experts=_EXPERTS,
)
