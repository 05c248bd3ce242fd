"""Compiles a program for one device: its instructions, and the plan of memory that is kept."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

from ascendsim.configs.model import Device
from ascendsim.ops.stacks.triton.code.statements import Code
from ascendsim.ops.stacks.triton.compiler.machine import Steps, walk
from ascendsim.ops.stacks.triton.compiler.planning import MemoryPlan, plan_memory
from ascendsim.ops.stacks.triton.compiler.selection import select_instructions
from ascendsim.ops.stacks.triton.compiler.sharing import can_share
from ascendsim.ops.stacks.triton.compiler.sizes import Layout
from ascendsim.ops.stacks.triton.launch import Switches


class Compiled(NamedTuple):
    steps: Steps
    layout: Layout
    plan: MemoryPlan
    dropped: MemoryPlan | None  # The plan with multibuffer, if that did not fit.


_known: WeakKeyDictionary[Code, dict[Switches, tuple[Device, Compiled]]] = WeakKeyDictionary()


def compiled(code: Code, switches: Switches, device: Device) -> Compiled:
    own = _known.setdefault(code, {})
    if switches not in own or own[switches][0] is not device:
        own[switches] = device, _compile(code, switches, device)
    return own[switches][1]


def _compile(code: Code, switches: Switches, device: Device) -> Compiled:
    overlaps = device.triton.defaults == "overlapping"
    doubles = overlaps if switches.multibuffer is None else switches.multibuffer
    shares = overlaps if switches.shares_vector_work is None else switches.shares_vector_work
    steps = select_instructions(code, device)
    shares = shares and code.uses_cube and can_share(code, steps)
    peers = max(1, device.vector_cores // device.cube_cores) if shares else 1
    layout = Layout(walk(steps), device, peers)
    doubled = ["L1" if code.uses_cube else "UB"] * doubles
    plan = plan_memory(steps, layout, device, doubled, switches.loops_over_blocks)
    # Only the compiler for A2 and A3 tries again without multibuffer.
    if plan.fits or not (overlaps and any(x.pipes for x in plan.places.values())):
        return Compiled(steps, layout, plan, None)
    single = plan_memory(steps, layout, device, (), switches.loops_over_blocks)
    return Compiled(steps, layout, single, plan)
