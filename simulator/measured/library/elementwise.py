"""Elementwise kernels, their gradients, and those that make a tensor."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

import ascendsim.ops.catalogue  # noqa: F401  Declares the ops.
from ascendsim.ops.catalogue.fused.composites import ADD_N_TERMS
from ascendsim.ops.ir.op import REGISTRY, Argument
from ascendsim.ops.ir.tensors import Spec, broadcast
from ascendsim.simulator.measured.library.promotion import promoted_call
from ascendsim.simulator.measured.library.request import (
    Request,
    Rules,
    changed_axis,
    need,
    shaped,
)
from ascendsim.simulator.measured.workload import Workload

# The library's names for our ops.
_ALIASES = {
    "add": "Adds AssignAdd BiasAdd", "mul": "Muls", "sub": "Subs Rsub", "div": "RealDiv Divs",
    "pow": "Pows Power", "silu": "Swish FastGelu", "lrelu": "LeakyRelu", "eq": "Equal",
    "ne": "NotEqual", "lt": "Less", "le": "LessEqual", "gt": "Greater", "ge": "GreaterEqual",
    "where": "Select", "bitwise_not": "Invert", "remainder": "FloorMod", "fmod": "Mod",
    "clip": "ClipByValue Clamp", "sqrt": "LpNormUpdate", "axpy": "Axpy",
    "bitwise_left_shift": "LeftShift", "bitwise_right_shift": "RightShift",
}  # fmt: skip


def mapped(name: str, request: Request) -> Workload:
    op, output = REGISTRY[name], request.output
    given = [*request.inputs, *[None] * len(op.operands)][: len(op.operands)]
    if len(given) == 2 and given[0] is None:  # The order makes no difference to the time.
        given.reverse()
    operands: list[Argument] = []
    for place, (x, role) in enumerate(zip(given, op.operands, strict=True)):
        if role in op.scalars and place and not (x and x.shape):
            operands.append(2 if name == "pow" else 1)  # Its value is not recorded.
        else:
            need(x or place, "input 1 is missing")
            operands.append(
                x or Spec((), request.tensors[0].dtype if request.tensors else output.dtype)
            )
    shape = broadcast([x.shape for x in operands if isinstance(x, Spec)])
    need(
        shape is not None and prod(shape) == output.elements,
        f"its input shapes do not broadcast to {output.shape}",
    )
    if name == "pow" and operands[1] == 2 and request.input(0).dtype is output.dtype:
        return request.call("scalar_power", operands[0])
    return promoted_call(request, op, operands, output.dtype)


def _copied(request: Request) -> Workload:
    x, dtype = request.input(0), request.output.dtype
    return request.call("clone", x) if x.dtype is dtype else _cast(request)


def _cast(request: Request) -> Workload:
    return request.call("cast", request.input(0), out_dtype=request.output.dtype)


def _masked_fill(request: Request) -> Workload:
    return mapped("where", replace(request, inputs=[request.input(1), None, request.input(0)]))


def _add_n(request: Request) -> Workload:
    terms = [x for x in request.inputs if x]
    need(2 <= len(terms) <= ADD_N_TERMS, f"it adds {len(terms)} tensors, not 2 to {ADD_N_TERMS}")
    return request.call("add_n", *terms)


def _dropout(request: Request) -> Workload:
    request.note("its mask, of one bit an element, is made elsewhere and costs nothing to read")
    return mapped("mul", replace(request, inputs=request.inputs[:1]))


def _swiglu(request: Request) -> Workload:
    x = request.input(0, 1)
    return request.call("swiglu", x, dim=changed_axis(x.shape, request.output.shape))


def _swiglu_grad(request: Request) -> Workload:
    dy, x = request.input(0, 1), request.input(1, 1)
    halves = 2 * dy.elements == x.elements and len(dy.shape) == len(x.shape)
    need(halves, f"{dy.shape} is not half of {x.shape}")
    return request.call("swiglu_grad", dy, x, dim=changed_axis(x.shape, dy.shape))


def _gradient(name: str, request: Request) -> Workload:
    return request.call(name, request.input(0), request.input(1))


def _rope(interleaved: bool, request: Request) -> Workload:
    """Its gradient is the same turn, backward."""
    x, cos, sin = (request.input(place, 1) for place in range(3))
    return request.call("rope", x, cos, sin, interleaved=interleaved)


def _rope_of_both(request: Request) -> Workload:
    """Queries and keys in one launch, as further heads of one tensor."""
    q, k, cos, sin = (request.input(place, 1) for place in range(4))
    cos, sin = (shaped(x, -1, 1, x.shape[-1]) for x in (cos, sin))
    both = Spec((q.elements + k.elements,), q.dtype)
    return request.call("rope", shaped(both, cos.shape[0], -1, q.shape[-1]), cos, sin)


def _filled(name: str, request: Request) -> Workload:
    return request.call(name, size=request.output.shape or (1,), dtype=request.output.dtype)


def _arange(request: Request) -> Workload:
    count, dtype = request.output.elements, request.output.dtype
    end = float(count) if dtype.kind == "f" else count
    return request.call("created", op="arange", keywords=(("end", end),), out_dtype=dtype)


def _random(name: str, request: Request) -> Workload:
    shape = ("shape", (request.output.elements,))
    return request.call("created", op=name, keywords=(shape,), out_dtype=request.output.dtype)


def _one_hot(request: Request) -> Workload:
    labels = shaped(request.input(0), -1)
    classes = request.output.elements // labels.elements
    op = REGISTRY["one_hot"]
    return promoted_call(
        request, op, [labels], request.output.dtype, labels.dtype, num_classes=classes
    )


RULES: Rules = {
    **{
        name: partial(mapped, name)
        for name, op in REGISTRY.items()
        if op.listed and op.family == "elementwise" and not name.endswith("_")
    },
    **{names: partial(mapped, name) for name, names in _ALIASES.items()},
    "clone TensorMove Identity": _copied,
    "cast": _cast,
    "MaskedFill": _masked_fill,
    "AddN": _add_n,
    "Dropout DropOutDoMask": _dropout,
    "swiglu": _swiglu,
    "SwiGluGrad": _swiglu_grad,
    "ReluGrad ThresholdGrad LeakyReluGrad": partial(_gradient, "relu_grad"),
    "SiluGrad SwishGrad FastGeluGrad": partial(_gradient, "silu_grad"),
    "GeluGrad": partial(_gradient, "gelu_grad"),
    "TanhGrad": partial(_gradient, "tanh_grad"),
    "SigmoidGrad": partial(_gradient, "sigmoid_grad"),
    "rope RotaryMul RotaryPositionEmbedding RotaryPositionEmbeddingGrad": partial(_rope, False),
    "InterleaveRope": partial(_rope, True),
    "ApplyRotaryPosEmb": _rope_of_both,
    "zeros ZerosLike MemSet": partial(_filled, "zeros"),
    "ones OnesLike Fill Fills full": partial(_filled, "ones"),
    "arange Range": _arange,
    "uniform RandomUniform StatelessRandomUniform": partial(_random, "uniform"),
    "normal RandomStandardNormal StatelessRandomNormal": partial(_random, "normal"),
    "one_hot": _one_hot,
}
