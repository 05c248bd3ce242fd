"""The kernels of one row, and the copies among them: of views, dtypes and formats.

Views are copied as ops-math's conversion/contiguous/op_host/op_api/contiguous.cpp decides.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, dense_strides
from ascendsim.ops.stacks.library.ai_cpu import CpuWork
from ascendsim.simulator.measured.library.table import workload_of
from ascendsim.simulator.measured.workload import StridedInput, Workload

Work = Workload | CpuWork | str  # Or why there is none.

# With rows in multiples of this, one AsStrided takes the place of a Slice and a Transpose.
_ALIGNED_ROW_ELEMENTS = 64


class Held(NamedTuple):
    """A dense tensor. Slots number the row's inputs, then its outputs, then its temporaries."""

    slot: int
    spec: Spec


class Step(NamedTuple):
    name: str  # Empty for the row's own kernel.
    work: Work
    reads: tuple[int | None, ...]  # Slots.
    writes: tuple[int, ...]


def _work(kind: str, x: Spec, y: Spec, **attributes: Any) -> Work:
    try:
        return workload_of(kind, [x], [y], attributes)
    except InputError as error:
        return str(error)


def _windowed(op: str, x: Spec, **keywords: Shape) -> Workload:
    return Workload(op, (x,), tuple(keywords.items()), Options())


def _moving_axes(window: View) -> tuple[Shape, Shape]:
    """Its extents and strides, without repeats, and with evenly spaced neighbours merged."""
    axes: list[tuple[int, int]] = []
    for extent, stride in window.axes():
        if stride and axes and axes[-1][1] == extent * stride:
            axes[-1] = axes[-1][0] * extent, stride
        elif stride:
            axes.append((extent, stride))
    shape, strides = zip(*axes or [(1, 0)], strict=True)
    return shape, strides


def _in_memory_order(shape: Shape, strides: Shape) -> tuple[Shape, Shape, Shape]:
    order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    return order, tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order)


def _is_a_slice(shape: Shape, strides: Shape) -> bool:
    """Of a dense tensor, perhaps with steps. The axes are in memory order."""
    axes = pairwise(zip(shape, strides, strict=True))
    return all(outer >= extent * stride for (_, outer), (extent, stride) in axes)


def sifting(window: View, request_bytes: int) -> Workload | None:
    """Runs that lie closer than one request are loaded with their gaps, and parted on the core."""
    _, shape, strides = _in_memory_order(*_moving_axes(window))
    run = shape[-1] if strides[-1] == 1 else 1
    if strides[-1] == 1:
        shape, strides = shape[:-1], strides[:-1]
    each_bytes = window.dtype.size_bytes
    if not shape or strides[-1] < 2 * run or strides[-1] * each_bytes >= request_bytes:
        return None
    *steps, pitch = (ceil_div(stride * each_bytes, 2) for stride in strides)  # As fp16 elements.
    planes = strides[-1] // run
    length = ceil_div(shape[-1] * pitch, planes)
    span = StridedInput(
        (*shape[:-1], planes, length), DType.FP16, "ND", (*steps, length, int(length > 1))
    )
    return _windowed("sifted_copy", span)


def without_repeats(window: View) -> View:
    return replace(window, shape=tuple(n if stride else 1 for n, stride in window.axes()))


@dataclass
class Route:
    """Each method adds the steps that its job needs, which may be none."""

    first_temporary: int
    request_bytes: int
    steps: list[Step] = field(default_factory=list)
    temporary_bytes: list[int] = field(default_factory=list)

    def temporary(self, like: Spec) -> Held:
        self.temporary_bytes.append(like.size_bytes)
        return Held(self.first_temporary + len(self.temporary_bytes) - 1, like)

    def add(self, name: str, work: Work, source: int, result: Spec) -> Held:
        made = self.temporary(result)
        self.steps.append(Step(name, work, (source,), (made.slot,)))
        return made

    def contiguous(self, slot: int, window: View) -> Held:
        """Slice, Transpose and BroadcastTo, as far as it needs each; or else one AsStrided."""
        dtype, (shape, strides) = window.dtype, _moving_axes(window)
        order, stored_shape, stored_strides = _in_memory_order(shape, strides)
        has_gaps, is_turned = (
            stored_strides != dense_strides(stored_shape),
            strides != stored_strides,
        )
        has_aligned_rows = window.strides[-1] == 1 and window.shape[-1] % _ALIGNED_ROW_ELEMENTS == 0
        x = Held(slot, Spec(stored_shape, dtype))
        if has_gaps and (
            (is_turned and has_aligned_rows) or not _is_a_slice(stored_shape, stored_strides)
        ):
            work = _windowed("strided_copy", StridedInput(shape, dtype, "ND", strides))
            x = self.add("AsStrided", work, slot, Spec(shape, dtype))
        else:
            if has_gaps:
                source = StridedInput(stored_shape, dtype, "ND", stored_strides)
                work = _windowed("window_copy", source, shape=stored_shape)
                work = sifting(window, self.request_bytes) or work
                x = self.add("Slice", work, slot, x.spec)
            x = self.transposed(x, tuple(map(order.index, range(len(order)))))
        once = Held(x.slot, Spec(without_repeats(window).shape, dtype))
        return self.stretched(once, window.shape)

    def transposed(self, x: Held, order: Shape) -> Held:
        result = Spec(tuple(x.spec.shape[axis] for axis in order), x.spec.dtype)
        moved = [axis for axis in order if x.spec.shape[axis] > 1]
        if moved == sorted(moved):
            return Held(x.slot, result)
        return self.add("Transpose", _work("Transpose", x.spec, result, perm=order), x.slot, result)

    def cast(self, x: Held, dtype: DType) -> Held:
        if x.spec.dtype is dtype:
            return x
        result = Spec(x.spec.shape, dtype)
        flat = (Spec((result.elements,), y.dtype) for y in (x.spec, result))
        return self.add("Cast", _work("cast", *flat), x.slot, result)

    def stretched(self, x: Held, shape: Shape) -> Held:
        result = Spec(shape, x.spec.dtype)
        if result.elements == x.spec.elements:
            return Held(x.slot, result)
        if x.spec.dtype is DType.BOOL:  # The library stretches truth values as whole numbers.
            return self.cast(self.stretched(self.cast(x, DType.INT32), shape), DType.BOOL)
        return self.add("BroadcastTo", _work("BroadcastTo", x.spec, result), x.slot, result)

    def reformatted(self, x: Held, layout: str, block: int, packs: bool) -> Held:
        """To `layout` or back from it. Either way `x` has the shape [N, C, ...]."""
        if layout == "ND":
            return x
        batch, channels = x.spec.shape[:2]
        pixels = x.spec.elements // (batch * channels)
        if layout == "NHWC":
            shape = (batch, channels, pixels) if packs else (batch, pixels, channels)
            turned = self.transposed(Held(x.slot, Spec(shape, x.spec.dtype)), (0, 2, 1))
            return Held(turned.slot, x.spec)
        padded = Spec((batch, ceil_div(channels, block) * block, pixels), x.spec.dtype)
        work = _work("TransData", x.spec, x.spec, packed=(layout, block, packs))
        return Held(self.add("TransData", work, x.slot, padded if packs else x.spec).slot, x.spec)

    def store(self, x: Held, slot: int, window: View | None) -> None:
        """Puts `x` into an output. The step that made a temporary writes a dense one itself."""
        if window:
            shape, strides = _moving_axes(window)
            order, stored_shape, stored_strides = _in_memory_order(shape, strides)
            x = Held(x.slot, Spec(shape, x.spec.dtype))
            if stored_strides != dense_strides(stored_shape):
                work = _windowed("strided_copy", x.spec, strides=strides)
                self.steps.append(Step("ViewCopy", work, (x.slot,), (slot,)))
                return
            x = self.transposed(x, order)
        if x.slot < self.first_temporary:
            flat = Spec((x.spec.elements,), x.spec.dtype)
            x = self.add("TensorMove", _work("TensorMove", flat, flat), x.slot, flat)
        self.steps = [
            step._replace(writes=tuple(slot if n == x.slot else n for n in step.writes))
            for step in self.steps
        ]

    def run(self, work: Work, inputs: Sequence[Held | None], outputs: Sequence[Held]) -> None:
        reads = tuple(x.slot if x else None for x in inputs)
        self.steps.append(Step("", work, reads, tuple(x.slot for x in outputs)))
