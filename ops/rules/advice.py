"""Advice on tiles that are legal, but slow.

It names no mend, because the obvious one is often slower. A run simulates the mend it suggests.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.bursts import Bursts, bursts
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Region, Stage, walk
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.ops.rules.rule import HARDWARE, RuleSet

_WORTH_A_CORE_BYTES = 32 * 1024  # With less to move, launching a core costs more than it saves.


class Lowered(NamedTuple):
    stage: Stage  # The one that the tile is for.
    device: Device
    options: Options
    most_tiles: Callable[[], int]  # Of any tile. It takes a lowering, so it waits to be asked.

    @property
    def transfers(self) -> list[tuple[Region, int]]:
        """The transfers of the commonest class of tile, with how often a tile makes each."""
        commonest = max(self.stage.classes, key=lambda c: c.tiles * prod(c.shape))
        return [
            (region, times)
            for instruction, times in walk(commonest.body)
            for region in (*instruction.reads, instruction.write)
            if isinstance(region, Region)
        ]

    @property
    def tile_bytes(self) -> int:
        return sum(times * _bytes(region) for region, times in self.transfers)

    def cut_bursts(self) -> list[Bursts]:
        """Of transfers that matter and that a wider tile would lengthen."""
        total = self.tile_bytes
        return [
            bursts(region, self.device)
            for region, times in self.transfers
            if region.shape != region.view.shape and 5 * times * _bytes(region) >= total
        ]


def _bytes(region: Region) -> int:
    return prod(region.shape) * region.view.dtype.size_bytes


SPEED_ADVICE = RuleSet[Lowered]("Advice on speed")


@SPEED_ADVICE.rule("single_buffer", "warning", "advice", HARDWARE)
def room_to_double_buffer(at: Lowered) -> str | None:
    """There is room for two of each streamed buffer, so that transfers overlap compute."""
    streams = at.stage.tiles > at.stage.cores or any(times > 1 for _, times in at.transfers)
    if at.options.buffers == 1 or not streams:
        return None
    for memory in ("UB",) if at.stage.unit == "vector" else ("L1", "L0A", "L0B"):
        if all(len(b.addresses) == 1 for b in at.stage.buffers if b.memory == memory):
            return (
                f"{memory} has no room to double buffer this tile, so transfers and compute take "
                "turns."
            )
    return None


@SPEED_ADVICE.rule("short_burst", "warning", "advice", HARDWARE)
def long_bursts(at: Lowered) -> str | None:
    """Contiguous runs in global memory are at least half a 512-byte line."""
    line_bytes = at.device.transfer.line_bytes
    shortest = min((burst.run_bytes for burst in at.cut_bursts()), default=line_bytes)
    if 2 * shortest >= line_bytes:
        return None
    return f"Transfers move runs of only {shortest} B of a {line_bytes} B line, at extra cost."


@SPEED_ADVICE.rule("misaligned_burst", "warning", "advice", HARDWARE)
def aligned_bursts(at: Lowered) -> str | None:
    """Runs do not straddle lines so often that it costs a tenth more."""
    transfer = at.device.transfer
    for burst in at.cut_bursts():
        extra = burst.straddling * transfer.misaligned_burst_bytes / burst.run_bytes
        if extra > 0.1 and 2 * burst.run_bytes >= transfer.line_bytes:
            return (
                f"Runs of {burst.run_bytes:,} B straddle {transfer.line_bytes} B lines, which "
                f"costs about {extra:.0%} more."
            )
    return None


@SPEED_ADVICE.rule("idle_cores", "warning", "advice", HARDWARE)
def every_core_has_a_tile(at: Lowered) -> str | None:
    """Tiles large enough to share out leave no more than a fifth of the cores idle."""
    tiles, cores = at.stage.tiles, at.stage.cores
    if tiles >= 0.8 * cores or at.tile_bytes < 2 * _WORTH_A_CORE_BYTES or at.most_tiles() <= tiles:
        return None
    return f"Only {tiles} of {cores} {at.stage.unit} cores get a tile."


@SPEED_ADVICE.rule("uneven_wave", "warning", "advice", HARDWARE)
def even_waves(at: Lowered) -> str | None:
    """The last wave of tiles does not waste more than a fifth of the cores' time."""
    tiles, cores = at.stage.tiles, at.stage.cores
    waves = ceil_div(tiles, cores)
    if waves < 2 or tiles >= 0.8 * waves * cores:
        return None
    return (
        f"{tiles} tiles on {cores} cores leave {waves * cores - tiles} idle in the last of "
        f"{waves} waves."
    )
