"""The verbs. Each takes an op, a kernel or a module, and hands its trace to the one path."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeGuard

from ascendsim.api.comparing import compared
from ascendsim.api.path import judged, result_or_raise, verdict_of
from ascendsim.api.profiles import record
from ascendsim.api.subjects import Given, subject_of
from ascendsim.api.tuning import DEFAULT_BUDGET_S, tuned
from ascendsim.api.yardsticks import yardstick_of
from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.configs.loader import (
    DEFAULT_DEVICE,
    DeviceLike,
    load_device,
    named_devices,
    with_figures,
)
from ascendsim.configs.model import Device
from ascendsim.configs.system import System
from ascendsim.configs.system_loader import load_system, with_link_figures
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.options import parse_count, parse_flag
from ascendsim.ops.ir.sites import Params
from ascendsim.ops.ir.subject import Bindable, Need, Subject
from ascendsim.reports.results.comparison import Comparison, Sweep
from ascendsim.reports.results.result import Result, Verdict
from ascendsim.simulator.search.search import with_tile

if TYPE_CHECKING:
    from concurrent.futures import Executor

MAX_SWEEP_POINTS = 10_000
MAX_TOP = 1000
ON_ONE_DIE = "{} runs on one die, and uses no links. Leave system (--system) out."


def simulate(
    op: Given, *operands: Any, device: DeviceLike = DEFAULT_DEVICE, **keywords: Any
) -> Result:
    """Times an op or a kernel and, given arrays, computes its values through the same tiles.

    Operands are arrays, specs or Python scalars. Besides the op's own, the keywords are `tile` or
    `cube_tile` (a good one is chosen if neither is given), `cores`, `buffers`, `cache`,
    `l2_bypass`, `inplace`, `runtime`, `exact`, `force` and `strict`.
    Raises RuleError if `check` would not pass the call.

    A kernel is a jit function. With any spec among its operands, nothing is written.
    `against` holds it against the library: an op's name, that with a dict of its keywords, or a
    Result.
    A torch module or function is only timed: a launch an op, or with `fused`, as a graph.
    For a collective or a module, `system` says how the dies are linked.
    """
    chosen = load_device(device, _take_system(op, keywords))
    is_own = not isinstance(op, Bindable) or "against" in op.parameters
    against = None if is_own else keywords.pop("against", None)
    trace = subject_of(op, operands, keywords).trace(chosen, None, Need.VALUES)
    yardstick = None if against is None else yardstick_of(against, trace, chosen)
    result = result_or_raise(trace, chosen)
    result._run = replace(result._run, library=yardstick)
    record(result)
    return result


def _take_system(op: Given, keywords: dict[str, Any]) -> System | None:
    """Takes `system` out of the keywords, unless it is a kernel's own parameter."""
    if isinstance(op, Bindable) and "system" in op.parameters:
        return None
    if (system := keywords.pop("system", None)) is None:
        return None
    if isinstance(op, Bindable) or (isinstance(op, str) and not find_op(op).collective):
        raise InputError(ON_ONE_DIE.format("a kernel" if isinstance(op, Bindable) else op))
    return load_system(system)


def _take_devices(
    op: Given, devices: Iterable[DeviceLike] | None, keywords: dict[str, Any]
) -> dict[str, Device]:
    chosen, system = named_devices(keywords.pop("device", devices)), _take_system(op, keywords)
    return {name: load_device(device, system) for name, device in chosen.items()}


def check(
    op: Given,
    *operands: Any,
    device: DeviceLike = DEFAULT_DEVICE,
    compiler: bool = False,
    **keywords: Any,
) -> Verdict:
    """Every finding on a call and its tile, and a tile that passes. Takes what `simulate` takes.

    With `compiler`, the real compiler is asked about a Triton kernel too.
    """
    chosen = load_device(device, _take_system(op, keywords))
    subject = subject_of(op, operands, keywords, for_check=True)
    if parse_flag("compiler", compiler):
        subject = subject.asking_compiler()
    trace = subject.trace(chosen, None, Need.VERDICT_ALONE).with_kernels(with_tile)
    return verdict_of(trace, judged(trace, chosen), chosen)


def tune(
    op: Given,
    *operands: Any,
    device: DeviceLike = DEFAULT_DEVICE,
    top: int = 5,
    budget_s: float = DEFAULT_BUDGET_S,
    params: Any = None,
    executor: Executor | None = None,
    **keywords: Any,
) -> Any:
    """The `top` fastest legal tiles of an op. A tile among the keywords is held against them.

    For a kernel, the best tiles and options and a patch. `budget_s` only caps that search.
    `params` names constants or constexprs to search too, or maps each to its values.
    """
    if parse_count("top", top) > MAX_TOP:
        raise InputError(f"top is at most {MAX_TOP:,}, not {excerpt(top)}.")
    check_budget(budget_s)
    check_executor(executor)
    chosen = load_device(device, _take_system(op, keywords))
    subject = subject_of(op, operands, keywords).searching(parse_params(params))
    return tuned(subject, chosen, top, budget_s, executor)


def parse_params(given: Any) -> Params:
    """A name, several, or a mapping from each to its values or to None."""
    names = [given] if isinstance(given, str) else given or ()
    if not (isinstance(names, Iterable) and all(isinstance(name, str) for name in names)):
        example = '["BLOCK"] or {"BLOCK": [512, 1024]}'
        raise InputError(f"params is such as {example}, and not {excerpt(given)}.")
    found: dict[str, tuple[Any, ...] | None] = dict.fromkeys(names)
    for name, values in given.items() if isinstance(given, Mapping) else ():
        listed = (
            values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
        )
        plain = (x.item() if hasattr(x, "item") else x for x in islice(listed, MAX_TOP + 1))
        found[name] = None if values is None else tuple(plain)
        if len(found[name] or ()) > MAX_TOP:
            raise InputError(f"{name} has over {MAX_TOP:,} values. List fewer.")
    return found


def check_budget(budget_s: Any) -> None:
    if not isinstance(budget_s, int | float) or not 0 < budget_s < inf:
        raise InputError(f"the budget is a number of seconds above 0, not {excerpt(budget_s)}.")


def check_executor(executor: Executor | None) -> None:
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(f"executor is a concurrent.futures.Executor, not {excerpt(executor)}.")


def compare(
    op: Given,
    *operands: Any,
    devices: Iterable[DeviceLike] | None = None,
    tune: bool = False,
    executor: Executor | None = None,
    **keywords: Any,
) -> Comparison:
    """One call on several devices, by default the four products.

    Each runs on its own good tile, or with `tune` its best, unless a tile is given.
    """
    chosen = _take_devices(op, devices, keywords)
    check_executor(executor)
    return compared([(subject_of(op, operands, keywords), chosen)], tune, executor, Need.VALUES)[0]


def sweep(
    op: Given,
    *operands: Any | Callable[[Any], Any],
    over: str,
    values: Iterable[float],
    devices: Iterable[DeviceLike] | None = None,
    tune: bool = False,
    executor: Executor | None = None,
    **keywords: Any,
) -> Sweep:
    """`compare` at each of `values`.

    Operands that are functions are called with the value, and so is a function that builds a
    kernel. Else `over` names what takes it: a kernel's parameter, a collective's "dies", or a
    figure of the device or its system, such as "memory.ub_bytes".
    """
    if not isinstance(over, str):
        raise InputError(f'over is a name, such as "N" or "ub_bytes", not {excerpt(over)}.')
    chosen = _take_devices(op, devices, keywords)
    check_executor(executor)
    if over in _open_parameters(op, operands) and over not in keywords:
        keywords[over] = lambda value: value
    sized, points = any(map(_varies, (op, *operands, *keywords.values()))), dict[float, Any]()
    for given in values if isinstance(values, Iterable) else [values]:
        if not isinstance(given, Real) or not abs(given) < inf:
            raise InputError(f"a sweep's values are single numbers, not {excerpt(given)}.")
        if len(points) >= MAX_SWEEP_POINTS:
            raise InputError(f"a sweep has at most {MAX_SWEEP_POINTS:,} values. Take fewer.")
        value = given.item() if hasattr(given, "item") else given
        subject, *filled = [x(value) if _varies(x) else x for x in (op, *operands)]
        named = {name: x(value) if _varies(x) else x for name, x in keywords.items()}
        on = {name: x if sized else _what_if(x, over, value) for name, x in chosen.items()}
        if _varies(op) and not (isinstance(subject, Bindable | Subject) or _is_module(subject)):
            raise InputError(f"{excerpt(op)} must give a kernel or a module for each value.")
        points[value] = subject_of(subject, filled, named), on
    if not points:
        raise InputError("a sweep needs at least one value.")
    # An op gives values at each point, but a kernel would overwrite its operands.
    need = Need.VALUES if isinstance(op, str) else Need.VERDICT
    comparisons = compared(list(points.values()), tune, executor, need)
    return Sweep(over, dict(zip(points, comparisons, strict=True)))


def _open_parameters(op: Given, operands: Sequence[Any]) -> Collection[str]:
    if isinstance(op, Bindable):
        return list(op.parameters)[len(operands) :]
    return find_op(op).keywords if isinstance(op, str) and find_op(op).collective else ()


def _varies(given: object) -> TypeGuard[Callable[[Any], Any]]:
    """A class such as np.float16 can be called too, but it stands for a dtype."""
    return callable(given) and not (isinstance(given, type | Bindable) or _is_module(given))


def _is_module(given: Any) -> bool:
    return "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module)


def _what_if(device: Device, figure: str, value: float) -> Device:
    known = device.provenance | device.system.provenance
    keys = [key for key in known if f".{key}".endswith(f".{figure}")]
    keys = [key for key in keys if key in device.provenance] or keys
    if len(keys) != 1:
        hint = "Sweep a letter that stands in a shape, or a key from `ascendsim devices NAME`."
        raise unknown("size or device figure", figure, keys or known, hint)
    if keys[0] not in device.provenance:
        return load_device(device, with_link_figures(device.system, {keys[0]: value}, "the sweep"))
    return with_figures(device, {keys[0]: value}, "the sweep")
