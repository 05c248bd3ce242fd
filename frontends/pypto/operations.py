"""PyPTO's ops: each is checked on its nominal shapes and recorded on its valid ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ascendsim.configs.errors import InputError, unknown
from ascendsim.ops.ir.binding import bind
from ascendsim.ops.ir.op import BROADCASTS, Call, MeaninglessCallError, Op, find_op
from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.tensors import Shape, Spec, View, with_extent
from ascendsim.ops.ir.trace import Use
from ascendsim.ops.ir.valid import is_empty, valid_call, views_of
from ascendsim.ops.stacks.pypto.compiler.graphs import Logical
from ascendsim.ops.stacks.pypto.compiler.overhang import (
    Overhang,
    is_elementwise,
    is_summed_over,
    of_result,
)
from ascendsim.ops.stacks.pypto.compiler.refusals import By, NotModelledError, refuse
from ascendsim.ops.stacks.pypto.compiler.surface import check_call, check_tile, parameter_named
from ascendsim.pypto import settings
from ascendsim.pypto.enums import CastMode, DataType, SaturationMode, own_dtype
from ascendsim.pypto.failures import forgiving
from ascendsim.pypto.scalars import Element, SymbolicScalar, ceildiv, is_run_time, need_constants
from ascendsim.pypto.tensors import Extents, Tensor
from ascendsim.pypto.tracer import Tracer, active, surveying
from ascendsim.pypto.windows import laid_out, scalar_tensor, window
from ascendsim.pypto.writes import before_write

_SCALARS_A_LINE = 4  # Past this, a line's scalar goes through memory, so its iterations stay equal.

_MAY_BE_SYMBOLIC = ("fill_value", "diagonal", "valid_shape", "offsets")

Given = dict[str, Any]


def _plain(given: Any) -> Any:
    if isinstance(given, Element):
        return float(given.value) if own_dtype(given.dtype).kind == "f" else int(given.value)
    if isinstance(given, list | tuple):
        return tuple(map(_plain, given))
    if isinstance(given, DataType):
        return own_dtype(given)
    if type(given).__name__ == "dtype":
        refuse("call", f"A dtype is one of PyPTO's, such as pypto.DT_FP32, not {given}.")
    if isinstance(given, np.ndarray) or (
        not isinstance(given, Tensor) and hasattr(given, "data_ptr")
    ):
        raise InputError(
            "an op is given an array from outside. Pass it to the kernel as an argument."
        )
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
    for keyword, value in keywords.items():
        if (name := parameter_named(op, keyword)) is None:
            raise unknown(f"keyword of {op.name}", keyword, op.parameters)
        given[name] = value
    return {name: given[name] for name in op.parameters if name in given}


def _used(tracer: Tracer, call: Call, tile: Tile | None, typed: bool) -> tuple[Spec, ...]:
    """The nominal results. Equal calls are noted once for each line."""
    now = settings.current.get()
    site = now.cube_site if call.op.cube_tiled else now.site
    key = call.op, repr((call.arguments, call.keywords)), tile, tracer.builder.source, site
    if key not in tracer.uses:
        use = Use(call, tile, tracer.line, typed, site)
        tracer.uses[key] = use, ()
        tracer.on_use(use)
        tracer.uses[key] = use, call.op.geometry(call).outputs
    return tracer.uses[key][1]


def _through_memory(
    tracer: Tracer, op: Op, given: Given, elements: Mapping[str, Element]
) -> dict[str, Tensor]:
    moved = {}
    like = next((given[name] for name in op.uniform if isinstance(given.get(name), Tensor)), None)
    for name in op.scalars if op.in_kernel.axes is BROADCASTS.axes and op.uniform else ():
        value = given.get(name)
        if like is None and name in elements and isinstance(given.get("condition"), Tensor):
            typed = Spec(given["condition"]._nominal, own_dtype(elements[name].dtype))
            moved[name] = scalar_tensor(tracer, elements[name].value, typed)
        elif like is not None and isinstance(value, int | float):
            if not (isinstance(value, int) or like._held.dtype.kind == "f"):
                continue
            seen = tracer.scalars.setdefault(f"{tracer.builder.source} {op.name} {name}", set())
            varies = isinstance(value, SymbolicScalar) and settings.current.get().in_loop
            if not varies and len(seen) < _SCALARS_A_LINE:
                seen.add(value)
            elif varies or value not in seen:
                moved[name] = scalar_tensor(tracer, value, like._spec)
    return moved


def _dtype_of_elements(op: Op, given: Given, moved: Mapping[str, Tensor]) -> Given:
    """Where only Elements say what dtype the op works in, that dtype as a keyword."""
    dtypes = {tensor._spec.dtype for tensor in moved.values()}
    has_tensor = any(isinstance(given.get(name), Tensor) for name in op.uniform)
    return {"dtype": dtypes.pop()} if len(dtypes) == 1 and not has_tensor else {}


def _added(tracer: Tracer, call: Call, tile: Tile | None) -> tuple[View, ...]:
    builder, first = tracer.builder, len(tracer.builder.nodes)
    builder.tile = tile
    try:
        results = builder.add(call)
    except MeaninglessCallError as error:
        shapes = ", ".join(str(list(seen.shape)) for seen in call.tensors)
        raise InputError(
            f"{call.op.name} cannot run on the valid shapes {shapes}. {error}"
        ) from None
    tracer.recorded(builder.nodes[first:])
    return results


def _as_compiled(tracer: Tracer, op: Op, given: Given, typed: bool) -> Logical:
    """Applies the compiler's rules, and gives the result's place in its graph."""
    tensors: dict[str, list[Tensor]] = {}
    for name, value in given.items():
        items = value if isinstance(value, list | tuple) else (value,)
        if items and isinstance(items[0], Tensor):
            tensors[name] = [x for x in items if isinstance(x, Tensor)]
        elif name not in _MAY_BE_SYMBOLIC:
            need_constants(items, f"{op.name}'s {name}", _mend_for(op, name))
    check_call(op, given, tensors, typed)
    check_tile(op, given, settings.current.get().tile)
    for name in op.operands[: 1 + (len(op.uniform) > 1)] if not op.variadic else ():
        if isinstance(given.get(name), tuple) and name in tensors:
            raise InputError(f"{op.name} is given several tensors as {name}. Unpack them first.")
        if given.get(name, 0) is None and name not in op.optional:
            raise InputError(f"{op.name} is given None as {name}. Does a helper lack its return?")
    for name, own in tensors.items():
        stays_in_memory = name == op.in_kernel.in_memory
        if not stays_in_memory and any(is_run_time(n) for tensor in own for n in tensor._shape):
            message = (
                f"{op.name} takes a whole tensor with a DYNAMIC axis. Take views of constant shape "
                "in a pypto.loop, or annotate the axis STATIC."
            )
            refuse("dynamic", message, By.NEW if op.name == "cast" else By.BOTH)
    tracer.graphs.runs_on("cube" if op.cube_tiled else "vector", tracer.builder.scope)
    return tracer.graphs.result([x._read(tracer) for own in tensors.values() for x in own])


def _mend_for(op: Op, name: str) -> str:
    if name in op.scalars:
        return "Make a tensor of it with pypto.full."
    return "Give a constant, and the rest as valid_shape." * (name in ("size", "shape"))


def _overhang(
    tracer: Tracer, given: Given, nominal: Call, held: Call, run: Call
) -> Overhang | None:
    """That of the op's result. An op that would mix it into valid elements is an error."""
    tensors = [x for name in nominal.op.operands if isinstance(x := given.get(name), Tensor)]
    own = [tensor._overhang for tensor in tensors]
    if not tensors or (run is held and not any(own)):
        return None
    if is_elementwise(nominal):
        carried = [tracer.graphs.is_carried(tensor._logical) for tensor in tensors]
        return of_result(held, run, nominal, own, carried, tracer.line)
    if own[0] and is_summed_over(own[0], nominal):
        tracer.wrong(*own[0].mistake("reduces over", tracer.line.where))
    return own[0]


def apply(op: Op, given: Given, valid: Mapping[str, Any] | None = None) -> Any:
    """`valid` are keywords that differ for the valid part."""
    tracer, now, roles = active(), settings.current.get(), op.in_kernel
    tracer.locate()
    elements = {name: value for name, value in given.items() if isinstance(value, Element)}
    logical = _as_compiled(tracer, op, given, bool(elements))
    given = {n: x if isinstance(x, SymbolicScalar) else _plain(x) for n, x in given.items()}
    moved = _through_memory(tracer, op, given, elements)
    # A scalar that goes through memory is judged as any scalar of its type.
    typed = _dtype_of_elements(op, given, moved)
    as_scalars = [name for name in moved if typed or name not in elements]
    typical = {name: 1 if isinstance(given[name], int) else 1.0 for name in as_scalars}
    given = {name: moved[name] if name in moved else _plain(x) for name, x in given.items()}
    updated = given.get(roles.updates)
    if isinstance(updated, Tensor):
        if updated._home and updated._home.storage != updated._held.storage:
            raise NotModelledError(
                f"{op.name} updates a view whose source was overwritten after the view was taken. "
                "Take the view again."
            )
        before_write(tracer, updated, updated._held)
        tracer.updated.add(updated._held.storage)
    nominal = bind(op, (), _mapped(given, lambda tensor: tensor._spec))[0]
    held = bind(op, (), _mapped(given, lambda tensor: tensor._held) | dict(valid or {}))[0]

    pairs = zip(op.operands, nominal.arguments, strict=True)
    judged = Call(
        op, tuple(typical.get(name, x) for name, x in pairs), {**nominal.keywords, **typed}
    )
    tile = now.cube_tile if op.cube_tiled else now.tile
    if roles.short_tile and now.tile:
        tile = (*now.tile, *nominal.tensors[-1].shape[len(now.tile) :])
    judged = roles.judged(judged, held) if roles.judged else judged
    outputs = _used(tracer, judged, tile, bool(elements))
    tracer.bodies.add(judged, tile, logical.sources, logical)

    call = valid_call(nominal, held, tracer.warn)
    overhang = _overhang(tracer, given, nominal, held, call)
    if is_empty(call) or (not call.tensors and 0 in call.keywords.get("size", ())):
        empty = (Spec((0,) * len(x.shape), x.dtype) for x in outputs)
        results = tuple(map(tracer.builder.allocate, empty))
    else:
        results = _added(tracer, call, tile)
    if isinstance(updated, Tensor):
        logical.made_in, updated._logical = -1, logical
        return updated
    operands = {seen.storage for seen in views_of(held)}
    made = [
        Tensor._of(
            result.padded(max(1, len(result.shape))),
            output.shape or (1,),
            window=result.storage in operands,
        )
        for result, output in zip(results, outputs, strict=True)
    ]
    for tensor in made:
        tensor._logical = logical
        if overhang:
            before = tensor._nominal if is_elementwise(nominal) else nominal.tensors[0].shape
            tensor._overhang = overhang.kept_in(before, tensor._nominal)
    made = [tensor if tensor._fresh else tensor._keep_as_it_is() for tensor in made]
    return made[0] if len(made) == 1 else tuple(made)


def function_of(name: str) -> Callable[..., Any]:
    op = find_op(name)

    def function(*arguments: Any, **keywords: Any) -> Any:
        alpha = keywords.pop("alpha", None) if name in ("add", "sub") else None
        given = _by_name(op, arguments, keywords)
        if alpha is not None:
            refuse("call", f"{name} has no alpha. Multiply the operand by it.", By.NEW)
            given["other"] = given["other"] if alpha == 1 else given["other"] * alpha
        return apply(op, given)

    function.__name__ = function.__qualname__ = name.rpartition(".")[2]
    return forgiving(function)


@forgiving
def cast(input: Tensor, dtype: DataType, mode: Any = None, satmode: Any = None) -> Any:
    plain = mode in (None, CastMode.CAST_NONE) and satmode in (None, SaturationMode.OFF)
    if plain and isinstance(input, Tensor) and dtype is input.dtype:
        return input
    return apply(
        find_op("cast"), {"input": input, "out_dtype": dtype, "mode": mode, "satmode": satmode}
    )


_ceil = function_of("ceil")


def ceil(*arguments: Any, **keywords: Any) -> Any:
    """In 0.1.0 this was the name of ceildiv."""
    if len(arguments) != 2 or not all(isinstance(x, int) for x in arguments):
        return _ceil(*arguments, **keywords)
    refuse("call", "ceil takes one tensor. To divide and round up, call pypto.ceildiv.", By.LATER)
    return ceildiv(*arguments)


def _valid(shape: Extents, valid_shape: Extents | None) -> Shape:
    valid_shape = None if surveying() else valid_shape
    return tuple(
        int(max(0, min(int(n), m))) for n, m in zip(shape, valid_shape or shape, strict=False)
    )


@forgiving
def full(
    size: Extents, fill_value: Any, dtype: DataType, *, valid_shape: Extents | None = None
) -> Any:
    given = {"size": size, "fill_value": fill_value, "dtype": dtype}
    return apply(find_op("full"), given, {"size": _valid(size, valid_shape)})


def _filler(name: str) -> Callable[..., Any]:
    def function(*size: Any, dtype: DataType | None = None) -> Any:
        if size and isinstance(size[-1], DataType):
            refuse("call", f"{name} takes its dtype by keyword. Write dtype={size[-1].name}.")
            size, dtype = size[:-1], size[-1]
        shape = size[0] if len(size) == 1 and not isinstance(size[0], int) else size
        return apply(find_op(name), {"size": shape, "dtype": dtype})

    return forgiving(function)


zeros, ones = _filler("zeros"), _filler("ones")


@forgiving
def expand_clone(input: Tensor, shape: Extents, *, valid_shape: Extents | None = None) -> Any:
    if not isinstance(input, Tensor):
        raise InputError("expand_clone needs a tensor.")
    valid = _valid(shape, valid_shape)
    for axis in range(-1, -min(input.dim, len(valid)) - 1, -1):
        if input._nominal[axis] != 1:
            valid = with_extent(valid, axis % len(valid), min(valid[axis], input._held.shape[axis]))
    within = tuple(map(min, input._nominal[::-1], valid[::-1]))[::-1]
    source = window(active(), input, None, None, within)
    source._shape = input.shape
    return apply(find_op("expand_clone"), {"input": source, "shape": shape}, {"shape": valid})


@forgiving
def fillpad(
    input: Tensor | None = None, mode: str = "constant", value: Any = 0, x: Tensor | None = None
) -> Any:
    """Fills what lies between the valid shape and the nominal one."""
    tensor = x if input is None else input
    if not isinstance(tensor, Tensor):
        raise InputError("fillpad needs a tensor.")
    if tensor._overhang:
        tracer = active()
        tracer.wrong(*tensor._overhang.mistake("pads round", tracer.locate().where))
    if 0 in tensor._held.shape:
        return full(tensor.shape, value, tensor.dtype)
    given = {"input": laid_out(tensor), "mode": mode, "value": value}
    return apply(find_op("fillpad"), given, {"valid_shape": tensor._held.shape})
