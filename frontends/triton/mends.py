"""Mends that take another compilation or a simulation: a block size that fits, and its gain."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ascendsim.configs.errors import SimError
from ascendsim.configs.model import Device
from ascendsim.configs.units import duration
from ascendsim.ops.stacks.triton.compiler.compiled import Compiled, compiled
from ascendsim.ops.stacks.triton.launch import TritonKernel
from ascendsim.ops.stacks.triton.verdict import MULTIBUFFER_DROPPED, OVERFLOWS
from ascendsim.simulator.schedule.launches import cycles_alone
from ascendsim.triton.tracing import Settled

Changed = Callable[[dict[str, Any]], Settled]  # The same launch with other constexprs.
_MOST_HALVINGS = 24


def sizes_of(launch: Settled) -> dict[str, int]:
    """The constexprs that could be block sizes."""
    given = ((name, launch.arguments.compiled_as[name]) for name in launch.jit.source.constexprs)
    return {name: x for name, x in given if type(x) is int and x > 0}


def _excess(built: Compiled, with_multibuffer: bool) -> float:
    """Over 1 if it does not fit."""
    plan = built.dropped if with_multibuffer and built.dropped else built.plan
    return max([0, *(x.required_bytes / x.capacity_bytes for x in plan.usage.values())])


def _below(size: int) -> int:
    return 1 << (size - 1).bit_length() - 1


def fitting_sizes(
    launch: Settled, changed: Changed, device: Device, with_multibuffer: bool = False
) -> dict[str, int]:
    """The nearest powers of two that fit, or nothing. Each step shrinks what gains most."""

    def excess(sizes: dict[str, int]) -> float:
        try:
            other = changed(sizes) if sizes else launch
            return _excess(compiled(other.compiled[0], other.switches, device), with_multibuffer)
        except SimError:
            return float("inf")

    own, found, now = sizes_of(launch), dict[str, int](), excess({})
    # Names say which are block sizes. A head's width also sets a block's, but is not to be changed.
    blocks = [name for name in own if _is_named_as_a_block(name)]
    for names in filter(None, (blocks, list(own))):
        found, left = {}, now
        for _ in range(_MOST_HALVINGS):
            trials = [found | {x: _below(n)} for x in names if (n := (own | found)[x]) > 1]
            scored = sorted(((excess(x), n) for n, x in enumerate(trials)))
            if not scored or scored[0][0] == float("inf") or (scored[0][0] >= left and not found):
                break
            names = [
                x for x in names if any(x in trials[n] and e < left for e, n in scored)
            ] or names
            left, found = scored[0][0], trials[scored[0][1]]
            if left <= 1:
                return found
    return {}


def _is_named_as_a_block(name: str) -> bool:
    upper = name.upper()
    words = ("BLOCK", "TILE", "CHUNK", "ROWS", "SUB", "BLK")
    return any(x in upper for x in words) or (len(upper) == 2 and upper[0] == "B")


def settings_text(sizes: dict[str, Any]) -> str:
    return " and ".join(f"{name}={size}" for name, size in sizes.items())


def _with_room(device: Device) -> Device:
    memory = device.memory
    larger = {name: 2 * getattr(memory, name) for name in ("ub_bytes", "l1_bytes")}
    return device.model_copy(update={"memory": memory.model_copy(update=larger)})


def mends_of(
    launch: Settled, kernel: TritonKernel, changed: Changed, device: Device
) -> Iterator[tuple[str, str]]:
    """By the code of the finding that each goes with."""
    if kernel.code is None:
        return
    built = compiled(kernel.code, kernel.switches, device)
    if not built.plan.fits:
        sizes = fitting_sizes(launch, changed, device)
        mend = (
            f"It fits with {settings_text(sizes)}. Then the grid, or a loop, must cover the rest."
            if sizes
            else "No smaller constexpr makes it fit. Loop over parts of these blocks."
        )
        yield from ((code, mend) for code in OVERFLOWS.values())
    elif built.dropped:
        sizes, cost = fitting_sizes(launch, changed, device, with_multibuffer=True), ""
        if kernel.census and kernel.blocks:
            folded = replace(kernel, options=replace(kernel.options, exact=False))
            own, doubled = (cycles_alone(folded, x) for x in (device, _with_room(device)))
            cost = f"That costs about {duration(max(0, own - doubled) / device.clock_mhz)}. "
        mend = f"It is kept with {settings_text(sizes)}." if sizes else "Use smaller blocks."
        yield MULTIBUFFER_DROPPED, cost + mend
