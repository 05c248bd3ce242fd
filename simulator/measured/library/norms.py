"""Norms, softmaxes and quantisation by rows, with their gradients."""

from __future__ import annotations

from functools import partial

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.reductions import last_axis
from ascendsim.simulator.measured.library.request import Request, Rules, as_rows, shaped
from ascendsim.simulator.measured.workload import Workload


def _by_rows(name: str, request: Request) -> Workload:
    """A norm's weights may span several axes, which it then treats as one."""
    x = request.input(0, 1)
    operands = [request.optional(place) for place in range(len(find_op(name).operands))]
    last = next(y for y in reversed(operands) if y)
    if last.shape == x.shape:
        return request.call(name, *operands)
    return request.call(name, *(y and shaped(y, -1, last.elements) for y in operands))


def _row_norm_grad(name: str, gamma_place: int, request: Request) -> Workload:
    """In a profile, the forward pass's statistics come before gamma."""
    dy, x = request.input(0, 1), request.input(1, 1)
    gamma = request.optional(gamma_place if len(request.inputs) > 3 else 2)
    row = gamma.elements if gamma else x.shape[-1]
    return request.call(name, *(y and shaped(y, -1, row) for y in (dy, x, gamma)))


def _softmax(name: str, request: Request) -> Workload:
    operands = (request.input(place) for place in range(len(find_op(name).operands)))
    return request.call(
        name, *(Spec(x.shape or (1,), x.dtype) for x in operands), dim=last_axis(request)
    )


def _masked_softmax(request: Request) -> Workload:
    return request.call("masked_softmax", request.input(0, 1), request.input(1))


def _group_norm(request: Request) -> Workload:
    x, statistics = request.input(0, 2), request.outputs[1:2]
    if statistics and "groups" not in request.attributes:
        groups = statistics[0].elements // x.shape[0]
    else:
        groups = request.assume("groups", 32, "it has 32 groups")
    return request.call("group_norm", x, request.optional(1), request.optional(2), groups=groups)


def _by_channel(name: str, tensors: int, request: Request) -> Workload:
    """Operands after the first `tensors` have one number for each channel."""
    batch, channels = request.input(0, 2).shape[:2]
    whole = [shaped(request.input(place), batch, channels, -1) for place in range(tensors)]
    weights = [Spec((1, channels, 1), DType.FP32)] * (len(find_op(name).operands) - tensors)
    return request.call(name, *whole, *weights)


def _dynamic_quant(request: Request) -> Workload:
    return request.call("dynamic_quant", request.input(0, 1))


def _norm_rope_cache(request: Request) -> Workload:
    kv, gamma, cos, sin = (as_rows(request.input(place, 1)) for place in range(4))
    slots = shaped(request.input(4), kv.shape[0])
    return request.call("norm_rope_cache", kv, gamma, cos, sin, slots)


RULES: Rules = {
    "RmsNorm GemmaRmsNorm": partial(_by_rows, "rms_norm"),
    "AddRmsNorm AddRmsNormBias": partial(_by_rows, "add_rms_norm"),
    "AddRmsNormDynamicQuant": partial(_by_rows, "add_rms_norm_dynamic_quant"),
    "LayerNorm": partial(_by_rows, "layer_norm"),
    "RmsNormGrad": partial(_row_norm_grad, "rms_norm_grad", 3),
    "LayerNormGrad": partial(_row_norm_grad, "layer_norm_grad", 4),
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "SoftmaxGrad ScaledMaskedSoftmaxGrad": partial(_softmax, "softmax_grad"),
    "LogSoftmaxGrad": partial(_softmax, "log_softmax_grad"),
    "ScaledMaskedSoftmax": _masked_softmax,
    "GroupNorm": _group_norm,
    "BatchNorm BNInfer BNTrainingUpdate": partial(_by_channel, "batch_norm", 1),
    "BNTrainingReduce": partial(_by_channel, "channel_moments", 1),
    "BatchNormTraining": partial(_by_channel, "batch_norm_training", 1),
    "BatchNormGrad": partial(_by_channel, "batch_norm_grad", 2),
    "DynamicQuant": _dynamic_quant,
    "KvRmsNormRopeCache": _norm_rope_cache,
}
