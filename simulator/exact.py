"""Values in exact mode: each tile passes through its core's buffers, in timeline order.

Memory is poisoned until it is written, and again while it is being written, so a missing
dependency or two buffers that overlap corrupt the result.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ascendsim.ops.program import Array, Coordinate, Operand, Region, Source, Stage
from ascendsim.simulator.core import Event
from ascendsim.simulator.memory import (
    POISON,
    GlobalMemory,
    batched_shape,
    constant,
    coordinates,
    evaluate,
    window_of,
)


def run_exact(memory: GlobalMemory, stage: Stage, events: Sequence[Event]) -> None:
    on_chip = _OnChip(memory, stage)
    # An instruction reads when it starts and writes when it ends. At one instant, writes go first.
    times = np.array([event.end for event in events] + [event.start for event in events])
    under_way: dict[int, tuple[Array, Array]] = {}
    for number in map(int, np.argsort(times, kind="stable")):
        if number >= len(events):
            under_way[number - len(events)] = on_chip.start(events[number - len(events)])
        else:
            target, result = under_way.pop(number)
            target[...] = result


class _OnChip:
    def __init__(self, memory: GlobalMemory, stage: Stage) -> None:
        self.memory, self.stage, self.ones = memory, stage, (1,) * len(stage.tile)
        self.sizes: dict[tuple[str, int], int] = {}
        for buffer in stage.buffers:
            key, top = (buffer.memory, buffer.helper), max(buffer.addresses) + buffer.size_bytes
            self.sizes[key] = max(top, self.sizes.get(key, 0))
        self.memories: dict[tuple[int, str, int], Array] = {}

    def start(self, event: Event) -> tuple[Array, Array]:
        """Where the instruction's result goes, and what it is."""
        instruction, slots = event.instruction, iter(event.slots)

        def locate(x: Source) -> Array:
            if isinstance(x, Operand):
                return self._tile(x, event, next(slots))
            if isinstance(x, Region):
                return self.memory.tiles(x, event.position, self.ones, self.ones)
            if isinstance(x, Coordinate):
                return coordinates(x, event.position, self.ones, self.ones)
            return constant(x)

        result = evaluate(instruction, [locate(source) for source in instruction.reads])
        target = locate(instruction.write)
        result = (
            result.copy() if instruction.combine is None else instruction.combine(target, result)
        )
        if isinstance(instruction.write, Operand):
            target.view(f"i{target.itemsize}")[...] = -1
        return target, result

    def _tile(self, operand: Operand, event: Event, slot: int) -> Array:
        buffer = self.stage.buffers[operand.buffer]
        key = event.core, buffer.memory, buffer.helper
        if key not in self.memories:
            self.memories[key] = np.full(self.sizes[key[1:]], POISON, np.uint8)
        address = buffer.addresses[slot]
        space = self.memories[key][address : address + buffer.size_bytes]
        whole: Array = np.ndarray(
            batched_shape(operand.frame or operand.shape), operand.dtype.numpy, space
        )
        return whole if operand.frame is None else whole[window_of(operand, event.position)]
