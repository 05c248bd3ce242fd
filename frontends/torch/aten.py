"""An aten call, as the rows that the vendor's library would launch for it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from ascendsim.torch import aten_layers, aten_moves
from ascendsim.torch.rows import (
    Arguments,
    Launches,
    Row,
    Translation,
    flat,
    laid,
    tensors_in,
    with_tensors,
    without_repeats,
)

UNINITIALISED = "empty empty_like empty_strided new_empty new_empty_strided".split()
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FREE = "set _unsafe_view unsafe_split unsafe_split_with_sizes".split()
# By the library's type. One that it lacks takes the nearest in its arithmetic.
_ELEMENTWISE = {
    "sub": "rsub", "clip": "clamp hardtanh nan_to_num", "maximum": "max fmax clamp_min",
    "minimum": "min fmin clamp_max", "lrelu": "leaky_relu threshold hardsigmoid",
    "floor_div": "floor_divide", "bitwise_left_shift": "__lshift__ __ilshift__",
    "bitwise_right_shift": "__rshift__ __irshift__", "ne": "logical_xor", "sign": "sgn",
    "isfinite": "isinf isposinf isneginf", "mul": "native_dropout_backward _prelu_kernel",
    "silu": "hardswish elu celu softplus log_sigmoid_forward", "gelu": "mish", "pow": "xlogy",
    "Dropout": "native_dropout", "TanhGrad": "tanh_backward", "SigmoidGrad": "sigmoid_backward",
    "GeluGrad": "gelu_backward mish_backward",
    "ReluGrad": "threshold_backward leaky_relu_backward hardtanh_backward hardsigmoid_backward",
    "SiluGrad": "silu_backward hardswish_backward elu_backward softplus_backward "
    "log_sigmoid_backward",
}  # fmt: skip
_CREATIONS = {
    "zeros": "zeros zeros_like new_zeros zero ones ones_like new_ones full full_like new_full fill "
    "scalar_tensor eye select_backward diagonal_backward diag_embed",
    "normal": "rand rand_like randn randn_like normal uniform bernoulli randint randint_like "
    "random exponential",
    "arange": "arange linspace",
}
_REDUCTIONS = {
    "sum": "sum nansum count_nonzero", "mean": "mean", "prod": "prod", "amax": "amax max any",
    "amin": "amin min all", "argmax": "argmax", "argmin": "argmin",
    "var": "var std var_mean std_mean", "LpNorm": "linalg_vector_norm logsumexp",
}  # fmt: skip
_ALONG_DIM = {
    "Softmax": "_softmax _safe_softmax", "LogSoftmax": "_log_softmax",
    "SoftmaxGrad": "_softmax_backward_data", "LogSoftmaxGrad": "_log_softmax_backward_data",
    "cumsum": "cumsum", "cumprod": "cumprod", "Sort": "sort", "TopK": "topk", "Concat": "cat",
    "GatherElements": "gather", "GatherV2": "index_select embedding",
    "ScatterElements": "scatter scatter_add scatter_reduce", "IndexAdd": "index_add index_copy",
}  # fmt: skip
_FOREACH = "_foreach_"
# What ends the library's name for it, on one list and on several.
_FOREACH_SUFFIXES = {
    **dict.fromkeys("add sub mul div pow maximum minimum".split(), ("Scalar", "List")),
    **dict.fromkeys("addcmul addcdiv lerp".split(), ("Scalar", "Scalar")),
    **dict.fromkeys("abs exp log neg reciprocal sigmoid sqrt norm".split(), ("", "")),
}


def _spans(inputs: Sequence[Any], shape: Sequence[int]) -> bool:
    return all(
        shape[-n] == 1 or any(x.ndim >= n and x.shape[-n] == shape[-n] for x in inputs)
        for n in range(1, len(shape) + 1)
    )


def _elementwise(
    kind: str, arguments: Arguments, outputs: list[Any], all_results: bool = False
) -> Launches:
    given, outputs = tensors_in(arguments), tensors_in(outputs)
    inputs = list(map(without_repeats, given))
    for place, x in enumerate(given):  # If all are expanded, some must give the result its size.
        if not _spans(inputs, outputs[0].shape):
            inputs[place] = x
    yield kind, inputs, outputs if all_results else outputs[:1]


def _creation(kind: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    yield kind, [], outputs


def _reduction(kind: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    x, dim = torch.atleast_1d(arguments["self"]), arguments.get("dim")
    axes = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    if all(x.shape[axis] == 1 for axis in axes):
        yield "clone", [x], outputs[:1]
    else:
        yield kind, [x], outputs[:1], {"dim": tuple(axis % x.ndim for axis in axes)}


def _along_dim(kind: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    tensors = [x for x in tensors_in(arguments) if x.numel()]
    attributes = {"dim": (arguments.get("dim") or 0) % max(1, tensors[0].ndim)}
    yield kind, tensors, outputs, attributes | {x: arguments[x] for x in arguments.keys() & {"k"}}


def _histogram(arguments: Arguments, outputs: list[Any]) -> Launches:
    yield "sum", [flat(arguments["self"])], [laid(outputs[0], 1)], {"dim": (0,)}


def _both_extremes(arguments: Arguments, outputs: list[Any]) -> Launches:
    for kind, result in zip(("amin", "amax"), outputs, strict=True):
        yield from _reduction(kind, arguments, [result])


def _polar(arguments: Arguments, outputs: list[Any]) -> Launches:
    for kind, part in zip(("cos", "sin"), outputs[0].unbind(-1), strict=True):
        yield kind, [arguments["angle"].expand(part.shape)], [part]


def _gated(arguments: Arguments, outputs: list[Any]) -> Launches:
    kind = "SwiGluGrad" if "grad_output" in arguments else "swiglu"
    yield kind, tensors_in(arguments), outputs


def _fused_adam(arguments: Arguments, outputs: list[Any]) -> Launches:
    lists = (arguments[name] for name in ("self", "exp_avgs", "exp_avg_sqs", "grads"))
    for tensors in zip(*lists, strict=True):
        yield "ApplyAdamW", tensors, tensors[:3]


def _foreach(op: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    """One launch for each dtype, if the library has the kernel, and else one for each tensor."""
    lists = [x for x in arguments.values() if isinstance(x, list | tuple) and tensors_in(x)]
    if op not in _FOREACH_SUFFIXES:
        for result, *tensors in zip(outputs, *lists, strict=True):
            single = dict(zip(("self", "src"), tensors, strict=False))
            yield from _translation(op, False)(single, [result])
        return
    for dtype in dict.fromkeys(x.dtype for x in lists[0]):
        places = [n for n, x in enumerate(lists[0]) if x.dtype == dtype and x.numel()]
        inputs = [flat(tensors[n]) for tensors in lists for n in places]
        kind = f"Foreach{op}{_FOREACH_SUFFIXES[op][len(lists) > 1]}"
        yield kind, inputs, [outputs[n] for n in places]


def _by_name(table: dict[str, Any]) -> dict[str, Translation]:
    return {name: x for names, x in table.items() for name in names.split()}


_RENAMED = _by_name({names: partial(_elementwise, kind) for kind, names in _ELEMENTWISE.items()})
_TRANSLATIONS = _RENAMED | _by_name({
    **{names: partial(_creation, kind) for kind, names in _CREATIONS.items()},
    **{names: partial(_reduction, kind) for kind, names in _REDUCTIONS.items()},
    **{names: partial(_along_dim, kind) for kind, names in _ALONG_DIM.items()},
    **aten_layers.TRANSLATIONS,
    **aten_moves.TRANSLATIONS,
    "histc bincount": _histogram, "aminmax": _both_extremes, "polar": _polar,
    "glu glu_backward": _gated, "_fused_adam _fused_adamw": _fused_adam,
})  # fmt: skip


@cache
def _translation(name: str, has_other: bool) -> Translation:
    """An op that is in no table here goes to the library under its own name."""
    if name.startswith(_FOREACH):
        return partial(_foreach, name.removeprefix(_FOREACH))
    if has_other and name in _RENAMED:  # max and min of two tensors reduce nothing.
        return _RENAMED[name]
    return _TRANSLATIONS.get(name) or partial(_elementwise, name, all_results=True)


def name_of(func: Any) -> str:
    """An op in place has the name of the plain one."""
    name: str = func.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def is_composite(func: Any) -> bool:
    """Made of other aten calls, into which autograd splits it before we see it, if it runs."""
    has_parts = torch._C._dispatch_has_kernel(
        func.name()
    ) and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE)
    return bool(has_parts) and name_of(func) not in _TRANSLATIONS


def _named(func: Any, args: Sequence[Any], kwargs: Arguments) -> dict[str, Any]:
    formal = func._schema.arguments
    given = {x.name: value for x, value in zip(formal, args, strict=False)} | dict(kwargs)
    return {x.name: given.get(x.name, x.default_value) for x in formal}


def written_by(func: Any, args: Sequence[Any], kwargs: Arguments) -> list[Any]:
    """The arguments whose elements it changes."""
    if not func._schema.is_mutable or torch.Tag.inplace_view in func.tags:
        return []
    arguments = _named(func, args, kwargs)
    changed = (x for x in func._schema.arguments if x.alias_info and x.alias_info.is_write)
    return tensors_in([arguments[x.name] for x in changed])


def _as_real(x: Any) -> Any:
    """The cores hold a complex number as a pair."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def rows_of(func: Any, args: Sequence[Any], kwargs: Arguments, result: Any) -> list[Row]:
    """None for a view."""
    name = name_of(func)
    if func.is_view or torch.Tag.inplace_view in func.tags or name in (*_FREE, *UNINITIALISED):
        return []
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    if result is None:
        outputs = written_by(func, args, kwargs)
    if not any(x.is_meta and x.numel() for x in tensors_in(outputs)):
        return []
    arguments = _named(func, args, kwargs)
    for parameter in func._schema.arguments:
        if parameter.is_out:
            del arguments[parameter.name]
    inputs, translation = tensors_in(arguments), _translation(name, "other" in arguments)
    if any(x.is_complex() for x in inputs + tensors_in(outputs)):
        if torch.Tag.pointwise in func.tags and name != "polar":  # Each real one meets a pair.
            arguments = with_tensors(lambda x: x if x.is_complex() else x[..., None], arguments)
        arguments, outputs = with_tensors(_as_real, (arguments, outputs))
    if inputs and not inputs[0].numel() and name != "cat" and result is not None:
        translation = partial(_creation, "zeros")  # Such as a sum of nothing.
    return [Row(name, *launch) for launch in translation(arguments, outputs)]
