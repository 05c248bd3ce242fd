"""The `profile` block: the device that Paddle calls and kernels run on, and their results."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ascendsim.api.arrays import ArrayCall, ArrayRecorder
from ascendsim.api.path import run
from ascendsim.configs.errors import unknown
from ascendsim.configs.loader import DEFAULT_DEVICE, DeviceLike, load_device
from ascendsim.configs.model import Device
from ascendsim.ops.ir.binding import OPTION_NAMES
from ascendsim.ops.ir.options import parse_flag, parse_options
from ascendsim.ops.ir.sites import Params
from ascendsim.ops.ir.subject import Subject
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.ops.stacks.pypto.rules.kernel import KernelRules
from ascendsim.reports.results.result import Result, RuleError


@dataclass
class Gate:
    """Has each kernel judged whole, with the branches that it does not take."""

    only_checks: bool = False  # Kernels are judged and computed, but not timed.
    judgements: list[Judgement] = field(default_factory=list)  # Of each launch, or each refusal.
    checked: dict[str, Kernel] = field(default_factory=dict)  # With `only_checks`, by their calls.
    stopped_by: RuleError | None = None  # It was raised for one of those, which tells its cause.
    unchecked: list[Exception] = field(default_factory=list)  # Why a launch got no verdict.
    launches: list[tuple[Kernel, Subject]] | None = None  # If a list, each is kept for tuning.
    params: Params = field(default_factory=dict)  # What the tuner was asked to search.
    asks_compiler: bool = False  # The real one, about each Triton kernel.


@dataclass
class Profile:
    """What ran inside one `with profile(...)` block."""

    device: Device
    options: dict[str, Any] = field(default_factory=dict)
    values: bool = True  # If not, a kernel's values wait until they are read, where they can.
    consulted: bool = False  # Whether the code inside has asked which device it is on.
    gate: Gate | None = None
    fuses: bool = False
    _results: list[Result] = field(default_factory=list)
    _recorders: set[ArrayRecorder] = field(default_factory=set)  # Of the calls among those.

    @cached_property
    def recorder(self) -> ArrayRecorder:
        """Notes the Paddle calls that are made in this block."""
        return ArrayRecorder(self.device, parse_options(self.options))

    @property
    def results(self) -> list[Result]:
        """A Paddle call's time depends on the calls around it, so it is settled when it is read."""
        for recorder in list(self._recorders):
            recorder.settle()
        return self._results

    @property
    def time_us(self) -> float:
        return sum(result.time_us for result in self.results)


class _Block(NamedTuple):
    profiles: tuple[Profile, ...]  # Those around it, and then its own.
    on_main_thread: bool
    process: int


_innermost: ContextVar[_Block | None] = ContextVar("profile", default=None)
_open: dict[int, _Block] = {}  # Of all threads, oldest first.


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _enclosing() -> tuple[tuple[Profile, ...], str]:
    """The profiles around the caller, and a warning if they are in doubt.

    Python gives a new thread none of its starter's context, so it joins the main thread's.
    """
    if (own := _innermost.get()) is not None:
        forked = "this call runs in another process than its profile, which will not list it."
        return own.profiles, forked * (own.process != os.getpid())
    blocks = [] if _on_main_thread() else list(_open.values())
    joined = next((block.profiles for block in reversed(blocks) if block.on_main_thread), ())
    doubt = (
        "another thread or task has a profile open, and this call is not in it. To join it, "
        "submit the work as contextvars.copy_context().run, or open a profile in this thread."
    )
    return joined, doubt * (len(blocks) > len(joined))


@contextmanager
def profile(
    device: DeviceLike | None = None, *, values: bool = True, fused: bool = False, **options: Any
) -> Iterator[Profile]:
    """Runs the Paddle calls and kernels inside on `device`, and lists their Results.

    A block on the main thread also covers the threads that work while it is open. With
    `values=False`, a kernel's `npu` outputs are computed only if something reads them. With
    `fused`, the Paddle calls are listed when the block ends, as one Result of their fused launches.
    """
    for name in options:
        if name not in OPTION_NAMES:
            raise unknown("keyword", name, OPTION_NAMES)
    parse_options(options)
    outer = current_profile()
    opened = Profile(
        outer.device if device is None else load_device(device),
        outer.options | options,
        values=parse_flag("values", values) and outer.values,
        gate=outer.gate,
        fuses=parse_flag("fused", fused),
    )
    block = _open[id(opened)] = _Block((*_enclosing()[0], opened), _on_main_thread(), os.getpid())
    token = _innermost.set(block)
    try:
        yield opened
        if opened.fuses and opened.recorder.launches:
            trace = replace(opened.recorder.trace(), fuses=True)
            opened.results.append(run(trace, Judgement(ok=True, compiles=False), opened.device))
    finally:
        del _open[id(opened)]
        _innermost.reset(token)


def current_profile() -> Profile:
    return (_enclosing()[0] or (Profile(load_device(DEFAULT_DEVICE)),))[-1]


def consulted_device() -> Device:
    """For code that may go on differently for knowing it."""
    opened = current_profile()
    opened.consulted = True
    return opened.device


def record(result: Result, call: ArrayCall | None = None) -> None:
    """Lists `result`, without its values, in every open profile. `call` is given by Paddle's."""
    profiles, doubt = _enclosing()
    if doubt:
        warnings.warn(doubt, RuntimeWarning, stacklevel=3)
    listed = result._with_outputs(None)
    for opened in profiles:
        if call and opened.fuses and opened.device == profiles[-1].device:
            opened.recorder.note(call, None)
            continue
        opened._results.append(listed)
        if call and not profiles[-1].fuses:
            opened._recorders.add(profiles[-1].recorder)
    if call and profiles and not profiles[-1].fuses:
        profiles[-1].recorder.note(call, listed)


def rules_in_force() -> KernelRules:
    """Those for a kernel that is called now."""
    opened = current_profile()
    return KernelRules(opened.device, parse_options({"runtime": "pypto"} | opened.options))
