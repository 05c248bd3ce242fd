"""What recipes are written in: vector instructions on whole values, before any tile is known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Protocol, get_args

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import unknown
from ascendsim.configs.model import Device, VectorInstruction
from ascendsim.ops.ir.conversions import cast_route, convert, without_subnormals
from ascendsim.ops.ir.program import Array, Compute, Constant, Mix, ScalarWork, VectorWork
from ascendsim.ops.ir.tensors import Indexed, Scalar, Shape, View, with_extent

Costs = tuple[tuple[Mix, DType], ...]
ON_SCALAR_UNIT = ("scalar", "scalar_read")  # Paid by the element, and not by the repeat.


class RowRoutine(Protocol):
    """An instruction whose elements meet along the stage's reduced axis without being reduced."""

    @property
    def carried(self) -> np.ufunc | None:
        """Set if a tile goes on from the last element of the tile before it."""

    @property
    def run(self) -> int:
        """If not 0, tiles have this extent on the axis, and are independent of one another."""

    def compute(self, axes: Shape, *tiles: Array) -> Array: ...

    def work(
        self, shape: Shape, axes: Shape, device: Device
    ) -> tuple[VectorWork | ScalarWork, ...]: ...


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A tensor over the stage's space, and the load, map or reduction that makes it."""

    name: str
    dtype: DType
    shape: Shape
    inputs: tuple[Value | Constant, ...] = ()
    compute: Compute | None = None
    costs: Costs = ()
    scratch_tiles: float = 0  # Temporaries inside a long routine.
    view: View | None = None  # Set for a load. Its inputs, if any, are indices.
    reducer: np.ufunc | None = None  # Set for a reduction.
    counts: bool = False  # It is the index along the one axis that it spans.
    source: str = ""
    routine: RowRoutine | None = None
    scattered: bool = False  # It is only ever stored: its inputs are the data, then the indices.
    combine: np.ufunc | None = None  # How such a store meets what is there.
    packed: bool = False  # A load of bits. Each element is the byte of `view` that has its bit.
    by_column: bool = False  # `compute` also gets each element's index along the last axis.

    @property
    def operands(self) -> list[Value]:
        return [operand for operand in self.inputs if isinstance(operand, Value)]


@cache
def parse_mix(text: str) -> Mix:
    """'mul*5 exp' is five multiplies and one exponential; 'scalar' is a loop on the scalar unit."""
    parts, known = [part.partition("*") for part in text.split()], get_args(VectorInstruction)
    for name, _, _ in parts:
        if name not in (*known, *ON_SCALAR_UNIT):
            raise unknown("instruction", name, (*known, *ON_SCALAR_UNIT))
    return tuple((name, float(count or 1)) for name, _, count in parts)


class Emitter:
    """Collects the values of one fused group, in an order in which they can be computed."""

    def __init__(
        self,
        device: Device,
        promotes: bool,
        space: Shape,
        reduced: Shape,
        combines_axes: bool = True,
        library_routines: bool = False,
    ) -> None:
        """Without `combines_axes`, a column is stretched to a whole tile before it is used."""
        self._combines_axes, self.library_routines = combines_axes, library_routines
        self.device, self.promotes, self.space, self.reduced = device, promotes, space, reduced
        self.values: list[Value] = []
        self.source = ""
        self._widened: dict[tuple[Value, DType], Value] = {}

    @property
    def in_registers(self) -> bool:
        return self.device.vector.operands_in == "registers"

    def has(self, instruction: str, dtype: DType) -> bool:
        return self.device.vector.has(instruction, dtype)

    def intrinsic(self, compute: Compute) -> Compute:
        """`compute` as a bare exp, ln, sqrt or div instruction computes it."""
        flushes = self.device.vector.intrinsic_subnormals == "flushed"
        return partial(without_subnormals, compute) if flushes else compute

    def add(self, value: Value) -> Value:
        self.values.append(value)
        return value

    def load(self, view: View, name: str) -> Value:
        return self.add(Value(name, view.dtype, view.shape, view=view, source=self.source))

    def load_bits(self, view: View, columns: int, name: str) -> Value:
        """Rows of `columns` bits, which lie eight to a byte."""
        shape = (*view.shape[:-1], columns)
        return self.add(Value(name, view.dtype, shape, view=view, source=self.source, packed=True))

    def lookup(self, table: Indexed, indices: Sequence[Value], name: str) -> Value:
        return self.add(
            Value(name, table.dtype, table.shape, tuple(indices), view=table, source=self.source)
        )

    def scatter(self, data: Value, indices: Sequence[Value], combine: np.ufunc | None) -> Value:
        """The result of a node whose output is an Indexed view."""
        return self.add(
            Value(
                "scatter", data.dtype, data.shape, (data, *indices), source=self.source,
                scattered=True, combine=combine,
            )
        )  # fmt: skip

    def along_rows(
        self,
        name: str,
        routine: RowRoutine,
        inputs: Sequence[Value],
        dtype: DType,
        shape: Shape,
        scratch_tiles: float,
    ) -> Value:
        return self.add(
            Value(
                name, dtype, shape, tuple(inputs), scratch_tiles=scratch_tiles,
                source=self.source, routine=routine,
            )
        )  # fmt: skip

    def map(
        self,
        name: str,
        compute: Compute | None,
        inputs: Sequence[Value | Constant],
        mix: str,
        *,
        dtype: DType | None = None,
        shape: Shape | None = None,
        scratch_tiles: float = 0,
        costed_as: DType | None = None,
        by_column: bool = False,
    ) -> Value:
        """One elementwise instruction, which by default has its widest input's dtype."""
        values = [operand for operand in inputs if isinstance(operand, Value)]
        held = [x.dtype if isinstance(x, Value) else x.held_as for x in inputs]
        working = max(held, key=lambda held_as: held_as.size_bytes)
        if shape is None:
            shape = tuple(map(max, zip(*(value.shape for value in values), strict=True)))
        costs = ((parse_mix(mix), costed_as or working),)
        return self.add(
            Value(
                name, dtype or working, shape, tuple(inputs), compute, costs, scratch_tiles,
                source=self.source, by_column=by_column,
            )
        )  # fmt: skip

    def fill(self, constant: Constant, shape: Shape) -> Value:
        return self.map("fill", None, [constant], "dup", shape=shape)

    def index(self, axis_from_end: int, extent: int) -> Value:
        """Each element's index along an axis, counted from the last, which is -1."""
        shape = with_extent((1,) * len(self.space), len(self.space) + axis_from_end, extent)
        costs = ((parse_mix("dup adds"), DType.INT32),)
        return self.add(
            Value("index", DType.INT32, shape, costs=costs, counts=True, source=self.source)
        )

    def reduce(self, name: str, reducer: np.ufunc, value: Value) -> Value:
        shape = tuple(1 if axis in self.reduced else n for axis, n in enumerate(value.shape))
        return self.add(
            Value(name, value.dtype, shape, (value,), reducer=reducer, source=self.source)
        )

    def cast(self, value: Value, dtype: DType, mode: str = "NONE", saturate: bool = False) -> Value:
        """One value for the whole route, so that it is rounded once; each hop is paid for."""
        plain = mode in ("NONE", "RINT") and not saturate
        if plain and value.dtype is dtype:
            return value
        if plain and (value, dtype) in self._widened:
            return self._widened[value, dtype]
        ends = [x if x.is_low_precision else x.lanes for x in (value.dtype, dtype)]
        route = cast_route(self.device, ends[0], ends[1])
        hops = pairwise(route if len(route) > 1 else ends)
        costs = tuple((parse_mix("cvt"), max(hop, key=lambda d: d.size_bytes)) for hop in hops)
        compute = partial(convert, target=dtype, mode=mode, saturate=saturate)
        cast = Value(
            f"to {dtype}", dtype, value.shape, (value,), compute, costs, source=self.source
        )
        if plain:
            self._widened[value, dtype] = cast
        return self.add(cast)

    def narrow(self, value: Value, dtype: DType) -> Value:
        """Casts a promoted result back. PyPTO hands the unrounded one to the next op."""
        narrowed = self.cast(value, dtype)
        if self.promotes and narrowed is not value and dtype.kind == "f":
            self._widened[narrowed, value.dtype] = value
        return narrowed

    def working_dtype(self, dtype: DType, mix: str) -> DType:
        """`dtype`, or the wider one in which the unit can run `mix`."""
        if all(name == "scalar" or self.has(name, dtype) for name, _ in parse_mix(mix)):
            return dtype
        if dtype.kind == "f":
            return DType.FP32
        return DType.INT16 if dtype.size_bytes == 1 else dtype

    def operand(self, given: Value | Scalar, dtype: DType, working: DType) -> Value | Constant:
        if isinstance(given, Value):
            return self.cast(given, working)
        return Constant(given, dtype, working)

    def stretch(self, value: Value, shape: Shape, within_instruction: bool) -> Value:
        """Prepares an operand that is broadcast to `shape`. Register loads stretch for free."""
        along_rows = value.shape[-1] != shape[-1]
        expanded = along_rows and not self._combines_axes
        if value.shape == shape or (self.in_registers and not expanded):
            return value
        if within_instruction and not expanded:
            if not along_rows:
                return value
            return self.map("widen to a block", None, [value], "brcb")
        mix = "row_expand" if along_rows else "copy"
        return self.map("expand", None, [value], mix, shape=shape)
