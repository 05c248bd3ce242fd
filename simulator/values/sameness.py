"""Whether two kernels give the same result, judged on random data.

A long kernel computes only what the start and the end of each output need.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.conversions import widened
from ascendsim.ops.ir.dataflow import Block, Dataflow, Places
from ascendsim.ops.ir.program import Array, Program
from ascendsim.ops.ir.tensors import Indexed, Spec, View
from ascendsim.simulator.progress import unwatched
from ascendsim.simulator.values.driver import run_dataflow

_PATTERN_ELEMENTS = 100_003  # A prime, so that no block or row repeats another.
_RUN_ELEMENTS, _HALVINGS = 16, 6  # Each run has a size of its own, so that grouping shows.
# Sums in another order differ by rounding: so many last places on average, and at most.
_MEAN_PLACES, _MOST_PLACES = 0.75, 16
# As a share of the number. A result in fp32 may have passed through 16 bits.
_LAST_PLACES = {DType.FP32: 2.0**-11, DType.FP16: 2.0**-10, DType.BF16: 2.0**-7}
_LAST_PLACE_OF_A_BYTE = 2.0**-3
_WHOLE_BYTES = 1 << 18  # Of a larger output, each end has half as many.
_WHOLE_INSTANCES = 64

Windows = Mapping[int, Sequence[tuple[int, int]]]  # By argument, ranges of its bytes.


def random_bytes(dtype: DType, size_bytes: int, seed: int) -> Array:
    """Integers that have no values may be indices, so they are only 0 or 1."""
    random = np.random.default_rng(seed)
    sizes = 0.5 ** random.integers(0, _HALVINGS, _PATTERN_ELEMENTS // _RUN_ELEMENTS + 1)
    pattern = (
        random.uniform(-1, 1, _PATTERN_ELEMENTS) * sizes.repeat(_RUN_ELEMENTS)[:_PATTERN_ELEMENTS]
        if dtype.kind == "f"
        else random.integers(0, 2, _PATTERN_ELEMENTS)
    )
    return np.resize(pattern.astype(dtype.numpy).view(np.uint8), size_bytes)


def agree(wanted: Array, found: Array, dtype: DType, may_be_all_nan: bool = False) -> bool:
    if dtype.kind != "f":
        return bool(np.array_equal(wanted, found))
    place = _LAST_PLACES.get(dtype, _LAST_PLACE_OF_A_BYTE)
    wanted, found = (widened(x).astype(np.float64) for x in (wanted, found))
    is_finite = np.isfinite(wanted)
    if not np.array_equal(wanted[~is_finite], found[~is_finite], equal_nan=True):
        return False
    sizes, errors = np.abs(wanted[is_finite]), np.abs(found[is_finite] - wanted[is_finite])
    if not sizes.any():  # A result that is NaN everywhere shows nothing.
        return not errors.any() and (may_be_all_nan or not np.isnan(wanted).all())
    # A sum that cancels keeps the error of its terms, for which the typical result stands.
    places = errors / (place * np.maximum(sizes, np.median(sizes[sizes > 0])))
    return bool(places.mean() <= _MEAN_PLACES and places.max() <= _MOST_PLACES)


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


def _needed(dataflow: Dataflow, windows: Windows) -> Array:
    """For each instance, whether the windows depend on it."""
    wanted = {n: set[tuple[float, float]](own) for n, own in windows.items()}
    lasting = [
        [
            list({(x.storage, x.offset, x.shape, x.strides): x for x in side}.values())
            for side in (
                [
                    x
                    for node in block.graph.nodes
                    for x in node.inputs
                    if x.storage in block.lasting
                ],
                [
                    x
                    for node in block.graph.nodes
                    for x in node.outputs
                    if x.storage in block.lasting
                ],
            )
        ]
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
            if storage >= dataflow.arguments or storage in windows:
                wanted.setdefault(storage, set()).add((span[0], span[1]))
    return is_needed


def results_in(
    windows: Windows, dataflow: Dataflow, programs: Sequence[Program], arguments: Sequence[Array]
) -> list[Array]:
    """The bytes of each window. The arguments stay as they are."""
    is_needed = _needed(dataflow, windows)
    ranks, blocks, kept = is_needed.cumsum() - 1, [], []
    for block, program in zip(dataflow.blocks, programs, strict=True):
        if (own := is_needed[block.order]).any():
            places = {
                n: Places(x.storages[own], x.offsets_bytes[own]) for n, x in block.places.items()
            }
            blocks.append(Block(block.graph, ranks[block.order[own]], places))
            kept.append(program)
    written = dataflow.written_arguments()
    memory = [x.copy() if n in written else x for n, x in enumerate(arguments)]
    run_dataflow(replace(dataflow, blocks=tuple(blocks)), kept, None, memory, unwatched)
    return [memory[n][start:stop] for n, own in windows.items() for start, stop in own]


def all_agree(
    windows: Windows,
    specs: Sequence[Spec],
    wanted: list[Array],
    found: list[Array],
    may_be_all_nan: bool,
) -> bool:
    dtypes = [specs[n].dtype for n, own in windows.items() for _ in own]
    return all(
        agree(x.view(dtype.numpy), y.view(dtype.numpy), dtype, may_be_all_nan)
        for x, y, dtype in zip(wanted, found, dtypes, strict=True)
    )
