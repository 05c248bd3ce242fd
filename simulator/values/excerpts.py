"""Computes only what the start and the end of each of a long dataflow's outputs need."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ascendsim.ops.ir.dataflow import Block, Dataflow, Places
from ascendsim.ops.ir.program import Array, Program
from ascendsim.ops.ir.tensors import Indexed, View
from ascendsim.simulator.progress import unwatched
from ascendsim.simulator.values.driver import run_dataflow
from ascendsim.simulator.values.fillings import Pages
from ascendsim.simulator.values.sameness import Data, Results, Written

_WHOLE_BYTES = 1 << 18  # Of a larger output, each end has half as many.
_WHOLE_INSTANCES = 64

Windows = Mapping[int, Sequence[tuple[int, int]]]  # By argument, ranges of its bytes.


def windows_of(dataflow: Dataflow) -> Windows:
    def ends(size_bytes: int) -> list[tuple[int, int]]:
        if size_bytes <= _WHOLE_BYTES or dataflow.instances <= _WHOLE_INSTANCES:
            return [(0, size_bytes)]
        return [(0, _WHOLE_BYTES // 2), (size_bytes - _WHOLE_BYTES // 2, size_bytes)]

    return {n: ends(int(dataflow.storage_bytes[n])) for n in sorted(dataflow.written_arguments())}


def _spans(block: Block, views: Sequence[View], row: int) -> Iterator[tuple[int, float, float]]:
    """For each view, its storage and the bytes between which it lies."""
    for view in views:
        if places := block.places.get(view.storage):
            steps = [(n - 1) * step for n, step in zip(view.shape, view.strides, strict=True)]
            start = places.offsets_bytes[row] + view.dtype.bytes_of(view.offset)
            stop = start + view.dtype.bytes_of(sum(steps) + 1)
            is_known = not isinstance(view, Indexed) and min(steps, default=0) >= 0
            storage = int(places.storages[row])
            yield (storage, start, stop) if is_known else (storage, 0, np.inf)


def _lasting(block: Block, views: Iterable[View]) -> list[View]:
    """Those that outlast an instance of the block, each once."""
    kept = (x for x in views if x.storage in block.lasting)
    return list({(x.storage, x.offset, x.shape, x.strides): x for x in kept}.values())


def _needed(
    dataflow: Dataflow, windows: Windows
) -> tuple[Array, dict[int, set[tuple[float, float]]]]:
    """For each instance, whether the windows depend on it. And by storage, the bytes they do."""
    wanted = {n: set[tuple[float, float]](own) for n, own in windows.items()}
    lasting = [
        (
            _lasting(block, (x for node in block.graph.nodes for x in node.inputs)),
            _lasting(block, (x for node in block.graph.nodes for x in node.outputs)),
        )
        for block in dataflow.blocks
    ]
    is_needed, (numbers, rows) = np.zeros(dataflow.instances, bool), dataflow.sequence()
    for instance in range(dataflow.instances - 1, -1, -1):
        block, (reads, writes) = dataflow.blocks[numbers[instance]], lasting[numbers[instance]]
        is_needed[instance] = any(
            low < stop and start < high
            for storage, start, stop in _spans(block, writes, rows[instance])
            for low, high in wanted.get(storage, ())
        )
        for storage, *span in _spans(block, reads, rows[instance]) if is_needed[instance] else ():
            wanted.setdefault(storage, set()).add((span[0], span[1]))
    return is_needed, wanted


class Excerpt:
    def __init__(self, windows: Windows, dataflow: Dataflow, programs: Sequence[Program]) -> None:
        is_needed, self._reached = _needed(dataflow, windows)
        ranks, blocks, self._programs = is_needed.cumsum() - 1, [], []
        for block, program in zip(dataflow.blocks, programs, strict=True):
            if (own := is_needed[block.order]).any():
                places = {
                    n: Places(x.storages[own], x.offsets_bytes[own])
                    for n, x in block.places.items()
                }
                blocks.append(Block(block.graph, ranks[block.order[own]], places))
                self._programs.append(program)
        self._windows, self._written = windows, dataflow.written_arguments()
        self._dataflow = replace(dataflow, blocks=tuple(blocks))

    def run(self, data: Data) -> Results:
        memory = [Pages(x, n in self._written) for n, x in enumerate(data)]
        for number, pages in enumerate(memory):
            for start, stop in self._reached.get(number, ()):
                pages.fill(np.array([int(start)]), int(min(stop, len(pages.data)) - start))
        run_dataflow(self._dataflow, self._programs, None, [x.data for x in memory], unwatched)
        return {n: Written(memory[n].data, data[n].dtype, x) for n, x in self._windows.items()}
