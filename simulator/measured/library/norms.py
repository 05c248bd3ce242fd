"""Norms and softmaxes, with their gradients."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import gcd

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import Spec, broadcast
from ascendsim.simulator.measured.library.reductions import last_axis
from ascendsim.simulator.measured.library.request import (
    Request,
    Rule,
    Rules,
    as_rows,
    of_floats,
    read_as,
    shaped,
    with_an_axis,
)
from ascendsim.simulator.measured.workload import Workload


def _by_rows(name: str, request: Request) -> Workload:
    """A norm's weights may span several axes, which it then treats as one."""
    x = request.input(0, 1)
    operands = [request.optional(place) for place in range(len(find_op(name).operands))]
    for role, y in zip(find_op(name).operands, operands, strict=True):
        need(y or role in find_op(name).optional, f"its {role} is missing")
    last = next(y for y in reversed(operands) if y)
    if last.shape != x.shape:
        operands = [y and shaped(y, -1, last.elements) for y in operands]
    return request.call(name, *operands)


def _with_sum_last(rule: Rule, results: int, request: Request) -> Workload:
    """Such a kernel writes its norms, then its statistics, and last the sum of its terms."""
    return rule(request).writing(*range(results - 1), -1)


def _layer_norm_v4(request: Request) -> Workload:
    """The sizes that it normalises come second."""
    weights = request.floats[1:]
    return _by_rows("layer_norm", replace(request, inputs=[request.input(0), *weights]))


def _added_norm(name: str, weights: int, request: Request) -> Workload:
    row = request.input(2, 1).elements
    terms = (shaped(x, -1, row) for x in request.alike(2))
    return request.call(
        name, *terms, *(shaped(request.input(2 + n), 1, row) for n in range(weights))
    )


def _row_norm_grad(name: str, gamma_place: int, request: Request) -> Workload:
    """In a profile, the forward pass's statistics come before gamma."""
    gamma = request.optional(gamma_place if len(request.inputs) > 3 else 2)
    row = gamma.elements if gamma else request.input(1, 1).shape[-1]
    return request.call(name, *(y and shaped(y, -1, row) for y in (*request.alike(2), gamma)))


def _softmax(name: str, request: Request) -> Workload:
    operands = list(map(with_an_axis, request.alike(len(find_op(name).operands))))
    return request.call(name, *operands, dim=last_axis(request, operands[0]))


def _masked_softmax(request: Request) -> Workload:
    x, mask = request.input(0, 1), request.optional(1)
    if mask is None:
        return request.call("softmax", x, dim=-1)
    if mask.elements > x.shape[-1] and mask.shape[-1] > x.shape[-1]:  # It reads one corner.
        mask = read_as(mask, x.shape[-2:])
    need(broadcast([x.shape, mask.shape]) == x.shape, f"its mask {mask} does not suit {x}")
    return request.call("masked_softmax", x, mask)


def _groups(request: Request, x: Spec, statistic: Spec | None) -> int:
    """The statistics have a number for each group of each image."""
    if statistic:
        groups = shaped(statistic, x.shape[0], -1).shape[1]
    else:
        usual = gcd(32, x.shape[1])
        groups = request.assume("groups", usual, f"it has {usual} groups")
    need(x.shape[1] % groups == 0, f"groups must divide its {x.shape[1]} channels")
    return groups


def _group_norm(name: str, request: Request) -> Workload:
    x = request.input(0, 2)
    groups = _groups(request, x, request.outputs[1] if len(request.outputs) > 1 else None)
    return request.call(name, x, request.optional(1), request.optional(2), groups=groups)


def _group_norm_grad(request: Request) -> Workload:
    """Its inputs are dy, two statistics, x and gamma."""
    dy = request.input(0, 2)
    rows = shaped(dy, dy.shape[0] * _groups(request, dy, request.input(1)), -1)
    request.note("its weights' gradients cost nothing")
    return request.call(
        "layer_norm_grad", rows, read_as(request.optional(3) or dy, rows.shape, dy.dtype)
    )


def _by_channel(name: str, tensors: int, request: Request) -> Workload:
    """Operands after the first `tensors` have one number for each channel."""
    batch, channels = request.input(0, 2).shape[:2]
    whole = [shaped(x, batch, channels, -1) for x in request.alike(tensors)]
    weights = [Spec((1, channels, 1), DType.FP32)] * (len(find_op(name).operands) - tensors)
    return request.call(name, *whole, *weights)


def _batch_norm(request: Request) -> Workload:
    saves = len(request.outputs) > 1 and request.assume(
        "training", True, "it finds the batch's statistics, as in training"
    )
    return _by_channel("batch_norm_training" if saves else "batch_norm", 1, request)


def _cross_entropy(request: Request) -> Workload:
    target = shaped(request.input(1), -1)
    return request.call("cross_entropy", shaped(request.input(0), target.elements, -1), target)


def _cross_entropy_grad(request: Request) -> Workload:
    """Its inputs are the loss's gradient, the log-probabilities and the targets."""
    target = shaped(request.input(2), -1)
    return request.call("cross_entropy_grad", shaped(request.input(1), target.elements, -1), target)


def _norm_rope_cache(request: Request) -> Workload:
    kv, gamma, cos, sin = (as_rows(of_floats(request.input(place, 1))) for place in range(4))
    index = request.input(4)  # In the PA_BLK modes it has one number for each block of tokens.
    need(index.elements <= kv.shape[0], f"{index} has more places than {kv} has tokens")
    slots = read_as(index, kv.shape[:1])
    need(
        gamma.shape[0] == 1 and gamma.elements < kv.shape[1], f"{gamma} is no part of a row of {kv}"
    )
    return request.call("norm_rope_cache", kv, gamma, cos, sin, slots)


BY_CHANNEL: Rules = {
    "GroupNorm": partial(_group_norm, "group_norm"),
    "GroupNormSilu GroupNormSwish": partial(_group_norm, "group_norm_silu"),
    "GroupNormGrad": _group_norm_grad,
    "BatchNorm BatchNorm3D": _batch_norm,
    "BNInfer BNInferGrad BNTrainingUpdate BN3DTrainingUpdate": partial(
        _by_channel, "batch_norm", 1
    ),
    "BNTrainingReduce BN3DTrainingReduce": partial(_by_channel, "channel_moments", 1),
    "BatchNormTraining": partial(_by_channel, "batch_norm_training", 1),
    "BatchNormGrad BatchNorm3DGrad": partial(_by_channel, "batch_norm_grad", 2),
    "BNTrainingUpdateGrad BN3DTrainingUpdateGrad": partial(_by_channel, "batch_norm_sums", 2),
    "BNTrainingReduceGrad BN3DTrainingReduceGrad": partial(_by_channel, "batch_norm_slopes", 2),
}
RULES: Rules = {
    **BY_CHANNEL,
    "RmsNorm GemmaRmsNorm RmsNormKernel": partial(_by_rows, "rms_norm"),
    "AddRmsNorm AddRmsNormBias": partial(_with_sum_last, partial(_by_rows, "add_rms_norm"), 2),
    "AddRmsNormCast": partial(_with_sum_last, partial(_added_norm, "add_rms_norm_cast", 1), 3),
    "LayerNorm": partial(_by_rows, "layer_norm"),
    "LayerNormV4": _layer_norm_v4,
    "AddLayerNorm": partial(_with_sum_last, partial(_added_norm, "add_layer_norm", 2), 2),
    "RmsNormGrad": partial(_row_norm_grad, "rms_norm_grad", 3),
    "LayerNormGrad": partial(_row_norm_grad, "layer_norm_grad", 4),
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "SoftmaxGrad ScaledMaskedSoftmaxGrad": partial(_softmax, "softmax_grad"),
    "LogSoftmaxGrad": partial(_softmax, "log_softmax_grad"),
    "ScaledMaskedSoftmax": _masked_softmax,
    "CrossEntropyLoss": _cross_entropy,
    "CrossEntropyLossGrad": _cross_entropy_grad,
    "KvRmsNormRopeCache": _norm_rope_cache,
}
