"""Takes a kernel's variables apart into values of the code, for a loop or a branch to hand on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ascendsim.configs.errors import InputError
from ascendsim.ops.stacks.triton.code.statements import Value
from ascendsim.triton.language.memory import BlockPointer
from ascendsim.triton.language.tensors import builder, is_number, tensor, to_tensor


def _is_fixed(stride: tensor) -> bool:
    """A stride that is known now stays so, since it decides how a block is loaded."""
    return builder().constant_of(stride.handle) is not None


def values_of(variable: Any) -> list[Value]:
    if isinstance(variable, tensor) or is_number(variable):
        return [to_tensor(variable).handle]
    if isinstance(variable, BlockPointer):
        moving = [x for x in variable.strides if not _is_fixed(x)]
        return values_of((variable.base, variable.extents, variable.offsets, moving))
    items = variable if isinstance(variable, tuple | list) else ()
    return [value for item in items for value in values_of(item)]


def rebuilt(like: Any, values: Iterator[Value]) -> Any:
    """A variable of the same form, on other values."""
    if isinstance(like, tensor) or is_number(like):
        return to_tensor(like).holding(next(values))
    if isinstance(like, BlockPointer):
        base, extents, offsets = rebuilt((like.base, like.extents, like.offsets), values)
        strides = tuple(x if _is_fixed(x) else rebuilt(x, values) for x in like.strides)
        return replace(like, base=base, extents=extents, offsets=offsets, strides=strides)
    return tuple(rebuilt(x, values) for x in like) if isinstance(like, tuple | list) else like


def form_of(variable: Any) -> Any:
    """Equal for two variables of which either may be handed on."""
    if isinstance(variable, tensor) or is_number(variable):
        return repr(to_tensor(variable))
    if isinstance(variable, BlockPointer):
        strides = [builder().constant_of(x.handle) for x in variable.strides]
        return f"a block pointer to {variable.block_shape} with strides {strides}"
    return tuple(map(form_of, variable)) if isinstance(variable, tuple | list) else variable


def need_one_form(name: str, variables: Sequence[Any], where: str) -> None:
    first, second = map(form_of, variables)
    if first != second:
        raise InputError(
            f"{name} is {first} and then {second}, but it must keep its type {where}. Give it the "
            "same dtype and shape in both places."
        )
