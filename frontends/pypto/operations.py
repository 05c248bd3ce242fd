"""PyPTO's ops: each is checked on its nominal shapes and recorded on its valid ones."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, unknown
from ascendsim.ops.binding import bind
from ascendsim.ops.catalogue.valid_parts import on_valid_part
from ascendsim.ops.op import Call, MeaninglessCallError, Op, find_op
from ascendsim.ops.options import Tile
from ascendsim.ops.problem import Problem
from ascendsim.ops.tensors import Shape, Spec, View, with_extent
from ascendsim.pypto import settings
from ascendsim.pypto.enums import DataType, ReLuType, TransMode, own_dtype
from ascendsim.pypto.launch import Launch, active
from ascendsim.pypto.scalars import Element, SymbolicScalar
from ascendsim.pypto.tensors import Extents, Tensor
from ascendsim.pypto.windows import before_write, copy_of, laid_out, scalar_tensor, view
from ascendsim.reports.result import RuleError, Verdict
from ascendsim.simulator.checking import judge, passes

# Names that PyPTO's source gives to parameters, where its pages say otherwise.
_FIRST = ("input", "input_tensor", "a", "self", "base", "first", "input1", "x")
_SECOND = ("other", "second", "input2")
_RENAMED = {"dims": "perm", "padding": "pad", "dtype": "dstDataType"}
_UPDATED = {"scatter_update": "input", "atomic_add": "dst"}
_UPDATING_A_COPY = ("scatter", "index_add", "index_add_ub")
_BROADCASTING = ("elementwise", "normalisation")
_SCALARS_A_LINE = 4  # Past this, a line's scalar goes through memory, so its iterations stay equal.

Given = dict[str, Any]


def _plain(given: Any) -> Any:
    if isinstance(given, Element):
        return float(given.value) if own_dtype(given.dtype).kind == "f" else int(given.value)
    if isinstance(given, list | tuple):
        return tuple(map(_plain, given))
    if isinstance(given, DataType):
        return own_dtype(given)
    return int(given) if isinstance(given, SymbolicScalar) else given


def _mapped(given: Given, change: Callable[[Tensor], Any]) -> Given:
    def each(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(each, value))
        return change(value) if isinstance(value, Tensor) else value

    return {name: each(value) for name, value in given.items()}


def _by_name(op: Op, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Given:
    given = dict(zip(op.parameters, arguments, strict=False))
    if len(given) < len(arguments):
        raise InputError(
            f"{op.name} takes {', '.join(op.parameters)}, and got {len(arguments)} arguments."
        )
    for name, value in keywords.items():
        if name not in op.parameters:
            first = name in _FIRST or (op.name, name) == ("lrelu", "other")
            place = 0 if first else 1 if name in _SECOND else len(op.parameters)
            renamed = op.parameters[place] if place < len(op.parameters) else _RENAMED.get(name)
            if renamed not in op.parameters:
                raise unknown(f"keyword of {op.name}", name, op.parameters)
            name = renamed
        given[name] = value
    return {name: given[name] for name in op.parameters if name in given}


def _judged(
    launch: Launch, op: Op, given: Given, tile: Tile | None, typed: bool
) -> tuple[Spec, ...]:
    """The nominal results. Equal calls are judged once for each line."""
    signature = [(name, _signature(value)) for name, value in given.items()]
    key = op, tile, launch.builder.source, *signature
    if key not in launch.verdicts:
        nominal = _mapped(given, lambda tensor: tensor._spec)
        problem = Problem(bind(op, (), nominal)[0], launch.device, launch.options)
        if not passes(problem, tile) or tile is None or problem.geometry is None:
            raise RuleError(Verdict(judge(problem, tile)))
        found = problem.call_findings + problem.tile_findings(tile) + problem.compile_advice(tile)
        launch.warn(f for f in found if not (typed and "Element" in f.message))
        launch.verdicts[key] = problem.geometry.outputs
    outputs: tuple[Spec, ...] = launch.verdicts[key]
    return outputs


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value._nominal, value._held.dtype, value._held.format
    if isinstance(value, tuple):
        return tuple(map(_signature, value))
    if isinstance(value, np.ndarray) or hasattr(value, "data_ptr"):
        raise InputError(
            "an op is given an array from outside. Pass it to the kernel as an argument."
        )
    return repr(value)  # So that 2 and 2.0 differ.


def _agreed(tensors: Sequence[Tensor], axes: Sequence[Sequence[int | None]]) -> dict[int, View]:
    """Each row of `axes` names, for each tensor, an axis that they share. Its data is valid only
    as far as it is in all of them."""
    views = [tensor._held for tensor in tensors]
    for shared in axes:
        places = [
            (n, a) for n, a in enumerate(shared) if a is not None and tensors[n]._nominal[a] > 1
        ]
        for n, axis in places:
            whole = tensors[n]._nominal[axis]
            extent = min(views[m].shape[a] for m, a in places if tensors[m]._nominal[a] == whole)
            views[n] = views[n].narrowed(axis % tensors[n].dim, 0, extent)
    return dict(zip(map(id, tensors), views, strict=True))


def _index_cut(dim: int, table: Tensor, index: Tensor, *source: Tensor) -> dict[int, View]:
    """An index counts only where the source is valid, and off `dim`, where the table is."""
    axis, held = dim % table.dim, index._held
    reach = with_extent(table._held.shape, axis, held.shape[axis])
    shape = tuple(map(min, held.shape, reach, *(tensor._held.shape for tensor in source)))
    views = {id(tensor): tensor._held for tensor in (table, *source)}
    return views | {id(index): held.sliced((0,) * index.dim, shape)}


def _concatenated(launch: Launch, parts: Sequence[Tensor], dim: int) -> Sequence[Tensor]:
    """The parts that hold anything."""
    holding = [n for n, part in enumerate(parts) if 0 not in part._held.shape]
    for n, part in enumerate(parts[: max(holding, default=0)]):
        if n not in holding or part._held.shape[dim] < part._nominal[dim]:
            launch.trap(
                "concat_gap",
                f"Input {n} of concat is valid for only {list(part._held.shape)} of {part.shape}. "
                "Here the later inputs close the gap; on the chip they may not. Use pypto.fillpad.",
            )
    return tuple(parts[n] for n in holding) or parts


def _without_overhang(given: Given) -> Given:
    """For judging an atomic_add whose source is partly valid: only that part must lie inside."""
    src, dst, offsets = map(given.get, ("src", "dst", "offsets"))
    if not (isinstance(src, Tensor) and isinstance(dst, Tensor) and isinstance(offsets, tuple)):
        return given
    if src._held.shape == src._nominal or not src.dim == dst.dim == len(offsets):
        return given
    inside = Tensor._of(src._held, list(map(min, src._nominal, dst._nominal)))
    return given | {"src": inside, "offsets": (0,) * src.dim}


def _valid_views(op: Op, given: Given, tensors: list[Tensor]) -> dict[int, View]:
    axes: list[list[int | None]] = []
    if all(tensor._held.shape == tensor._nominal for tensor in tensors):
        pass
    elif op.family == "matmul":
        a_k, b_k = -2 if given["a_trans"] else -1, -1 if given["b_trans"] else -2
        extras = len(tensors) - 2
        axes = [[a_k, b_k, *[None] * extras], [None, -3 - b_k, *[-1] * extras]]
        axes += [[axis, axis, *[None] * extras] for axis in range(tensors[0].dim - 2)]
    elif op.family == "quantization":  # The factors lack one axis.
        kept = [a for a in range(tensors[0].dim) if a != given["axis"] % tensors[0].dim]
        axes = [[axis, *[n] * (len(tensors) - 1)] for n, axis in enumerate(kept)]
    elif op.name == "prelu":
        axes = [[1, 0]] if tensors[0].dim > 1 else []
    elif op.family in _BROADCASTING or op.name.endswith("interleave"):
        axes = [
            [-n if n <= t.dim else None for t in tensors]
            for n in range(1, 1 + max(t.dim for t in tensors))
        ]
    elif op.name == "concat":
        along = given.get("dim", 0) % tensors[0].dim
        axes = [[axis] * len(tensors) for axis in range(tensors[0].dim) if axis != along]
    elif op.name in ("gather", "scatter", "scatter_"):
        return _index_cut(given["dim"], *tensors)
    elif op.name.startswith("index_add"):
        along = given["dim"] % tensors[0].dim
        axes = [[None, 0, a] if a == along else [a, None, a] for a in range(tensors[0].dim)]
    elif op.family == "index" and len(tensors) > 1:  # The indices and the source go together.
        axes = [[None, *(0 for _ in tensors[1:])]]
        if op.name != "index_select":  # So do the rows of the table and of the source.
            rows = tensors[-1].dim - 1 if op.name == "index_put_" else 1
            axes += [[-n, *[None] * (len(tensors) - 2), -n] for n in range(1, rows + 1)]
    return _agreed(tensors, axes) if axes else {id(tensor): tensor._held for tensor in tensors}


def _through_memory(
    launch: Launch, op: Op, given: Given, elements: Mapping[str, Element]
) -> dict[str, Tensor]:
    moved = {}
    like = next((given[name] for name in op.uniform if isinstance(given.get(name), Tensor)), None)
    for name in op.scalars if op.family == "elementwise" and op.uniform else ():
        value = given.get(name)
        if like is None and name in elements and isinstance(given.get("condition"), Tensor):
            typed = Spec(given["condition"]._nominal, own_dtype(elements[name].dtype))
            moved[name] = scalar_tensor(launch, elements[name].value, typed)
        elif like is not None and isinstance(value, int | float):
            seen = launch.scalars.setdefault(f"{launch.builder.source} {op.name} {name}", set())
            if len(seen) < _SCALARS_A_LINE:
                seen.add(value)
            elif value not in seen and (isinstance(value, int) or like._held.dtype.kind == "f"):
                moved[name] = scalar_tensor(launch, value, like._spec)
    return moved


def apply(op: Op, given: Given, valid: Mapping[str, Any] | None = None) -> Any:
    """`valid` are keywords that differ for the valid part."""
    launch, now = active(), settings.current.get()
    launch.locate()
    elements = {name: value for name, value in given.items() if isinstance(value, Element)}
    given = {name: _plain(value) for name, value in given.items()}
    # A scalar that goes through memory is judged as any scalar of its type.
    moved = _through_memory(launch, op, given, elements)
    judged = given | {
        name: x if name in elements else type(given[name])(1) for name, x in moved.items()
    }
    given |= moved
    tile = now.cube_tile if op.family == "matmul" else now.tile
    if op.name == "index_put_" and now.tile and isinstance(given.get("values"), Tensor):
        tile = (*now.tile, *given["values"]._nominal[len(now.tile) :])  # Its page lets it be short.
    if op.name == "atomic_add":
        judged = _without_overhang(judged)
    nominal = _judged(launch, op, judged, tile, bool(elements))

    if op.name == "concat":
        given["tensors"] = _concatenated(launch, given["tensors"], given.get("dim", 0))
    elif op.name == "topk":
        axis = -1 if given.get("dim") is None else given["dim"]
        valid = {"k": min(given["k"], given["input"]._held.shape[axis])}
    tensors: list[Tensor] = []
    _mapped(given, tensors.append)
    updated = given.get(_UPDATED.get(op.name, op.parameters[0] * op.name.endswith("_")))
    if isinstance(updated, Tensor):
        before_write(launch, updated, updated._held)
    views = _valid_views(op, given, tensors)
    call: Call | None = None
    if not any(0 in seen.shape for seen in views.values()) and 0 not in (valid or {}).get(
        "size", ()
    ):
        call = bind(op, (), _mapped(given, lambda tensor: views[id(tensor)]) | dict(valid or {}))[0]
        if tensors and tensors[0]._held.shape != tensors[0]._nominal:
            call = on_valid_part(call, tensors[0]._nominal)
    if call is None or any(0 in seen.shape for seen in call.tensors):
        if op.name == "pad":  # The padding is valid even where nothing else is.
            x = tensors[0]
            sizes = zip(x._held.shape, nominal[0].shape, x._nominal, strict=True)
            grown = [held + new - old for held, new, old in sizes]
            return full(nominal[0].shape, given.get("value", 0), x.dtype, valid_shape=grown)
        results = tuple(
            launch.builder.allocate(Spec((0,) * len(x.shape), x.dtype)) for x in nominal
        )
        if op.name in _UPDATING_A_COPY:  # There is nothing to put in.
            results = (copy_of(launch, given["input"]._held),)
    else:
        builder, first = launch.builder, len(launch.builder.nodes)
        builder.tile = tile
        try:
            results = builder.add(call)
        except MeaninglessCallError as error:
            shapes = ", ".join(str(list(seen.shape)) for seen in views.values())
            raise InputError(
                f"{op.name} cannot run on the valid shapes {shapes}. {error}"
            ) from None
        launch.recorded(builder.nodes[first:])
        if not tensors:
            launch.filled.add(results[0].storage)
    if isinstance(updated, Tensor):
        return updated
    held = {seen.storage for seen in views.values()}
    made = [
        Tensor._of(
            result.padded(max(1, len(result.shape))),
            output.shape or (1,),
            window=result.storage in held,
        )
        for result, output in zip(results, nominal, strict=True)
    ]
    made = [tensor if tensor._fresh else tensor._keep_as_it_is() for tensor in made]
    return made[0] if len(made) == 1 else tuple(made)


def function_of(name: str) -> Callable[..., Any]:
    op = find_op(name)

    def function(*arguments: Any, **keywords: Any) -> Any:
        return apply(op, _by_name(op, arguments, keywords))

    function.__name__ = function.__qualname__ = name.rpartition(".")[2]
    return function


def cast(input: Tensor, dtype: DataType, mode: Any = None, satmode: Any = None) -> Any:
    return apply(
        find_op("cast"), {"input": input, "out_dtype": dtype, "mode": mode, "satmode": satmode}
    )


def _valid(shape: Extents, valid_shape: Extents | None) -> Shape:
    return tuple(
        max(0, min(int(n), int(m))) for n, m in zip(shape, valid_shape or shape, strict=False)
    )


def full(
    size: Extents, fill_value: Any, dtype: DataType, *, valid_shape: Extents | None = None
) -> Any:
    given = {"size": size, "fill_value": fill_value, "dtype": dtype}
    return apply(find_op("full"), given, {"size": _valid(size, valid_shape)})


def _filler(name: str) -> Callable[..., Any]:
    def function(*size: Any, dtype: DataType | None = None) -> Any:
        if size and isinstance(size[-1], DataType):
            size, dtype = size[:-1], size[-1]
        shape = size[0] if len(size) == 1 and not isinstance(size[0], int) else size
        return apply(find_op(name), {"size": shape, "dtype": dtype})

    return function


zeros, ones = _filler("zeros"), _filler("ones")


def expand_clone(input: Tensor, shape: Extents, *, valid_shape: Extents | None = None) -> Any:
    if not isinstance(input, Tensor):
        raise InputError("expand_clone needs a tensor.")
    valid = _valid(shape, valid_shape)
    for axis in range(-1, -min(input.dim, len(valid)) - 1, -1):
        if input._nominal[axis] != 1:
            valid = with_extent(valid, axis % len(valid), min(valid[axis], input._held.shape[axis]))
    source = view(input, valid_shape=tuple(map(min, input._nominal[::-1], valid[::-1]))[::-1])
    return apply(find_op("expand_clone"), {"input": source, "shape": shape}, {"shape": valid})


def fillpad(
    input: Tensor | None = None, mode: str = "constant", value: Any = 0, x: Tensor | None = None
) -> Any:
    """Fills what lies between the valid shape and the nominal one."""
    tensor = x if input is None else input
    if not isinstance(tensor, Tensor):
        raise InputError("fillpad needs a tensor.")
    if 0 in tensor._held.shape:
        return full(tensor.shape, value, tensor.dtype)
    given = {"input": laid_out(tensor), "mode": mode, "value": value}
    return apply(find_op("fillpad"), given, {"valid_shape": tensor._held.shape})


def matmul(
    input: Tensor,
    mat2: Tensor,
    out_dtype: DataType,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: Mapping[str, Any] | None = None,
) -> Any:
    extra = dict(extend_params or {})
    for key in extra.keys() - set(_EXTEND_PARAMS):
        raise unknown("key of extend_params", key, _EXTEND_PARAMS)
    if c_matrix_nz:
        raise InputError("PyPTO's matmul does not support c_matrix_nz. Leave it False.")
    scale = extra.get("scale_tensor")
    if isinstance(scale, Tensor) and scale._held.dtype.size_bytes == 8:
        scale = _low_words(scale)
    given = {
        "input": input, "mat2": mat2, "bias": extra.get("bias_tensor"),
        "scale": scale if isinstance(scale, Tensor) else extra.get("scale") or None,
        "out_dtype": out_dtype, "a_trans": a_trans, "b_trans": b_trans,
        "relu": extra.get("relu_type") is ReLuType.RELU,
        "hf32": extra.get("trans_mode", TransMode.CAST_NONE) is not TransMode.CAST_NONE,
        "split_k": settings.current.get().split_k,
    }  # fmt: skip
    return apply(find_op("matmul"), given)


_EXTEND_PARAMS = ("bias_tensor", "scale", "scale_tensor", "relu_type", "trans_mode")


def _low_words(scales: Tensor) -> Tensor:
    """The fixpipe's scales are fp32 bits in the low half of 64-bit words."""
    wide = scales._held
    strides = tuple(2 * stride for stride in wide.strides)
    low = View(wide.shape, DType.FP32, wide.format, wide.storage, strides, 2 * wide.offset)
    return Tensor._of(low, scales.shape, window=True)
