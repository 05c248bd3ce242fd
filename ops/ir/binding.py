"""Turns what a user passes into a Call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import takewhile
from typing import Any

import numpy as np

from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.ops.ir.op import Argument, Call, Op
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec, spec

OPTION_NAMES = tuple(option.name for option in fields(Options) if option.name != "form")


def signature(op: Op) -> str:
    def shown(name: str) -> str:
        if name in op.keywords and not op.keywords[name].required:
            return f"{name}={op.keywords[name].default!r}"
        return f"{name}=None" if name in op.optional else name

    return f"{op.name}({', '.join(map(shown, op.parameters))})"


def make_call(op: Op, /, *arguments: Argument, **keywords: Any) -> Call:
    """A call from arguments that are already parsed."""
    defaults = {name: keyword.default for name, keyword in op.keywords.items()}
    return Call(op, arguments + (None,) * (len(op.operands) - len(arguments)), defaults | keywords)


def bind(
    op: Op, positional: Sequence[Any], named: Mapping[str, Any], others: Sequence[str] = ()
) -> tuple[Call, list[Array] | None]:
    """The call, and its tensors' values if every one of them has values.

    `others` are the keywords that the caller takes for itself, to offer for a misspelt one.
    """
    usage = f"The call is {signature(op)}."
    for name in named:
        if name not in op.parameters:
            raise unknown("keyword", name, (*op.parameters, *others), usage)
    # A keyword given by name gives up its place: gather(x, index, dim=1) is gather(x, 1, index).
    places = [name for name in op.parameters if name not in named]
    at = places.index("out_dtype") if "out_dtype" in places else len(positional)
    if at < len(positional) and (
        _is_tensor(positional[at]) or isinstance(positional[at], list | tuple)
    ):
        places.append(places.pop(at))  # It was left out.
    if op.variadic in places:
        positional = _with_list(op, places, positional)
    given = dict(zip(places, positional, strict=False))
    misplaced = any(isinstance(given.get(name), Spec | np.ndarray) for name in op.keywords)
    if len(positional) > len(places) or misplaced:
        raise InputError(f"{op.name} does not take these {len(positional)} operands. {usage}")
    given |= named
    if given.get(op.variadic) is not None:
        given |= _spread(op, given[op.variadic])

    needed = [name for name in op.operands if name not in op.optional]
    needed += [name for name, keyword in op.keywords.items() if keyword.required]
    if missing := [name for name in needed if given.get(name) is None]:
        raise InputError(f"{op.name} needs {' and '.join(missing)}. {usage}")

    # Elsewhere None means all axes, so it must not quietly mean this op's default one.
    if "dim" in op.keywords and given.get("dim", 0) is None and op.keywords["dim"].default:
        raise InputError(f"{op.name} acts on one axis, so dim cannot be None. Flatten it first.")
    keywords = {
        name: keyword.parse(name, given[name])
        for name, keyword in op.keywords.items()
        if given.get(name) is not None
    }
    values = [_operand(op, name, given.get(name)) for name in op.operands]
    arguments = [spec(v.shape, v.dtype) if isinstance(v, np.ndarray) else v for v in values]
    if op.operands and not any(isinstance(argument, Spec) for argument in arguments):
        raise InputError(f"{op.name} needs a tensor among its operands. {usage}")
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    has_values = not any(isinstance(value, Spec) for value in values)
    return make_call(op, *arguments, **keywords), arrays if has_values else None


def _with_list(op: Op, places: Sequence[str], positional: Sequence[Any]) -> Sequence[Any]:
    """Tensors that stand one after another where a list belongs become that list."""
    start = places.index(op.variadic)
    later = sum(name in op.operands for name in places[start + 1 :])
    stop = start + len(list(takewhile(_is_tensor, positional[start:]))) - later
    if stop <= start:
        return positional
    return [*positional[:start], positional[start:stop], *positional[stop:]]


def _is_tensor(given: Any) -> bool:
    return isinstance(given, Spec) or (
        hasattr(given, "__array__") and not isinstance(given, np.generic | type)
    )


def _spread(op: Op, given: Any) -> dict[str, Any]:
    names = [name for name in op.operands if name.partition("[")[0] == op.variadic]
    tensors = given if isinstance(given, list | tuple) else [given]
    if not 1 <= len(tensors) <= len(names):
        raise InputError(
            f"{op.name}'s {op.variadic} must be 1 to {len(names)} tensors, not {len(tensors)}."
        )
    if any(tensor is None for tensor in tensors):
        raise InputError(f"{op.name}'s {op.variadic} holds None. Give an array or a spec for each.")
    return dict(zip(names, tensors, strict=False))


def _operand(op: Op, name: str, given: Any) -> Argument | Array:
    if given is None or isinstance(given, Spec):
        return given
    if isinstance(given, np.generic) and given.dtype.kind in "fiubV":
        given = given.item()
    if isinstance(given, int | float):
        if name not in op.scalars:
            raise InputError(
                f"{op.name}'s {name} must be a tensor, not the number {excerpt(given)}. "
                "Give an array or a spec, such as 1024:fp16."
            )
        if isinstance(given, int) and given.bit_length() > 128:
            raise InputError(f"no dtype can hold {excerpt(given)}. Use a smaller scalar.")
        return given + 0 if isinstance(given, bool) else given
    if hasattr(given, "__array__") and not isinstance(given, np.ma.MaskedArray):
        return np.asarray(given)
    raise InputError(
        f"{op.name}'s {name} must be a plain NumPy array, a spec or a number, not {excerpt(given)}."
    )
