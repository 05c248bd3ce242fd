"""Elementwise kernels, their gradients, and those that make a tensor."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

import ascendsim.ops.catalogue  # noqa: F401  Declares the ops.
from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.catalogue.fused.composites import ADD_N_TERMS
from ascendsim.ops.ir.op import REGISTRY, Argument
from ascendsim.ops.ir.tensors import Spec, broadcast, ceil_div, with_extent
from ascendsim.simulator.measured.library.promotion import promoted_call
from ascendsim.simulator.measured.library.request import (
    Request,
    Rules,
    changed_axis,
    of_floats,
    read_as,
    shaped,
)
from ascendsim.simulator.measured.workload import Workload

# The library's names for our ops.
_ALIASES = {
    "add": "Adds AssignAdd AddF16Kernel AddBF16Kernel", "sub": "Subs Rsub AssignSub",
    "mul": "Muls", "div": "RealDiv Divs", "pow": "Pows Power", "silu": "Swish FastGelu",
    "lrelu": "LeakyRelu", "eq": "Equal", "ne": "NotEqual", "lt": "Less", "le": "LessEqual",
    "gt": "Greater", "ge": "GreaterEqual", "where": "Select", "bitwise_not": "Invert",
    "remainder": "FloorMod", "fmod": "Mod", "clip": "ClipByValue Clamp Relu6 Hardtanh",
    "sqrt": "LpNormUpdate", "axpy": "Axpy", "isfinite": "IsInf", "round": "Rint",
    "reciprocal": "Inv", "bitwise_left_shift": "LeftShift", "bitwise_right_shift": "RightShift",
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
        elif role == "condition" and x and x.dtype is DType.UINT8:
            operands.append(
                read_as(x, x.shape, DType.BOOL)
            )  # The library reads bytes, and not bits.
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


def copied(request: Request) -> Workload:
    x, dtype = request.input(0), request.output.dtype
    return request.call("clone", x) if x.dtype is dtype else _cast(request)


def _cast(request: Request) -> Workload:
    return request.call("cast", request.input(0), out_dtype=request.output.dtype)


def _masked_fill(request: Request) -> Workload:
    return mapped("where", replace(request, inputs=[request.input(1), None, request.input(0)]))


def _bias_add(request: Request) -> Workload:
    x, bias = request.input(0, 1), request.input(1)
    if len(x.shape) > 2 and bias.elements == x.shape[1] != x.shape[-1]:
        bias = shaped(bias, -1, *[1] * (len(x.shape) - 2))
    return mapped("add", replace(request, inputs=[x, bias]))


def _activation(name: str, request: Request) -> Workload:
    return request.call(name, request.input(0))


def _add_n(request: Request) -> Workload:
    terms = [x for x in request.inputs if x]
    need(2 <= len(terms) <= ADD_N_TERMS, f"it adds {len(terms)} tensors, not 2 to {ADD_N_TERMS}")
    return request.call("add_n", *(shaped(x, *terms[0].shape) for x in terms))


def _dropout(request: Request) -> Workload:
    request.note("its mask, of one bit an element, is made elsewhere and costs nothing to read")
    return mapped("mul", replace(request, inputs=request.inputs[:1]))


def _gated(name: str, request: Request, **keywords: bool | None) -> Workload:
    x, y = request.input(0, 1), request.output
    dim = changed_axis(x.shape, y.shape)
    need(
        x.elements == 2 * y.elements and x.shape[dim] % 2 == 0,
        f"{y.shape} is not half of {x.shape}",
    )
    return request.call(name, x, dim=dim, **keywords)


def _geglu(request: Request) -> Workload:
    keeps_gelu = request.output in request.outputs[1:]
    return _gated("geglu", request, keeps_gelu=keeps_gelu or None)


def _swiglu_grad(request: Request) -> Workload:
    dy, x = request.input(0, 1), request.input(1, 1)
    dim = changed_axis(x.shape, dy.shape)
    half = with_extent(x.shape, dim % len(x.shape), x.shape[dim] // 2)
    need(dy.shape == half and x.shape[dim] % 2 == 0, f"{dy.shape} is not half of {x.shape}")
    return request.call("swiglu_grad", dy, x, dim=dim)


def _gradient(name: str, request: Request) -> Workload:
    return request.call(name, *request.broadcasting(2))


def _rope(interleaved: bool, request: Request) -> Workload:
    """Its gradient is the same turn, backward."""
    x, cos, sin = (of_floats(request.input(place, 1)) for place in range(3))
    return request.call("rope", x, cos, sin, interleaved=interleaved)


def _turn_both(request: Request, q: Spec, k: Spec, angles: Spec, depth: int) -> Workload:
    """Queries and keys in one launch, as further heads of one tensor."""
    angles, both = (
        shaped(angles, -1, 1, angles.shape[-1]),
        Spec((q.elements + k.elements,), q.dtype),
    )
    return request.call("rope", shaped(both, angles.shape[0], -1, depth), angles, angles)


def _rope_of_both(request: Request) -> Workload:
    q, k, cos = (request.input(place, 2) for place in range(3))
    return _turn_both(request, q, k, cos, cos.shape[-1])


def _rope_by_position(request: Request) -> Workload:
    """A row of its table holds a position's cosines and then its sines."""
    q, k, table = (request.input(place, 2) for place in (1, 2, 3))
    depth = table.shape[-1]
    request.note("it turns the whole of each head")
    return _turn_both(request, q, k, read_as(table, (q.shape[0], ceil_div(depth, 2))), depth)


def _filled(name: str, request: Request) -> Workload:
    return request.call(name, size=request.output.shape or (1,), dtype=request.output.dtype)


def _mem_set(request: Request) -> Workload:
    """It clears a list of tensors, which it may record on either side."""
    cleared = [x for x in request.outputs if x.shape] or request.tensors
    need(cleared, "it records no sizes")
    dtype = cleared[0].dtype
    count = ceil_div(8 * sum(x.size_bytes for x in cleared), dtype.bits)
    return request.call("zeros", size=(count,), dtype=dtype)


def _arange(request: Request) -> Workload:
    count, dtype = request.output.elements, request.output.dtype
    end = float(count) if dtype.kind == "f" else count
    return request.call("created", op="arange", keywords=(("end", end),), out_dtype=dtype)


def _random(name: str, request: Request) -> Workload:
    shape = ("shape", (request.output.elements,))
    return request.call("created", op=name, keywords=(shape,), out_dtype=request.output.dtype)


def _one_hot(request: Request) -> Workload:
    labels = shaped(request.input(0), -1)
    classes = shaped(request.output, labels.elements, -1).shape[1]
    op = REGISTRY["one_hot"]
    return promoted_call(
        request, op, [labels], request.output.dtype, labels.dtype, num_classes=classes
    )


RULES: Rules = {
    **{
        name: partial(mapped, name)
        for name, op in REGISTRY.items()
        if op.listed and op.family == "elementwise" and not name.endswith("_")
        if not op.page.any_size  # A server's kernels have op types of their own.
    },
    **{names: partial(mapped, name) for name, names in _ALIASES.items()},
    "clone TensorMove Identity Assign": copied,
    "BiasAdd": _bias_add,
    "HardSigmoid": partial(_activation, "hard_sigmoid"),
    "HardSwish": partial(_activation, "hard_swish"),
    "Softplus": partial(_activation, "softplus"),
    "Mish": partial(_activation, "mish"),
    "cast": _cast,
    "MaskedFill": _masked_fill,
    "AddN": _add_n,
    "Dropout DropOutDoMask ReluGradV2": _dropout,
    "swiglu SwiGluForwardKernel": partial(_gated, "swiglu"),
    "GeGlu GeluMul": _geglu,
    "SwiGluGrad SwiGluBackwardKernel": _swiglu_grad,
    "ReluGrad ThresholdGrad LeakyReluGrad": partial(_gradient, "relu_grad"),
    "Relu6Grad HardtanhGrad HardSigmoidGrad": partial(_gradient, "relu_grad"),
    "HardSwishGrad": partial(_gradient, "hard_swish_grad"),
    "SiluGrad SwishGrad FastGeluGrad": partial(_gradient, "silu_grad"),
    "GeluGrad": partial(_gradient, "gelu_grad"),
    "TanhGrad": partial(_gradient, "tanh_grad"),
    "SigmoidGrad": partial(_gradient, "sigmoid_grad"),
    "rope RotaryMul RotaryPositionEmbedding RotaryPositionEmbeddingGrad": partial(_rope, False),
    "InterleaveRope": partial(_rope, True),
    "ApplyRotaryPosEmb AtbRopeKernel": _rope_of_both,
    "RopeWithSinCosCache": _rope_by_position,
    "zeros ZerosLike": partial(_filled, "zeros"),
    "MemSet": _mem_set,
    "ones OnesLike Fill Fills full": partial(_filled, "ones"),
    "arange Range": _arange,
    "uniform RandomUniform StatelessRandomUniform": partial(_random, "uniform"),
    "normal RandomStandardNormal StatelessRandomNormal": partial(_random, "normal"),
    "one_hot": _one_hot,
}
