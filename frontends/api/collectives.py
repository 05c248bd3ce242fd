"""A collective as a subject. It takes one die's operands, or a list of each, with one a die."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ascendsim.api.operands import tensor_of
from ascendsim.configs.errors import InputError, excerpt, need
from ascendsim.configs.model import Device
from ascendsim.ops.ir.binding import OPTION_NAMES, bind
from ascendsim.ops.ir.op import MeaninglessCallError, Op
from ascendsim.ops.ir.options import parse_options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.sites import Choices
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.tensors import Spec, spec
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.stacks.hccl.stack import collective_kernel

_OPTIONS = "cache", "strict", "force", "exact"


def _each_dies(name: str, given: Sequence[Any], may_differ: bool) -> list[Spec | Array]:
    """The rows that experts hold `may_differ` in number."""
    tensors = [x for x in map(tensor_of, given) if x is not None]
    need(
        0 < len(tensors) == len(given),
        f"{name} is a list with an array for each die, not {excerpt(given)}.",
    )
    first, *others = (spec(x.shape, x.dtype) for x in tensors)
    for die, other in enumerate(others, 1):
        need(
            (other.shape[may_differ:], other.dtype) == (first.shape[may_differ:], first.dtype),
            f"{name} is {first} on die 0 and {other} on die {die}. Give all the same.",
        )
    return tensors


class CollectiveCall(Subject):
    def __init__(self, op: Op, operands: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        keywords = dict(keywords)
        for name in keywords.keys() & {"tile", "cube_tile", *OPTION_NAMES} - set(_OPTIONS):
            raise InputError(f"{op.name} runs on the links as HCCL chooses. Leave {name} out.")
        self._options = parse_options({x: keywords.pop(x) for x in _OPTIONS if x in keywords})
        if len(op.operands) == 1 < len(operands):  # As the command line gives them.
            operands = [operands]
        need(len(operands) <= len(op.operands), f"{op.name} takes {', '.join(op.operands)}.")
        named = dict(zip(op.operands, operands, strict=False)) | keywords
        lists = {
            name: _each_dies(name, x, name == "rows")
            for name in op.operands
            if isinstance(x := named.get(name), list | tuple)
        }
        for name, tensors in lists.items():
            need(
                named.setdefault("dies", len(tensors)) == len(tensors),
                f"{name} has {len(tensors)} arrays for {excerpt(named['dies'])} dies. "
                "Give one each.",
            )
        for name in named.keys() & op.operands:
            tensor = lists[name][0] if name in lists else tensor_of(named[name])
            named[name] = named[name] if tensor is None else spec(tensor.shape, tensor.dtype)
        try:
            self._call = bind(op, (), named, ("device", "system", *_OPTIONS))[0]
        except MeaninglessCallError as error:
            raise InputError(str(error)) from None
        every = [x for tensors in lists.values() for x in tensors]
        has_values = len(lists) == len(op.operands) and not any(isinstance(x, Spec) for x in every)
        self._arrays = {str(n): np.asarray(x) for n, x in enumerate(every)} if has_values else None

    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        kernel = collective_kernel(self._call, device.system, self._options)
        return Trace.of(kernel, self._arrays if need is Need.VALUES else None)

    def searching(self, params: Any) -> Subject:
        raise InputError(
            "a collective has no tile to tune. Compare it with aiv=true, or on fewer dies."
        )
