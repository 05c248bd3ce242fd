"""Optimiser steps, and the foreach kernels, which apply one op to lists of tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ascendsim.configs.errors import InputError, need
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.elementwise import copied, mapped
from ascendsim.simulator.measured.library.request import Request, Rule, Rules, shaped
from ascendsim.simulator.measured.workload import Workload

FOREACH_UNARY = """
    abs acos asin atan ceil cos cosh erf erfc exp expm1 floor log log10 log1p log2 neg reciprocal
    round sigmoid sign sin sinh sqrt tan tanh trunc
""".split()


def _adamw(request: Request) -> Workload:
    """The weights and both moments come first. The gradient follows, among scalars."""
    state = [shaped(x, -1) for x in request.alike(3)]
    later = [x for x in request.inputs[3:] if x and x.dtype.kind == "f"]
    gradients = [x for x in later if x.elements == state[0].elements]
    need(gradients, "it has no gradient of the weights' size")
    return request.call("adamw", *state, shaped(gradients[0], -1))


def _fused_adamw(request: Request) -> Workload:
    """Its lists are the weights, their gradients and both moments."""
    weights, gradient, m, v = request.alike(4)
    return request.call("adamw", weights, m, v, gradient)


def _momentum(request: Request) -> Workload:
    """The weights come first. Their gradient and its running sum follow, among scalars."""
    weights = shaped(request.input(0), -1)
    others = [x for x in request.inputs[1:] if x and x.elements == weights.elements]
    need(len(others) > 1, "it has no gradient and momentum of the weights' size")
    return request.call("momentum_step", weights, *(shaped(x, -1) for x in others[:2]))


def _add_combined(combine: str, request: Request) -> Workload:
    return request.call("add_combined", *request.broadcasting(3), combine=combine)


def _lerp(request: Request) -> Workload:
    return request.call("lerp", *request.broadcasting(3 if request.optional(2) else 2))


def _zero(request: Request) -> Workload:
    return request.call("zeros", size=request.output.shape, dtype=request.output.dtype)


def _norm(request: Request) -> Workload:
    return request.call("vector_norm", request.input(0))


def _foreach(rule: Rule, lists: int, request: Request) -> Workload:
    """The cores share each list out as if it were one long tensor. Scalars follow the lists."""
    given = [x for x in request.inputs if x]
    if request.outputs and len(given) == lists * len(request.outputs) + 1:
        given.pop()  # The scalars, as one tensor.
    for length in range(len(given) // lists, 0, -1):
        shapes = [x.shape for x in given[: lists * length]]
        if shapes == shapes[:length] * lists and (length == 1 or lists > 1 or shapes[-1]):
            elements = sum(x.elements for x in given[:length])
            joined = [Spec((elements,), given[n * length].dtype) for n in range(lists)]
            result = Spec((elements,), (request.outputs or joined)[0].dtype)
            return rule(replace(request, inputs=joined, outputs=[result]))
    raise InputError(f"its inputs are not {lists} lists of equal shapes")


_ADDCMUL, _ADDCDIV = partial(_add_combined, "mul"), partial(_add_combined, "div")
RULES: Rules = {
    "ApplyAdamW ApplyAdam": _adamw,
    "FusedAdamw": partial(_foreach, _fused_adamw, 4),
    "ApplyMomentum ApplyKerasMomentum SGD": _momentum,
    "Addcmul": _ADDCMUL,
    "Addcdiv": _ADDCDIV,
    "Lerp": _lerp,
    "ForeachAddcmulScalar ForeachAddcmulScalarList ForeachAddcmulList": partial(
        _foreach, _ADDCMUL, 3
    ),
    "ForeachAddcdivScalar ForeachAddcdivScalarList ForeachAddcdivList": partial(
        _foreach, _ADDCDIV, 3
    ),
    "ForeachLerpScalar": partial(_foreach, _lerp, 2),
    "ForeachNorm": partial(_foreach, _norm, 1),
    "ForeachCopy": partial(_foreach, copied, 1),
    "ForeachLerpList": partial(_foreach, _lerp, 3),
    "ForeachZero": partial(_foreach, _zero, 1),
    "ForeachNonFiniteCheckAndUnscale": partial(_foreach, partial(mapped, "mul"), 1),
    **{f"Foreach{name}": partial(_foreach, partial(mapped, name), 1) for name in FOREACH_UNARY},
    **{
        f"Foreach{name}{other}": partial(_foreach, partial(mapped, name), 1 + (other == "List"))
        for name in "add sub mul div pow maximum minimum".split()
        for other in ("Scalar", "ScalarList", "List")
    },
}
