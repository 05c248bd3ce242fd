"""The two software stacks: how each casts, shares loads, splits work and launches it."""

from __future__ import annotations

from dataclasses import dataclass

from ascendsim.ops.ir.options import Options


@dataclass(frozen=True, slots=True)
class Stack:
    promotes: bool  # It computes fp16 in fp32, and hands the unrounded result to the next op.
    shares_loads: bool  # The multiplies of one mL1 x nL1 block load their operands once.
    splits_every_panel: bool  # split_k makes a part of each panel, and not just enough parts.
    dispatches: bool  # Its stages are made into tasks for on-chip CPUs. Else barriers part them.
    library_routines: bool  # It reorders and scales as the library's general routines do.
    batch: int  # How many instances of blocks may be under way together.


_STACKS = {
    "static": Stack(
        promotes=False,
        shares_loads=True,
        splits_every_panel=False,
        dispatches=False,
        library_routines=True,
        batch=1024,
    ),
    "pypto": Stack(
        promotes=True,
        shares_loads=False,
        splits_every_panel=True,
        dispatches=True,
        library_routines=False,
        batch=128,
    ),
}


def stack_of(options: Options) -> Stack:
    """`static` imitates the vendor's library, and `pypto` PyPTO's compiler and runtime."""
    return _STACKS[options.runtime]
