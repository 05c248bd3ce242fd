"""An aten call, as the rows that the vendor's library would launch for it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from ascendsim.simulator.measured.library.optimisers import FOREACH_UNARY
from ascendsim.simulator.measured.library.table import rules, type_key
from ascendsim.torch import aten_layers, aten_moves
from ascendsim.torch.aten_elementwise import RENAMED, cast, elementwise
from ascendsim.torch.decompositions import STREAMING
from ascendsim.torch.routing import COPY, STAGING
from ascendsim.torch.rows import (
    Arguments,
    Launches,
    Row,
    Translation,
    flat,
    laid,
    read_as,
    storage_id,
    tensors_in,
    with_tensors,
)

UNINITIALISED = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided".split()
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FREE = "set _unsafe_view unsafe_split unsafe_split_with_sizes".split()
_CREATIONS = {
    "zeros": "zeros zeros_like new_zeros zero select_backward diagonal_backward diag_embed "
    "_efficientzerotensor",
    "OnesLike": "ones ones_like new_ones",
    "Fill": "full full_like new_full fill scalar_tensor eye",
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
_CAST_FIRST = "sum mean prod cumsum cumprod".split()  # To the dtype of their result.
_REAL_ONLY = "mm bmm addmm baddbmm mv addmv dot vdot convolution".split()
_CHANGE_A_TABLE = "ScatterElements", "IndexAdd"
_FOREACH = "_foreach_"
# What ends the library's name for it, on one list and on several.
_FOREACH_SUFFIXES = {
    **dict.fromkeys("add sub mul div pow maximum minimum".split(), ("Scalar", "List")),
    **dict.fromkeys("addcmul addcdiv lerp".split(), ("Scalar", "Scalar")),
    **dict.fromkeys([*FOREACH_UNARY, "norm", "zero", "copy"], ("", "")),
}
_FOREACH_RENAMED = {"clamp_min": "maximum", "clamp_max": "minimum"}
_FOREACH_TENSORS = 48  # op-plugin gives one kernel so many, over all its lists.


def _unknown(kind: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    yield kind, tensors_in(arguments), tensors_in(outputs)


def _creation(kind: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    yield kind, [], outputs


def _reduction(kind: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    x, dim = torch.atleast_1d(arguments["self"]), arguments.get("dim")
    axes = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    if all(x.shape[axis] == 1 for axis in axes):
        yield COPY, [read_as(x, *outputs[0].shape)], outputs[:1]
    else:
        if kind in _CAST_FIRST:
            x = yield from cast(x, outputs[0].dtype)
        yield kind, [x], outputs[:1], {"dim": tuple(axis % x.ndim for axis in axes)}


def _along_dim(kind: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    tensors = [x for x in tensors_in(arguments) if x.numel()]
    attributes = {"dim": (arguments.get("dim") or 0) % max(1, tensors[0].ndim)}
    if kind in _CAST_FIRST:
        tensors = [(yield from cast(tensors[0], outputs[0].dtype))]
    elif kind == "Concat":
        for place, x in enumerate(tensors):
            tensors[place] = yield from cast(x, outputs[0].dtype)
    elif kind in _CHANGE_A_TABLE:
        tensors[0] = yield from aten_moves.own_table(tensors[0], outputs[0])
    yield kind, tensors, outputs, attributes | {x: arguments[x] for x in arguments.keys() & {"k"}}


def _ranked(arguments: Arguments, outputs: list[Any]) -> Launches:
    """It sorts, and takes one element of each row."""
    dim = arguments.get("dim")
    x = flat(arguments["self"]) if dim is None else torch.atleast_1d(arguments["self"])
    dim = (dim or 0) % x.ndim
    yield "Sort", [x], [ordered := x.new_empty(x.shape)], {"dim": dim}
    yield STAGING, [read_as(ordered.narrow(dim, 0, 1), *outputs[0].shape)], outputs[:1]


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
    """A launch for each few tensors of one dtype. Without such a kernel, or on views, each tensor
    takes the plain op."""
    lists = [x for x in arguments.values() if isinstance(x, list | tuple) and tensors_in(x)]
    kernel, dtypes = _FOREACH_RENAMED.get(op, op), (x.dtype for x in lists[0])
    if kernel not in _FOREACH_SUFFIXES or not all(x.is_contiguous() for x in tensors_in(lists)):
        single = _translation("linalg_vector_norm" if op == "norm" else op, len(lists) > 1)
        for result, *tensors in zip(outputs, *lists, strict=True):
            named = dict(zip(("self", "src", "third"), tensors, strict=False))
            yield from (single or partial(_unknown, op))(named, [result])
        return
    in_place = storage_id(outputs[0]) == storage_id(lists[0][0])
    read = lists[1:] if op == "copy" else lists
    most = _FOREACH_TENSORS // (len(read) + (not in_place))
    kind = f"Foreach{kernel}{_FOREACH_SUFFIXES[kernel][len(lists) > 1]}"
    for dtype in dict.fromkeys(dtypes):
        places = [n for n, x in enumerate(lists[0]) if x.dtype == dtype and x.numel()]
        for some in (places[start : start + most] for start in range(0, len(places), most)):
            yield kind, [flat(x[n]) for x in read for n in some], [outputs[n] for n in some]


def _by_name(table: dict[str, Any]) -> dict[str, Translation]:
    return {name: x for names, x in table.items() for name in names.split()}


_RENAMED = _by_name({names: partial(elementwise, kind) for kind, names in RENAMED.items()})
_TRANSLATIONS = _RENAMED | _by_name({
    **{names: partial(_creation, kind) for kind, names in _CREATIONS.items()},
    **{names: partial(_reduction, kind) for kind, names in _REDUCTIONS.items()},
    **{names: partial(_along_dim, kind) for kind, names in _ALONG_DIM.items()},
    **aten_layers.TRANSLATIONS,
    **aten_moves.TRANSLATIONS,
    "histc bincount": _histogram, "aminmax _aminmax": _both_extremes, "polar": _polar,
    "median nanmedian kthvalue mode": _ranked,
    "glu glu_backward": _gated, "_fused_adam _fused_adamw": _fused_adam,
})  # fmt: skip


@cache
def _translation(name: str, has_other: bool) -> Translation | None:
    """An elementwise op that is in no table here may be in the library under its own name."""
    if name.startswith(_FOREACH):
        return partial(_foreach, name.removeprefix(_FOREACH))
    if has_other and name in _RENAMED:  # max and min of two tensors reduce nothing.
        return _RENAMED[name]
    if name not in _TRANSLATIONS and type_key(name) in rules() and _is_pointwise(name):
        return partial(elementwise, name)
    return _TRANSLATIONS.get(name)


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, x) for x in packet.overloads()) if packet else ()
    return any(torch.Tag.pointwise in x.tags for x in overloads)


@cache
def _is_free(func: Any) -> bool:
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return is_view or name_of(func) in (*_FREE, *UNINITIALISED)


@cache
def is_timed_whole(func: Any) -> bool:
    """By its kernels, or by its bytes if it only moves or maps elements."""
    name = name_of(func)
    schema = func._schema
    if not (schema.is_mutable or any("Tensor" in str(x.type) for x in schema.returns)):
        return True  # It makes no tensor.
    if func.namespace != "aten":
        return torch.Tag.pointwise in func.tags and func.namespace != "prims"
    is_known = _is_free(func) or _translation(name, False) is not None
    return is_known or name in STREAMING or _is_pointwise(name)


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


def keeps_layout(func: Any) -> bool:
    """op-plugin makes every other result contiguous, where torch follows the operands' strides."""
    name = name_of(func)
    return name in ("clone", "_to_copy", *UNINITIALISED) or name.endswith("_like")


def named_arguments(func: Any, args: Sequence[Any], kwargs: Arguments) -> dict[str, Any]:
    formal = func._schema.arguments
    given = {x.name: value for x, value in zip(formal, args, strict=False)} | dict(kwargs)
    return {x.name: given.get(x.name, x.default_value) for x in formal}


def written_by(func: Any, args: Sequence[Any], kwargs: Arguments) -> list[Any]:
    """The arguments whose elements it changes."""
    if not func._schema.is_mutable or torch.Tag.inplace_view in func.tags:
        return []
    arguments = named_arguments(func, args, kwargs)
    changed = (x for x in func._schema.arguments if x.alias_info and x.alias_info.is_write)
    return tensors_in([arguments[x.name] for x in changed])


def _as_real(x: Any) -> Any:
    """The cores hold a complex number as a pair."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def rows_of(func: Any, args: Sequence[Any], kwargs: Arguments, result: Any) -> list[Row]:
    """None for a view."""
    name = name_of(func)
    if _is_free(func):
        return []
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    if result is None:
        outputs = written_by(func, args, kwargs)
    if not any(x.is_meta and x.numel() for x in tensors_in(outputs)):
        return []
    arguments = named_arguments(func, args, kwargs)
    for parameter in func._schema.arguments:
        if parameter.is_out:
            del arguments[parameter.name]
    inputs = tensors_in(arguments)
    translation = _translation(name, "other" in arguments) or partial(_unknown, name)
    if any(x.is_complex() for x in inputs + tensors_in(outputs)):
        if name in _REAL_ONLY:
            raise ValueError(f"the cube has no complex {name}. Multiply .real and .imag apart.")
        is_mapped = torch.Tag.pointwise in func.tags or name in ("copy", "_to_copy")
        if is_mapped and name != "polar":  # Each real one meets a pair.
            arguments = with_tensors(lambda x: x if x.is_complex() else x[..., None], arguments)
        arguments, outputs = with_tensors(_as_real, (arguments, outputs))
    if inputs and not inputs[0].numel() and name != "cat" and result is not None:
        translation = partial(_creation, "zeros")  # Such as a sum of nothing.
    return [Row(name, *launch) for launch in translation(arguments, outputs)]
