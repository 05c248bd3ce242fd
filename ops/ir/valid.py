"""A call on tensors that are valid only in part, as the call that runs on those parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ascendsim.ops.ir.op import Axes, Call, Warn
from ascendsim.ops.ir.tensors import Spec, View


def views_of(call: Call) -> list[View]:
    return [argument for argument in call.arguments if isinstance(argument, View)]


def with_views(call: Call, views: Iterable[View]) -> Call:
    others = iter(views)
    arguments = tuple(next(others) if isinstance(x, Spec) else x for x in call.arguments)
    return Call(call.op, arguments, call.keywords)


def is_empty(call: Call) -> bool:
    return any(0 in tensor.shape for tensor in call.tensors)


def agreed(nominal: Call, held: Call, axes: Axes) -> Call:
    """Data along an axis that tensors share is valid only as far as it is in all of them."""
    shapes, views = [tensor.shape for tensor in nominal.tensors], views_of(held)
    for shared in axes:
        places = [(n, a) for n, a in enumerate(shared) if a is not None and shapes[n][a] > 1]
        for n, axis in places:
            extent = min(views[m].shape[a] for m, a in places if shapes[m][a] == shapes[n][axis])
            views[n] = views[n].narrowed(axis % len(shapes[n]), 0, extent)
    return with_views(held, views)


def valid_call(nominal: Call, held: Call, warn: Warn) -> Call:
    """`held` has a view of the valid part for each tensor of `nominal`."""
    if all(a.shape == b.shape for a, b in zip(nominal.tensors, held.tensors, strict=True)):
        return held
    roles = nominal.op.in_kernel
    held = agreed(nominal, held, roles.axes(nominal))
    return roles.adjusted(nominal, held, warn) if roles.adjusted else held


def in_whole_groups(group: Callable[[Call], int]) -> Callable[[Call, Call, Warn], Call]:
    """For an op that makes one element of `group` neighbours: what is left over gives none."""

    def adjusted(nominal: Call, held: Call, warn: Warn) -> Call:
        (x, *others), size = views_of(held), group(held)
        return with_views(
            held, [x.narrowed(len(x.shape) - 1, 0, x.shape[-1] // size * size), *others]
        )

    return adjusted
