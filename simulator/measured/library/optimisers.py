"""Optimiser steps, and the foreach kernels, which apply one op to lists of tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.elementwise import mapped
from ascendsim.simulator.measured.library.request import Request, Rule, Rules, need, shaped
from ascendsim.simulator.measured.workload import Workload


def _adamw(request: Request) -> Workload:
    """The weights and both moments come first. The gradient follows, among scalars."""
    state = [shaped(request.input(place), -1) for place in range(3)]
    later = [x for x in request.inputs[3:] if x and x.dtype.kind == "f"]
    gradients = [x for x in later if x.elements == state[0].elements]
    need(gradients, "it has no gradient of the weights' size")
    return request.call("adamw", *state, shaped(gradients[0], -1))


def _add_combined(op: str, request: Request) -> Workload:
    return request.call("add_combined", *(request.input(place) for place in range(3)), op=op)


def _lerp(request: Request) -> Workload:
    return request.call("lerp", request.input(0), request.input(1))


def _norm(request: Request) -> Workload:
    return request.call("vector_norm", request.input(0))


def _foreach(rule: Rule, lists: int, request: Request) -> Workload:
    """The cores share each list out as if it were one long tensor. Scalars follow the lists."""
    given = [x for x in request.inputs if x]
    for length in range(len(given) // lists, 0, -1):
        shapes = [x.shape for x in given[: lists * length]]
        if shapes == shapes[:length] * lists and (length == 1 or lists > 1 or shapes[-1]):
            elements = sum(x.elements for x in given[:length])
            joined = [Spec((elements,), given[n * length].dtype) for n in range(lists)]
            return rule(replace(request, inputs=joined, outputs=joined[:1]))
    raise InputError(f"its inputs are not {lists} lists of equal shapes")


_ADDCMUL, _ADDCDIV = partial(_add_combined, "mul"), partial(_add_combined, "div")
RULES: Rules = {
    "ApplyAdamW ApplyAdam": _adamw,
    "Addcmul": _ADDCMUL,
    "Addcdiv": _ADDCDIV,
    "Lerp": _lerp,
    "ForeachAddcmulScalar ForeachAddcmulScalarList": partial(_foreach, _ADDCMUL, 3),
    "ForeachAddcdivScalar ForeachAddcdivScalarList": partial(_foreach, _ADDCDIV, 3),
    "ForeachLerpScalar": partial(_foreach, _lerp, 2),
    "ForeachNorm": partial(_foreach, _norm, 1),
    "ForeachCopy": partial(_foreach, partial(mapped, "clone"), 1),
    **{
        f"Foreach{name}": partial(_foreach, partial(mapped, name), 1)
        for name in "abs exp log neg reciprocal sigmoid sqrt".split()
    },
    **{
        f"Foreach{name}{other}": partial(_foreach, partial(mapped, name), 1 + (other == "List"))
        for name in "add sub mul div pow maximum minimum".split()
        for other in ("Scalar", "ScalarList", "List")
    },
}
