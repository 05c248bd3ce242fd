"""The aten calls of layers: matrix products, convolutions, pools, norms and losses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ascendsim.torch.rows import (
    Arguments,
    Launches,
    Translations,
    flat,
    laid,
    read_as,
    tensors_in,
    without_repeats,
)

_NO_REDUCTION = 0  # torch's number for reduction="none".


def _as_stored(matrix: Any) -> tuple[Any, bool]:
    """The cube reads a dense matrix either way round. Any other view is copied first."""
    if matrix.ndim == 3 and not matrix.stride(0):  # One matrix for the whole batch.
        matrix = matrix[:1]
    flipped = not matrix.is_contiguous() and matrix.mT.is_contiguous()
    return matrix.mT if flipped else matrix, flipped


def _matmul(arguments: Arguments, outputs: list[Any]) -> Launches:
    tensors = tensors_in(arguments)
    added = tensors.pop(0) if "beta" in arguments else None
    added = added if arguments.get("beta") else None
    if not tensors[0].numel():  # A sum of nothing.
        yield "zeros", [], outputs
        return
    (a, a_trans), (b, b_trans) = map(_as_stored, tensors[:2])
    if a.dtype != b.dtype and a.element_size() > 1:  # The meta device lets this pass.
        raise ValueError(f"a matmul's operands need one dtype, not {a.dtype} and {b.dtype}")
    if b.ndim == 3 and len(b) < len(outputs[0]):
        b = b[0]
        a = a.expand(len(outputs[0]), -1, -1)
    bias = added if added is not None and added.shape == outputs[0].shape[-1:] else None
    yield "MatMul", [a, b, bias], outputs, {"a_trans": a_trans, "b_trans": b_trans}
    if added is not bias:
        yield "add", [outputs[0], without_repeats(added)], outputs


def _vector_product(arguments: Arguments, outputs: list[Any]) -> Launches:
    *added, a, b = tensors_in(arguments)
    (a, a_trans), result = (
        _as_stored(torch.atleast_2d(a)),
        read_as(outputs[0], outputs[0].numel(), 1),
    )
    yield "MatMul", [a, b[None], None], [result], {"a_trans": a_trans, "b_trans": True}
    if added:
        yield "add", [*outputs, *added], outputs


def _triangular_solve(arguments: Arguments, outputs: list[Any]) -> Launches:
    if "A" in arguments:
        yield "TriangularSolve", [arguments["A"], arguments["self"]], outputs[:1]
    else:
        yield "TriangularSolve", [arguments["self"], arguments["B"]], outputs[:1]


def _grouped(arguments: Arguments, outputs: list[Any]) -> Launches:
    """Rows are routed evenly."""
    x, (w, b_trans) = arguments["self"], _as_stored(arguments["mat2"])
    if x.ndim == w.ndim == 2:  # The weights' gradient, whose groups cut the summed axis.
        groups, rows, columns = outputs[0].shape
        each = max(1, x.shape[1] // groups)
        factors = [laid(x, groups, each, rows), laid(w, groups, each, columns)]
        yield "MatMul", factors, outputs, {"a_trans": True, "b_trans": False}
    elif x.ndim == w.ndim:
        yield from _matmul(arguments, outputs)
    else:
        yield "GroupedMatmul", [x, w], outputs, {"b_trans": b_trans}


def _each(arguments: Arguments, name: str, rank: int, default: Any = (1,)) -> tuple[int, ...]:
    given = arguments.get(name) or default
    return (tuple(given) * rank)[:rank] if isinstance(given, Sequence) else (given,) * rank


def _paddings(arguments: Arguments, rank: int) -> tuple[int, ...]:
    return tuple(n for n in _each(arguments, "padding", rank, (0,)) for _ in range(2))


def _conv_window(arguments: Arguments) -> dict[str, Any]:
    rank = arguments["input"].ndim - 2
    return {
        "strides": _each(arguments, "stride", rank),
        "paddings": _paddings(arguments, rank),
        "dilations": _each(arguments, "dilation", rank),
        "groups": arguments["groups"],
    }


def _is_a_matmul(x: Any, w: Any, window: dict[str, Any]) -> bool:
    """aclnnConvolution changes no format for a kernel as large as the image, or of one voxel."""
    is_plain = window["groups"] == 1 == max(window["dilations"]) and not any(window["paddings"])
    is_voxel = x.ndim == 5 and max(*w.shape[2:], *window["strides"]) == 1
    return bool(is_plain and x.ndim > 3 and (is_voxel or x.shape[2:] == w.shape[2:]))


def _conv(arguments: Arguments, outputs: list[Any]) -> Launches:
    x, w, bias = arguments["input"], arguments["weight"], arguments["bias"]
    if x.dtype != w.dtype:  # The meta device lets this pass.
        raise TypeError(f"a conv's input and weight need one dtype, not {x.dtype} and {w.dtype}")
    if not arguments["transposed"]:
        window = _conv_window(arguments)
        yield "Conv", [x, w, bias], outputs, window | {"as_matmul": _is_a_matmul(x, w, window)}
        return
    yield "ConvBackpropInput", [x, w], outputs, _conv_window(arguments)
    if bias is not None:
        yield "add", [*outputs, laid(bias, len(bias), *[1] * (x.ndim - 2))], outputs


def _conv_backward(arguments: Arguments, outputs: list[Any]) -> Launches:
    dy, x, w = (arguments[name] for name in ("grad_output", "input", "weight"))
    window, flipped = _conv_window(arguments), arguments["transposed"]
    launches = (
        ("Conv" if flipped else "ConvBackpropInput", [dy, w], window),
        ("ConvBackpropFilter", [x, dy] if flipped else [dy, x], window),
        ("sum", [dy], {"dim": (0, *range(2, dy.ndim))}),
    )
    for (kind, inputs, attributes), wanted, result in zip(
        launches, arguments["output_mask"], outputs, strict=True
    ):
        if wanted:
            yield kind, inputs, [result], attributes


def _pool(kind: str, reads: str, rank: int, arguments: Arguments, outputs: list[Any]) -> Launches:
    def batched(x: Any) -> Any:
        return x if x.ndim == rank + 2 else x[None]

    x, y = arguments["self"], arguments.get("grad_output", outputs[0])
    adapted = [max(1, a // b) for a, b in zip(x.shape[-rank:], y.shape[-rank:], strict=True)]
    kernel = _each(arguments, "kernel_size", rank, adapted)
    window = {
        "kernel": kernel,
        "strides": _each(arguments, "stride", rank, kernel),
        "paddings": _paddings(arguments, rank),
    }
    yield kind, [batched(arguments[name]) for name in reads.split()], [batched(outputs[0])], window


def _pools(rank: int) -> Translations:
    most, adaptive_most = f"max_pool{rank}d_with_indices", f"adaptive_max_pool{rank}d"
    mean, adaptive_mean = f"avg_pool{rank}d", f"_adaptive_avg_pool{rank}d"
    return {
        f"{most} {adaptive_most}": partial(_pool, "MaxPool", "self", rank),
        f"{mean} {adaptive_mean}": partial(_pool, "AvgPool", "self", rank),
        f"{most}_backward {adaptive_most}_backward": partial(
            _pool, "MaxPoolGrad", "grad_output self", rank
        ),
        f"{mean}_backward {adaptive_mean}_backward": partial(
            _pool, "AvgPoolGrad", "grad_output", rank
        ),
    }


def _reading(
    kind: str, reads: str, arguments: Arguments, outputs: list[Any], results: int = 1
) -> Launches:
    groups = {"groups": arguments["group"]} if "group" in arguments else {}
    made = [x for x in outputs[:results] if x is not None]
    yield kind, [arguments[name] for name in reads.split()], made, groups


def _layer_norm(arguments: Arguments, outputs: list[Any]) -> Launches:
    """As rows, since without weights nothing else says how many axes it spans."""
    x, weights = arguments["input"], [arguments["weight"], arguments["bias"]]
    spanned = len(arguments["normalized_shape"])
    shape = *x.shape[:-spanned], x.shape[-spanned:].numel()
    inputs = [read_as(x, *shape), *(w if w is None else flat(w) for w in weights)]
    yield "LayerNorm", inputs, [laid(outputs[0], *shape)]


def _batch_norm(arguments: Arguments, outputs: list[Any]) -> Launches:
    kind = "BatchNormTraining" if arguments.get("training") else "BatchNorm"
    yield kind, [arguments["input"]], outputs[:1]


def _embedding_bag(arguments: Arguments, outputs: list[Any]) -> Launches:
    """Bags are of equal size."""
    table, indices, result = arguments["weight"], flat(arguments["indices"]), outputs[0]
    bags, width = result.shape
    if not len(indices):
        yield "zeros", [], [result]
        return
    yield "GatherV2", [table, indices], [rows := table.new_empty(len(indices), width)], {"dim": 0}
    if (weights := arguments["per_sample_weights"]) is not None:
        yield "mul", [rows, read_as(weights, len(indices), 1)], [rows]
    if (each := -(-len(indices) // bags)) > 1:
        yield "sum", [laid(rows, bags, each, width)], [result], {"dim": (1,)}
    else:
        yield "TensorMove", [laid(rows, bags, width)], [result]


def _embedding_bag_backward(arguments: Arguments, outputs: list[Any]) -> Launches:
    dy, indices = arguments["grad"], flat(arguments["indices"])
    rows = dy.new_empty(len(indices), dy.shape[1])
    yield "GatherV2", [dy, indices], [rows], {"dim": 0}
    yield "EmbeddingDenseGrad", [rows, indices], outputs


def _loss(steps: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    """The first step takes the prediction and the target, and the others its result."""
    x, reduces = arguments["self"], arguments["reduction"] != _NO_REDUCTION
    inputs, each = [x, arguments["target"]], x.new_empty(x.shape) if reduces else outputs[0]
    for kind in steps.split():
        yield kind, inputs, [each]
        inputs = [each]
    if reduces:
        yield "mean", [flat(each)], outputs, {"dim": (0,)}


def _loss_backward(arguments: Arguments, outputs: list[Any]) -> Launches:
    yield "sub", [arguments["self"], arguments["target"]], outputs
    yield "mul", [*outputs, without_repeats(arguments["grad_output"])], outputs


TRANSLATIONS: Translations = {
    "mm bmm addmm baddbmm _int_mm _scaled_mm": _matmul,
    "mv addmv": _vector_product,
    "dot vdot": lambda arguments, outputs: iter([("Dot", tensors_in(arguments), outputs)]),
    "triangular_solve linalg_solve_triangular": _triangular_solve,
    "_grouped_mm": _grouped,
    "convolution": _conv,
    "convolution_backward": _conv_backward,
    **_pools(2),
    **_pools(3),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": partial(
        _reading, "LayerNormGrad", "grad_out input weight", results=3
    ),
    "native_group_norm": partial(_reading, "GroupNorm", "input weight bias"),
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training": _batch_norm,
    "native_batch_norm_backward native_group_norm_backward": partial(
        _reading, "BatchNormGrad", "grad_out input", results=3
    ),
    "nll_loss_forward nll_loss2d_forward": partial(_reading, "NLLLoss", "self target"),
    "nll_loss_backward nll_loss2d_backward": partial(_reading, "NLLLossGrad", "target"),
    "embedding_dense_backward": partial(_reading, "EmbeddingDenseGrad", "grad_output indices"),
    "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
    "_embedding_bag_backward _embedding_bag_dense_backward": _embedding_bag_backward,
    "mse_loss smooth_l1_loss huber_loss": partial(_loss, "sub square"),
    "binary_cross_entropy binary_cross_entropy_with_logits": partial(_loss, "mul log"),
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward": _loss_backward,
    "binary_cross_entropy_backward": _loss_backward,
}
