"""An aten call, as the rows that the vendor's library would launch for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch


class Row(NamedTuple):
    name: str  # As torch calls it.
    type: str  # As the library does.
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    attributes: Mapping[str, Any] = {}


Arguments = Mapping[str, Any]
Launched = tuple[Any, ...]  # The fields of a Row after its name.
Translation = Callable[[Arguments, list[Any]], Iterator[Launched]]

_FREE = """
    empty empty_like empty_strided new_empty new_empty_strided set resize t transpose squeeze
    unsqueeze as_strided detach _unsafe_view unsafe_split unsafe_split_with_sizes
""".split()
_RENAMED = {
    "rsub": "sub", "clamp": "clip", "clamp_min": "maximum", "clamp_max": "minimum",
    "hardtanh": "clip", "leaky_relu": "lrelu", "floor_divide": "floor_div", "max": "maximum",
    "min": "minimum", "__and__": "bitwise_and", "__or__": "bitwise_or", "silu_backward": "SiluGrad",
    "gelu_backward": "GeluGrad", "threshold_backward": "ReluGrad", "tanh_backward": "TanhGrad",
    "sigmoid_backward": "SigmoidGrad", "native_dropout": "Dropout", "constant_pad_nd": "Pad",
    "native_dropout_backward": "mul", "slice_backward": "Pad", "select_backward": "zeros",
}  # fmt: skip
_FILLS = """
    zeros zeros_like new_zeros zero ones ones_like new_ones full full_like new_full fill
    scalar_tensor
""".split()
_RANDOM = "rand rand_like randn randn_like normal uniform bernoulli randint".split()
_REDUCTIONS = {
    "sum": "sum", "mean": "mean", "prod": "prod", "amax": "amax", "amin": "amin", "max": "amax",
    "min": "amin", "argmax": "argmax", "argmin": "argmin", "any": "amax", "all": "amin",
    "var": "var", "std": "var", "linalg_vector_norm": "mean",
}  # fmt: skip
_ALONG_DIM = {
    "_softmax": "Softmax", "_safe_softmax": "Softmax", "_log_softmax": "LogSoftmax",
    "_softmax_backward_data": "SoftmaxGrad", "_log_softmax_backward_data": "LogSoftmaxGrad",
    "cumsum": "Cumsum", "sort": "Sort", "topk": "TopK", "cat": "Concat", "gather": "GatherElements",
    "index_select": "GatherV2", "embedding": "GatherV2", "scatter": "ScatterElements",
    "scatter_add": "ScatterElements", "index_add": "IndexAdd", "index_copy": "IndexAdd",
}  # fmt: skip
_TRANSLATIONS: dict[str, Translation] = {}


def _translates(names: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        _TRANSLATIONS.update(dict.fromkeys(names.split(), translation))
        return translation

    return register


def without_repeats(x: Any) -> Any:
    """An expanded tensor, as what it expands."""
    if 0 not in x.stride():
        return x
    shape = [n if stride else min(n, 1) for n, stride in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(shape, x.stride())


def laid(x: Any, *shape: int) -> Any:
    """A dense tensor on the storage of `x` if that is large enough, as near to `x` as it fits."""
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    spare = x.untyped_storage().nbytes() // x.element_size() - prod(shape)
    if spare < 0:
        return x.new_empty(shape)
    return x.detach().as_strided(shape, strides, min(spare, x.storage_offset()))


def _tensors(arguments: Arguments) -> list[Any]:
    items = (x if isinstance(x, list | tuple) else [x] for x in arguments.values())
    return [x for some in items for x in some if isinstance(x, torch.Tensor)]


def _as_stored(matrix: Any) -> tuple[Any, bool]:
    flipped = matrix.stride(-2) == 1 and matrix.stride(-1) != 1
    return matrix.mT if flipped else matrix, flipped


@_translates("mm bmm addmm baddbmm _int_mm _scaled_mm")
def _matmul(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    tensors = _tensors(arguments)
    added = tensors.pop(0) if "beta" in arguments else None
    (a, a_trans), (b, b_trans) = map(_as_stored, tensors[:2])
    bias = added if added is not None and added.shape == outputs[0].shape[-1:] else None
    yield "MatMul", [a, b, bias], outputs, {"a_trans": a_trans, "b_trans": b_trans}
    if added is not bias:
        yield "add", [outputs[0], without_repeats(added)], outputs


@_translates("mv dot")
def _vector_product(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    a, b = map(torch.atleast_2d, _tensors(arguments))
    yield "MatMul", [a, b, None], [laid(outputs[0], len(a), 1)], {"a_trans": False, "b_trans": True}


@_translates("_grouped_mm")
def _grouped(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    """Rows are routed evenly."""
    x, (w, b_trans) = arguments["self"], _as_stored(arguments["mat2"])
    each, more = divmod(len(x), len(w))
    sizes = tuple(each + (group < more) for group in range(len(w)))
    yield "GroupedMatmul", [x, w], outputs, {"group_sizes": sizes, "b_trans": b_trans}


def _window(arguments: Arguments, rank: int) -> dict[str, Any]:
    def each(name: str, default: Any = (1,)) -> tuple[int, ...]:
        given = arguments.get(name) or default
        return (tuple(given) * rank)[:rank] if isinstance(given, Sequence) else (given,) * rank

    paddings = tuple(n for n in each("padding", (0,)) for _ in range(2))
    if kernel := arguments.get("kernel_size"):
        return {
            "kernel": each("kernel_size"),
            "strides": each("stride", kernel),
            "paddings": paddings,
        }
    window = {"strides": each("stride"), "paddings": paddings, "dilations": each("dilation")}
    return window | {"groups": arguments["groups"]}


@_translates("convolution")
def _conv(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    x, w, window = arguments["input"], arguments["weight"], _window(arguments, outputs[0].ndim - 2)
    if arguments["transposed"]:
        yield "ConvBackpropInput", [x, w], outputs, window
    else:
        yield "Conv", [x, w, arguments["bias"]], outputs, window


@_translates("convolution_backward")
def _conv_backward(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    dy, x, w = (arguments[name] for name in ("grad_output", "input", "weight"))
    window, flipped = _window(arguments, x.ndim - 2), arguments["transposed"]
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


def _pooling(kind: str, *inputs: str) -> Translation:
    def translation(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
        x, y = arguments["self"], arguments.get("grad_output", outputs[0])
        if "kernel_size" not in arguments:  # It adapts to the sizes.
            kernel = [max(1, a // b) for a, b in zip(x.shape[2:], y.shape[2:], strict=True)]
            arguments = {**arguments, "kernel_size": kernel}
        yield kind, [arguments[x] for x in inputs], outputs[:1], _window(arguments, x.ndim - 2)

    return translation


for _rank in "23":
    _max, _mean = f"max_pool{_rank}d_with_indices", f"avg_pool{_rank}d"
    _translates(_max)(_pooling("MaxPool", "self"))
    _translates(f"{_max}_backward")(_pooling("MaxPoolGrad", "grad_output", "self"))
    _translates(f"{_mean} _adaptive_{_mean}")(_pooling("AvgPool", "self"))
    _translates(f"{_mean}_backward _adaptive_{_mean}_backward")(
        _pooling("AvgPoolGrad", "grad_output")
    )


def _reading(kind: str, *inputs: str, results: int = 1) -> Translation:
    def translation(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
        training = "Training" * bool(kind == "BatchNorm" and arguments.get("training"))
        groups = {"groups": arguments["group"]} if "group" in arguments else {}
        made = [x for x in outputs[:results] if x is not None]
        yield kind + training, [arguments[x] for x in inputs], made, groups

    return translation


_translates("native_layer_norm")(_reading("LayerNorm", "input", "weight", "bias"))
_translates("native_layer_norm_backward")(
    _reading("LayerNormGrad", "grad_out", "input", "weight", results=3)
)
_translates("native_group_norm")(_reading("GroupNorm", "input", "weight", "bias"))
_translates("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")(
    _reading("BatchNorm", "input")
)
_translates("native_batch_norm_backward native_group_norm_backward")(
    _reading("BatchNormGrad", "grad_out", "input", results=3)
)
_translates("nll_loss_forward")(_reading("NLLLoss", "self", "target"))
_translates("nll_loss_backward")(_reading("NLLLossGrad", "target"))
_translates("embedding_dense_backward")(_reading("EmbeddingDenseGrad", "grad_output", "indices"))


@_translates("clone _to_copy copy repeat flip roll")
def _copy(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    source, (result,) = arguments.get("src", arguments["self"]), outputs
    if not source.is_meta:  # It comes from the host.
        return
    x = without_repeats(source)
    if x.numel() < result.numel():
        x = x if "repeats" not in arguments else laid(x, 1, x.numel())
        wide = (
            result
            if "repeats" not in arguments
            else laid(result, result.numel() // x.numel(), x.numel())
        )
        yield ("BroadcastTo" if x.dtype == result.dtype else "zeros"), [x], [wide]
    elif x.dtype != result.dtype:
        yield "cast", [x], outputs
    elif x.shape != result.shape or (order := _order(x)) == (wanted := _order(result)):
        into_window = result.nbytes < result.untyped_storage().nbytes()
        yield ("ViewCopy", [None, x], outputs) if into_window else ("clone", [x], outputs)
    else:
        views = (y.squeeze().permute(axes) for y, axes in ((x, order), (result, wanted)))
        yield "Transpose", *([view] for view in views), {"perm": tuple(map(order.index, wanted))}


def _order(x: Any) -> list[int]:
    """Of its axes in memory."""
    strides = x.squeeze().stride()
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


@_translates("stack")
def _stack(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    dim = arguments["dim"] % outputs[0].ndim
    yield "Concat", [x.unsqueeze(dim) for x in arguments["tensors"]], outputs, {"dim": dim}


@_translates("masked_fill")
def _masked_fill(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    yield "where", [without_repeats(arguments["mask"]), arguments["self"], None], outputs


@_translates("index index_put _index_put_impl")
def _indexing(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    """As whole rows that one list of indices picks."""
    x, indices = arguments["self"], arguments["indices"]
    if any(index is not None and index.dtype == torch.bool for index in indices):
        yield "where", [x.new_empty(x.shape, dtype=torch.bool), x, None], outputs
        return
    given = [index for index in indices if index is not None]
    picks = prod(torch.broadcast_shapes(*(index.shape for index in given)))
    rows = prod(n for n, index in zip(x.shape, indices, strict=False) if index is not None)
    table, flat = laid(x, rows, x.numel() // max(1, rows)), laid(given[0], picks)
    moved = laid(arguments.get("values", outputs[0]), picks, table.shape[1])
    if "values" in arguments:
        yield "IndexAdd", [table, flat, moved], [table], {"dim": 0}
    else:
        yield "GatherV2", [table, flat], [moved], {"dim": 0}


@_translates("histc bincount")
def _histogram(arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    flat = laid(arguments["self"], arguments["self"].numel())
    yield "sum", [flat], [laid(outputs[0], 1)], {"dim": (0,)}


def _by_table(name: str, arguments: Arguments, outputs: list[Any]) -> Iterator[Launched]:
    tensors, dim = _tensors(arguments), arguments.get("dim")
    if name in _FILLS or name in _RANDOM or name == "arange":
        yield (
            ("zeros" if name in _FILLS else "arange" if name == "arange" else "normal"),
            [],
            outputs,
        )
    elif name in _REDUCTIONS and len(tensors) == 1:
        axes = (
            range(tensors[0].ndim)
            if dim in (None, [])
            else dim
            if isinstance(dim, Sequence)
            else [dim]
        )
        if all(tensors[0].shape[axis] == 1 for axis in axes):
            yield "clone", tensors, outputs[:1]
        else:
            yield (
                _REDUCTIONS[name],
                tensors,
                outputs[:1],
                {"dim": tuple(a % tensors[0].ndim for a in axes)},
            )
    elif name in _ALONG_DIM:
        tensors = [x for x in tensors if x.numel()]
        attributes = {"dim": (dim or 0) % outputs[0].ndim} | {
            x: arguments[x] for x in arguments.keys() & {"k"}
        }
        yield _ALONG_DIM[name], tensors, outputs, attributes
    else:
        yield _RENAMED.get(name, name), list(map(without_repeats, tensors)), outputs[:1]


def rows_of(func: Any, args: Sequence[Any], kwargs: Arguments, result: Any) -> list[Row]:
    """None for a view."""
    full_name = func.overloadpacket.__name__
    name = full_name if full_name.endswith("__") else full_name.removesuffix("_")
    if func.is_view or name in _FREE:
        return []
    formal = func._schema.arguments
    arguments = {x.name: x.default_value for x in formal} | dict(kwargs)
    arguments |= {x.name: given for x, given in zip(formal, args, strict=False)}
    for parameter in formal:
        if parameter.is_out:
            del arguments[parameter.name]
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    if not any(isinstance(x, torch.Tensor) and x.is_meta and x.numel() for x in outputs):
        return []
    with torch._C._DisableTorchDispatch():
        if name in _TRANSLATIONS:
            return [Row(name, *x) for x in _TRANSLATIONS[name](arguments, outputs)]
        return [Row(name, *x) for x in _by_table(name, arguments, outputs)]
