"""Values in exact mode: each tile passes through its core's buffers, in timeline order.

Memory is poisoned until it is written, and again while it is being written, so a missing
dependency or two buffers that overlap corrupt the result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ascendsim.ops.ir.program import (
    DISPATCH,
    SCALAR,
    Array,
    Coordinate,
    Operand,
    Region,
    Source,
    Stage,
)
from ascendsim.ops.ir.tensors import Indexed
from ascendsim.simulator.pipes.core import Event
from ascendsim.simulator.values.indexing import load_indexed, store_indexed
from ascendsim.simulator.values.memory import (
    POISON,
    GlobalMemory,
    batched_shape,
    constant,
    coordinates,
    evaluate,
    window_of,
)


def run_exact(
    memory: GlobalMemory, stage: Stage, events: Sequence[Event], hold_stores: bool = False
) -> list[Callable[[], None]]:
    """With `hold_stores`, the writes to global memory are left for the caller to do."""
    on_chip, held = _OnChip(memory, stage), []
    events = [x for x in events if x.instruction.pipe not in (SCALAR, DISPATCH)]
    # An instruction reads when it starts and writes when it ends. At one instant, writes go first.
    times = np.array([event.end for event in events] + [event.start for event in events])
    under_way: dict[int, Callable[[], None]] = {}
    for number in map(int, np.argsort(times, kind="stable")):
        if number >= len(events):
            under_way[number - len(events)] = on_chip.start(events[number - len(events)])
        elif hold_stores and isinstance(events[number].instruction.write, Region):
            held.append(under_way.pop(number))
        else:
            under_way.pop(number)()
    return held


class _OnChip:
    def __init__(self, memory: GlobalMemory, stage: Stage) -> None:
        self.memory, self.stage, self.ones = memory, stage, (1,) * len(stage.tile)
        self.sizes: dict[tuple[str, int], int] = {}
        # Here an element of 4 bits takes a byte, so such a stage's memories are twice as large.
        written = (x.write for x, _ in stage.instructions() if isinstance(x.write, Operand))
        self.spread = 2 if any(x.dtype.bits < 8 for x in written) else 1
        for buffer in stage.buffers:
            key = buffer.memory, buffer.helper
            top = self.spread * (max(buffer.addresses) + buffer.size_bytes)
            self.sizes[key] = max(top, self.sizes.get(key, 0))
        self.memories: dict[tuple[int, str, int], Array] = {}

    def start(self, event: Event) -> Callable[[], None]:
        """Reads and computes. What it returns does the writing."""
        instruction, slots = event.instruction, iter(event.slots)
        self.memory.cursor.source = instruction.source

        def locate(x: Source) -> Array:
            if isinstance(x, Operand):
                return self._tile(x, event, next(slots))
            if isinstance(x, Region):
                return self.memory.tiles(x, event.position, self.ones, self.ones)
            if isinstance(x, Coordinate):
                return coordinates(x, event.position, self.ones, self.ones)
            return constant(x)

        reads, write = instruction.reads, instruction.write
        batch = event.position, self.ones, self.ones
        if isinstance(reads[0], Region) and isinstance(reads[0].view, Indexed):
            inputs = [load_indexed(self.memory, reads[0], batch, list(map(locate, reads[1:])))]
        elif isinstance(reads[0], Region) and reads[0].picks:
            inputs = [self.memory.load_picks(reads[0].picks, write.shape, batch)]
        else:
            inputs = [locate(source) for source in reads]
        result = evaluate(instruction, inputs)
        if isinstance(write, Region) and isinstance(write.view, Indexed):
            indices, combine = [index.copy() for index in inputs[1:]], instruction.combine
            data = result.copy()

            def store() -> None:  # An index may be out of range, and others have started since.
                self.memory.cursor.source = instruction.source
                store_indexed(self.memory, write, batch, indices, combine, data)

            return store
        if isinstance(write, Region) and write.picks:
            return partial(
                self.memory.store_picks, write.picks, batch, result.copy(), instruction.combine
            )
        target = locate(write)
        result = (
            result.copy() if instruction.combine is None else instruction.combine(target, result)
        )
        if isinstance(write, Operand):
            target.view(f"i{target.itemsize}")[...] = -1
        return partial(np.copyto, target, result)

    def _tile(self, operand: Operand, event: Event, slot: int) -> Array:
        buffer = self.stage.buffers[operand.buffer]
        key = event.core, buffer.memory, buffer.helper
        if key not in self.memories:
            self.memories[key] = np.full(self.sizes[key[1:]], POISON, np.uint8)
        address = self.spread * buffer.addresses[slot]
        space = self.memories[key][address : address + self.spread * buffer.size_bytes]
        whole: Array = np.ndarray(
            batched_shape(operand.frame or operand.shape), operand.dtype.numpy, space
        )
        return whole if operand.frame is None else whole[window_of(operand, event.position)]
