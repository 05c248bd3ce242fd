"""The three jobs: simulate an op, validate or tune its tile, and compare products."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeGuard

from ascendsim.api import jobs
from ascendsim.api.explaining import Simulated
from ascendsim.api.kernel_tuner import DEFAULT_BUDGET_S
from ascendsim.api.kernel_verbs import KernelCall
from ascendsim.api.module_verbs import IN_MODEL, EagerRun
from ascendsim.api.operands import tensor_of
from ascendsim.api.path import Traceable
from ascendsim.api.profiles import DEFAULT_DEVICE as DEFAULT_DEVICE
from ascendsim.api.profiles import Profile as Profile
from ascendsim.api.profiles import current_profile as current_profile
from ascendsim.api.profiles import profile as profile
from ascendsim.api.profiles import record as record
from ascendsim.api.progress import shown
from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.configs.loader import DeviceLike, load_device, products, with_figures
from ascendsim.configs.model import Device
from ascendsim.ops.ir.binding import OPTION_NAMES, bind
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.options import (
    Tile,
    parse_count,
    parse_cube_tile,
    parse_flag,
    parse_options,
    parse_tile,
)
from ascendsim.ops.ir.program import Array
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.pypto.rules.call import judge
from ascendsim.reports.results.comparison import Comparison, Sweep, twin_notes
from ascendsim.reports.results.result import Result, RuleError, Verdict
from ascendsim.reports.results.tuning import Tuning
from ascendsim.reports.summary.records import Check
from ascendsim.simulator.measured.trust import order_notes

if TYPE_CHECKING:
    from concurrent.futures import Executor

MAX_SWEEP_POINTS = 10_000
MAX_TOP = 1000

Subject = str | Traceable | Callable[..., Any]  # An op's name, a kernel, or something of torch's.
_Posed = tuple[Problem, Tile | None, list[Array] | None]


def _pose(
    op: str,
    operands: Sequence[Any],
    device: DeviceLike,
    keywords: dict[str, Any],
    checking: bool = False,
) -> _Posed:
    declared, keywords = find_op(op), dict(keywords)
    options = parse_options(
        {
            name: keywords.pop(name)
            for name in OPTION_NAMES
            if name in keywords and name not in declared.keywords
        }
    )
    tile, cube_tile = keywords.pop("tile", None), keywords.pop("cube_tile", None)
    operands = [x if (tensor := tensor_of(x)) is None else tensor for x in operands]
    call, arrays = bind(
        declared, operands, keywords, ("device", "tile", "cube_tile", *OPTION_NAMES)
    )
    problem = Problem(call, load_device(device), options)
    # As in PyPTO both tiles may be set, and an op reads its own.
    own, other = (cube_tile, tile) if problem.rules.on_cube else (tile, cube_tile)
    if own is None and other is not None and (options.force or not checking):
        unit, key = ("cube", "cube_tile") if problem.rules.on_cube else ("vector", "tile")
        flag = key.replace("_", "-")
        raise InputError(f"{call} runs on the {unit} cores, so its tile is {key} (--{flag}).")
    parse = parse_cube_tile if problem.rules.on_cube else parse_tile
    return problem, None if own is None else parse(own), arrays


def _eager(subject: Any, operands: Sequence[Any], keywords: dict[str, Any]) -> EagerRun:
    """Keywords that are not ours go to the module or function."""
    if "torch" not in sys.modules:
        raise InputError(
            f"{excerpt(subject)} is no op's name. Decorate a kernel with @pypto.frontend.jit, or "
            "for a torch function, import torch."
        )
    from ascendsim.torch.recorder import record

    keywords = dict(keywords)
    own = {name: keywords.pop(name) for name in ("cache", "strict") if name in keywords}
    for name in keywords.keys() & {"tile", "cube_tile", *OPTION_NAMES}:
        raise InputError(f"a torch module runs as the vendor's library chooses. Leave {name} out.")
    fused = parse_flag("fused", keywords.pop("fused", False))
    options = parse_options({"cache": IN_MODEL.cache, "force": True} | own)
    return EagerRun(record(subject, operands, keywords), options, fused)


def _public(outcome: Simulated | Check) -> Result | Verdict:
    return Verdict(outcome) if isinstance(outcome, Check) else Result._of(outcome)


def simulate(
    op: Subject, *operands: Any, device: DeviceLike = DEFAULT_DEVICE, **keywords: Any
) -> Result:
    """Times an op or a kernel and, given arrays, computes its values through the same tiles.

    Operands are arrays, specs or Python scalars. Besides the op's own, the keywords are `tile` or
    `cube_tile` (a good one is chosen if neither is given), `cores`, `buffers`, `cache`,
    `l2_bypass`, `inplace`, `runtime`, `exact`, `force` and `strict`.
    Raises RuleError if `check` would not pass the call.

    A kernel is a jit function. With any spec among its operands, nothing is written.
    A torch module or function is only timed: a launch an op, or with `fused`, as a graph.
    """
    if isinstance(op, Traceable):
        result = KernelCall(op, operands, keywords).simulate(load_device(device))
    elif callable(op):
        result = _eager(op, operands, keywords).simulate(load_device(device))
    else:
        result = simulate_unlisted(op, operands, device, keywords)
    record(result)
    return result


def simulate_unlisted(
    op: str, operands: Sequence[Any], device: DeviceLike, keywords: dict[str, Any]
) -> Result:
    problem, tile, arrays = _pose(op, operands, device, keywords)
    with shown("simulating every instruction") as progress:
        outcome = jobs.simulate(problem, tile, arrays, progress)
    if isinstance(outcome, Check):
        raise RuleError(Verdict(outcome))
    return Result._of(outcome)


def check(
    op: Subject, *operands: Any, device: DeviceLike = DEFAULT_DEVICE, **keywords: Any
) -> Verdict:
    """Every finding on a call and its tile, and a tile that passes. Takes what `simulate` takes."""
    if isinstance(op, Traceable):
        return KernelCall(op, operands, keywords).check(load_device(device))
    if callable(op):
        return _eager(op, operands, keywords).check(load_device(device))
    problem, tile, _ = _pose(op, operands, device, keywords, checking=True)
    return Verdict(judge(problem, tile))


def tune(
    op: Subject,
    *operands: Any,
    device: DeviceLike = DEFAULT_DEVICE,
    top: int = 5,
    budget_s: float = DEFAULT_BUDGET_S,
    executor: Executor | None = None,
    **keywords: Any,
) -> Any:
    """The `top` fastest legal tiles of an op. A tile among the keywords is held against them.

    For a kernel, the best tiles and options that are found in `budget_s` seconds, and a patch.
    """
    if parse_count("top", top) > MAX_TOP:
        raise InputError(f"top is at most {MAX_TOP:,}, not {excerpt(top)}.")
    check_budget(budget_s)
    _check_executor(executor)
    if isinstance(op, Traceable):
        return KernelCall(op, operands, keywords).tune(load_device(device), budget_s, executor)
    if callable(op):
        return _eager(op, operands, keywords).tune(load_device(device), budget_s)
    problem, tile, _ = _pose(op, operands, device, keywords)
    with shown("tuning") as progress:
        found = jobs.tune(problem, top, tile, progress)
    if isinstance(found, Check):
        raise RuleError(Verdict(found))
    own = None if found.own is None else _public(found.own)
    results = [Result._of(simulated) for simulated in found.best]
    return Tuning(results, own, found.legal, found.simulated, found.best[0].explainer)


def check_budget(budget_s: Any) -> None:
    if not isinstance(budget_s, int | float) or not 0 < budget_s < inf:
        raise InputError(f"the budget is a number of seconds above 0, not {excerpt(budget_s)}.")


def named_devices(given: Iterable[DeviceLike] | DeviceLike | None) -> dict[str, Device]:
    """By name as given; the four products if none is."""
    listed = products() if given is None else given
    several = isinstance(listed, Iterable) and not isinstance(listed, str | Device)
    devices: dict[str, Device] = {}
    for one in listed if several else [listed]:  # type: ignore[union-attr]
        loaded = load_device(one)  # type: ignore[arg-type]
        name = loaded.name if isinstance(one, Device) else str(one)
        devices[name if devices.get(name, loaded) == loaded else f"{name} #{len(devices) + 1}"] = (
            loaded
        )
    if not devices:
        raise InputError(
            "no device is named. Name one, or leave devices out for all four products."
        )
    return devices


def _check_executor(executor: Executor | None) -> None:
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(f"executor is a concurrent.futures.Executor, not {excerpt(executor)}.")


def _compare_all(
    points: Sequence[dict[str, _Posed]], tuned: bool, executor: Executor | None
) -> list[Comparison]:
    work = [
        (problem, tile, tuned, arrays)
        for point in points
        for problem, tile, arrays in point.values()
    ]
    futures = [executor.submit(jobs.best_run, *job) for job in work] if executor else []
    outcomes: list[Simulated | Check] = []
    try:
        with shown("comparing") as progress:
            for number, job in enumerate(work):
                outcomes.append(futures[number].result() if futures else jobs.best_run(*job))
                progress(number + 1, len(work))
    finally:
        for future in futures[len(outcomes) :]:
            future.cancel()
    comparisons, remaining = [], iter(outcomes)
    for point in points:
        found = dict(zip(point, remaining, strict=False))
        problems = {name: posed[0] for name, posed in point.items()}
        call = next(iter(problems.values())).call
        comparisons.append(
            Comparison(
                str(call),
                {name: Result._of(x) for name, x in found.items() if not isinstance(x, Check)},
                {name: Verdict(x) for name, x in found.items() if isinstance(x, Check)},
                list(call.reading)
                + twin_notes({name: problem.device for name, problem in problems.items()})
                + order_notes([x.run for x in found.values() if not isinstance(x, Check)]),
            )
        )
    return comparisons


def compare(
    op: Subject,
    *operands: Any,
    devices: Iterable[DeviceLike] | None = None,
    tune: bool = False,
    executor: Executor | None = None,
    **keywords: Any,
) -> Comparison:
    """One call on several devices, by default the four products.

    Each runs on its own good tile, or with `tune` its best, unless a tile is given.
    """
    chosen = named_devices(keywords.pop("device", devices))
    _check_executor(executor)
    if isinstance(op, Traceable):
        return KernelCall(op, operands, keywords).compare(chosen, executor, tune)
    if callable(op):
        return _eager(op, operands, keywords).compare(chosen, DEFAULT_BUDGET_S * tune)
    point = {name: _pose(op, operands, device, keywords) for name, device in chosen.items()}
    return _compare_all([point], tune, executor)[0]


def sweep(
    op: str | Traceable | Callable[[Any], Traceable],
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
    kernel. Else `over` names what takes it: a kernel's parameter, or a device figure such as
    "memory.ub_bytes".
    """
    if not isinstance(over, str):
        raise InputError(f'over is a name, such as "N" or "ub_bytes", not {excerpt(over)}.')
    chosen = named_devices(keywords.pop("device", devices))
    _check_executor(executor)
    if isinstance(op, Traceable) and over in op.parameters and over not in keywords:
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
        if isinstance(op, str):
            points[value] = {name: _pose(op, filled, x, named) for name, x in on.items()}
        elif isinstance(subject, Traceable):
            points[value] = partial(
                KernelCall(subject, filled, named).compare, on, executor, tune, False
            )
        elif _is_module(subject):
            points[value] = partial(
                _eager(subject, filled, named).compare, on, DEFAULT_BUDGET_S * tune
            )
        else:
            raise InputError(f"{excerpt(op)} must give a kernel or a module for each value.")
    if not points:
        raise InputError("a sweep needs at least one value.")
    if isinstance(op, str):
        comparisons = _compare_all(list(points.values()), tune, executor)
    else:
        comparisons = []
        with shown("comparing") as progress:
            for compared in points.values():
                comparisons.append(compared())
                progress(len(comparisons), len(points))
    return Sweep(over, dict(zip(points, comparisons, strict=True)))


def _varies(given: object) -> TypeGuard[Callable[[Any], Any]]:
    """A class such as np.float16 can be called too, but it stands for a dtype."""
    return callable(given) and not (isinstance(given, type | Traceable) or _is_module(given))


def _is_module(given: Any) -> bool:
    return "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module)


def _what_if(device: Device, figure: str, value: float) -> Device:
    keys = [key for key in device.provenance if f".{key}".endswith(f".{figure}")]
    if len(keys) != 1:
        hint = "Sweep a letter that stands in a shape, or a key from `ascendsim devices NAME`."
        raise unknown("size or device figure", figure, keys or device.provenance, hint)
    return with_figures(device, {keys[0]: value}, "the sweep")
