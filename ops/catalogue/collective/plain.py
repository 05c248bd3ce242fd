"""The collectives of torch.distributed. Each takes one die's input, and cuts its first axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ascendsim.ops.catalogue.collective.declaring import collective
from ascendsim.ops.ir.exchange import Collective, Summing
from ascendsim.ops.ir.op import Call, Keyword, MeaninglessCallError
from ascendsim.ops.ir.options import parse_count
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec

Given = Sequence[Sequence[Array]]


def _same(call: Call) -> Spec:
    return Spec(call.tensors[0].shape, call.dtype)


def _gathered(call: Call) -> Spec:
    first, *rest = call.tensors[0].shape or (1,)
    return Spec((first * call.keywords["dies"], *rest), call.dtype)


def _share(call: Call) -> Spec:
    (first, *rest), dies = call.tensors[0].shape or (1,), call.keywords["dies"]
    if first % dies:
        raise MeaninglessCallError(
            "shape", f"{call.op.name} cuts the first axis into a share for each of {dies:,} dies, "
            f"and it is {first:,}. Pad it to {first + -first % dies:,}.",
        )  # fmt: skip
    return Spec((first // dies, *rest), call.dtype)


def _exchanged(call: Call) -> Spec:
    _share(call)
    return _same(call)


def _reduce_scatter(summed: Summing, given: Given, keywords: Any) -> list[Array]:
    shares = [np.array_split(np.atleast_1d(x), len(given[0])) for x in given[0]]
    return [summed(parts, owner) for owner, parts in enumerate(zip(*shares, strict=True))]


def _all_gather(summed: Summing, given: Given, keywords: Any) -> list[Array]:
    return [np.concatenate([np.atleast_1d(x) for x in given[0]]) for _ in given[0]]


def _all_reduce(summed: Summing, given: Given, keywords: Any) -> list[Array]:
    shares = _reduce_scatter(summed, [[x.ravel() for x in given[0]]], keywords)
    return [x.reshape(given[0][0].shape) for x in _all_gather(summed, [shares], keywords)]


def _all_to_all(summed: Summing, given: Given, keywords: Any) -> list[Array]:
    shares = [np.split(np.atleast_1d(x), len(given[0])) for x in given[0]]
    return [np.concatenate(parts) for parts in zip(*shares, strict=True)]


def _from_the_first(summed: Summing, given: Given, keywords: Any) -> list[Array]:
    return [given[0][0].copy() for _ in given[0]]


def _two(name: str, given: Any) -> int:
    if parse_count(name, given) != 2:
        raise MeaninglessCallError("attr", "A send joins 2 dies. Give their distance as stride.")
    return 2


_INPUT = ("input",)
collective("all_reduce", _INPUT, _same, Collective(("scatter", "gather"), _all_reduce, sums=True))
collective("reduce_scatter", _INPUT, _share, Collective(("scatter",), _reduce_scatter, sums=True))
collective("all_gather", _INPUT, _gathered, Collective(("gather",), _all_gather))
collective("all_to_all", _INPUT, _exchanged, Collective(("exchange",), _all_to_all))
collective("broadcast", _INPUT, _same, Collective(("scatter", "gather"), _from_the_first))
for _name in ("send", "receive"):
    collective(_name, _INPUT, _same, Collective(("send",), _from_the_first), dies=Keyword(2, _two))
