"""One launch of a kernel: its ops are recorded, and run when a value is needed or it ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.graph import Builder, Node
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec, View
from ascendsim.simulator.kernels.marks import UNMARKED, Marks
from ascendsim.simulator.kernels.pieces import Binding, Piece, Stretch, WaveOf
from ascendsim.simulator.schedule.timing import run_stages
from ascendsim.simulator.values.memory import window
from ascendsim.simulator.values.run import run_values

MAX_KERNEL_OPS = 2_000_000
MAX_STRETCH_OPS = 200  # Longer straight code is cut, which bounds the cost of fusing it.


class Recording:
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options, self.builder = device, options, Builder()
        self.storages: dict[int, Array] = {}  # Those that hold data.
        self.uses = Counter[Piece]()
        self.waves: list[tuple[Piece, WaveOf]] = []
        self.after: list[list[int]] = []
        self.needed: set[int] = set()  # Storages read by an op that was not dead.
        self._kept: set[int] = set()
        self._cuts: list[int] = []
        self._ops_run = 0
        self._pieces: dict[Hashable, Piece] = {}
        self._writers: dict[int, Marks] = {}
        self._readers: dict[int, Marks] = {}

    def argument(self, spec: Spec, storage: Array) -> View:
        """A tensor whose bytes are the caller's `storage`."""
        view = self.builder.allocate(spec)
        self.storages[view.storage] = storage
        self._kept.add(view.storage)
        return view

    def cut(self) -> None:
        """Ends a stretch. PyPTO fuses nothing across the iterations of a loop."""
        count = len(self.builder.nodes)
        if count > (self._cuts[-1] if self._cuts else 0):
            self._cuts.append(count)

    def grew(self) -> None:
        count = len(self.builder.nodes)
        if self._ops_run + count > MAX_KERNEL_OPS:
            raise InputError(f"a launch may run {MAX_KERNEL_OPS:,} ops. Simulate fewer iterations.")
        if count - (self._cuts[-1] if self._cuts else 0) >= MAX_STRETCH_OPS:
            self.cut()

    def derives(self, result: int, origin: int) -> bool:
        """Whether the latest ops computed the storage `result` from the storage `origin`."""
        sources = {result}
        for node in reversed(self.builder.nodes[-MAX_STRETCH_OPS:]):
            if any(view.storage in sources for view in node.outputs):
                sources.update(view.storage for view in node.inputs)
        return origin in sources

    def values(self, view: View) -> Array:
        return window(self._storage(view.storage), view)

    def run(self, alive: set[int]) -> None:
        """Runs what is pending. `alive` are the storages that the kernel can still reach."""
        self.cut()
        nodes, self.builder.nodes = self.builder.nodes, []
        stretches = [nodes[start:stop] for start, stop in pairwise([0, *self._cuts])]
        self._cuts, self._ops_run = [], self._ops_run + len(nodes)
        kept, last_read = self._kept | alive, dict[int, int]()
        for number in reversed(range(len(stretches))):  # Backwards, so that dead ops drop out.
            live = []
            for node in reversed(stretches[number]):
                if any(view.storage in kept or view.storage in last_read for view in node.outputs):
                    live.append(node)
                    for view in node.inputs:
                        last_read.setdefault(view.storage, number)
            stretches[number] = live[::-1]
        self.needed |= last_read.keys() & self._kept
        rewritten = {view.storage for node in nodes for view in node.outputs} | alive

        def read_after(storage: int) -> bool:
            return storage in kept or last_read.get(storage, -1) > number

        for number, stretch in enumerate(stretches):  # noqa: B007  `read_after` uses it.
            if stretch:
                direct = list(_stored_directly(stretch, read_after))
                bindings = self._run(
                    Stretch(direct, lambda s: s in self.storages or read_after(s)), rewritten
                )
                for storage, _ in bindings:
                    if not read_after(storage):
                        for held in (self.storages, self._writers, self._readers):
                            held.pop(storage, None)

    def _storage(self, number: int) -> Array:
        if number not in self.storages:  # What was never written reads as zeros.
            self.storages[number] = np.zeros(self.builder.storage_bytes[number], np.uint8)
        return self.storages[number]

    def _run(self, stretch: Stretch, rewritten: set[int]) -> list[Binding]:
        piece = self._pieces.get(stretch.key)
        if piece is None:
            piece = self._pieces[stretch.key] = stretch.piece(self.device, self.options)
        self.uses[piece] += 1
        bindings, timing = stretch.bindings, piece.timing
        given = {
            view.storage: self._storage(bindings[view.storage].storage)[
                bindings[view.storage].offset_bytes :
            ]
            for view in piece.program.inputs
        }
        if self.options.exact:
            timing = run_stages(
                [stage.costed for stage in timing.stages], self.device, self.options, record=True
            )
        run_values(piece.program, timing, given, self.options.exact)

        scratch: dict[
            int, set[int]
        ] = {}  # The waves that wrote each storage of the lowering's own.
        for wave in piece.waves:
            number, before = len(self.waves), set[int]()
            for writing, views in ((False, wave.reads), (True, wave.writes)):
                for view in views:
                    if view.storage >= len(bindings):
                        writers = scratch.setdefault(view.storage, set())
                        writers.add(number) if writing else before.update(writers)
                    elif (
                        bindings[view.storage].storage in rewritten
                        or bindings[view.storage].storage in self._writers
                    ):
                        before.update(self._touch(view, bindings[view.storage], number, writing))
            self.waves.append((piece, wave))
            self.after.append(sorted(before - {number}))
        return bindings

    def _touch(self, view: View, binding: Binding, wave: int, writing: bool) -> Iterator[int]:
        """Notes that `wave` reads or writes `view`, and gives the waves that it must follow."""
        storage, size = binding.storage, view.dtype.size_bytes
        placed = (
            replace(view, offset=view.offset + binding.offset_bytes // size)
            if binding.offset_bytes
            else view
        )
        if storage not in self._writers:
            size_bytes = self.builder.storage_bytes[storage]
            self._writers[storage], self._readers[storage] = (
                Marks(size_bytes, size),
                Marks(size_bytes, size),
            )
        writers, readers = self._writers[storage], self._readers[storage]
        marks = writers.found(placed) + (readers.found(placed) if writing else [])
        (writers if writing else readers).mark(placed, wave + 1)
        return (mark - 1 for mark in marks if mark != UNMARKED)


def _stored_directly(nodes: list[Node], read_after: Callable[[int], bool]) -> Iterator[Node]:
    """A matmul whose result is only copied somewhere stores it there itself."""
    reads = Counter(view.storage for node in nodes for view in node.inputs)
    skip = False
    for node, following in zip(nodes, [*nodes[1:], None], strict=True):
        if skip:
            skip = False
        elif (
            node.call.op.unit == "cube"
            and following is not None
            and following.call.op.name == "clone"
            and following.inputs == list(node.outputs)
            and reads[node.outputs[0].storage] == 1
            and not read_after(node.outputs[0].storage)
            and following.outputs[0].storage not in {view.storage for view in node.inputs}
        ):
            skip = True
            yield replace(node, outputs=following.outputs)
        else:
            yield node
