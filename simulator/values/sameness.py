"""Whether two kernels give the same result, judged on data of several magnitudes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, sqrt
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import SimError
from ascendsim.ops.ir.conversions import widened
from ascendsim.ops.ir.program import Array
from ascendsim.simulator.values.fillings import LAST_PLACES, Filling

Variant = TypeVar("Variant")  # A kernel under some settings, as its language has it.
Data = tuple[Filling, ...]

ANOTHER_RESULT = "the kernel then gives another result."
FEWER_STEPS = "the kernel then leaves out steps of its arithmetic, which other data may need."

_LAST_PLACE_OF_A_BYTE = 2.0**-3
_LEAST_NORMAL = {DType.FP16: 2.0**-14}  # Below it, last places get no finer.
_STEPS_OF_A_SHORT_SUM = 4096
_MOST_IN_A_MEDIAN = 1 << 16
# Powers of two for the numbers: large, less large, and small. Scores stay below what masks add.
_FLOAT_POWERS = {DType.FP32: (7, 3, -8), DType.FP16: (6, 3, -4), DType.BF16: (6, 3, -4)}
_INTEGER_POWERS = 30, 10
_LARGE, _LESS_LARGE, _SMALL = range(3)


class Error(NamedTuple):
    """In last places."""

    mean: float
    most: float

    def is_within(self, other: Error) -> bool:
        return self.mean <= other.mean and self.most <= other.most


_NO_ERROR, _UNLIKE = Error(0, 0), Error(inf, inf)
ROUNDING = Error(0.75, 16)  # What sums in another order may differ by.


def last_place(result: DType, rounded_to: Iterable[DType] = (), steps: int = 1) -> float:
    """As a share of the number, for a result that was rounded to those types on its way, in loops
    of so many `steps`. Rounding to a byte is no noise: it is what a quantising kernel is for."""
    summed = LAST_PLACES[DType.FP32] * sqrt(max(1, steps / _STEPS_OF_A_SHORT_SUM))
    on_the_way = (LAST_PLACES.get(x, 0) / 2 for x in rounded_to)
    return max(LAST_PLACES.get(result, _LAST_PLACE_OF_A_BYTE), summed, *on_the_way)


def error_of(wanted: Array, found: Array, dtype: DType, place: float) -> Error:
    if np.array_equal(wanted.view(np.uint8), found.view(np.uint8)):
        return _NO_ERROR
    if dtype.kind != "f":
        return _UNLIKE
    wanted, found = widened(wanted), widened(found)
    if not (is_finite := np.isfinite(wanted)).all():
        if not np.array_equal(wanted[~is_finite], found[~is_finite], equal_nan=True):
            return _UNLIKE
        wanted, found = wanted[is_finite], found[is_finite]
    with np.errstate(all="ignore"):
        sizes, errors = np.abs(wanted), np.abs(found - wanted)
        if not errors.any():
            return _NO_ERROR
        # A sum that cancels keeps the error of its terms, for which the typical result stands.
        some = (some := sizes[sizes > 0])[:: 1 + len(some) // _MOST_IN_A_MEDIAN]
        typical = max(np.median(some) if len(some) else 0, _LEAST_NORMAL.get(dtype, 2.0**-126))
        errors /= np.maximum(sizes, typical)
        error = Error(float(errors.mean(dtype=float)) / place, float(errors.max()) / place)
    return error if error.most < inf else _UNLIKE


class Written(NamedTuple):
    """An output after a run."""

    data: Array
    dtype: DType
    ranges: Collection[tuple[int, int]]  # Those of its bytes that are to be compared.
    finished: Array | None = None  # For each element, not 0 if it is. None if all in ranges are.

    def within(self, ranges: Iterable[tuple[int, int]]) -> tuple[Array, Array]:
        """The elements there, and which of them are finished."""
        size = self.dtype.numpy.itemsize
        parts = [slice(start // size, stop // size) for start, stop in sorted(ranges)] or [slice(0)]
        every = self.data[: len(self.data) // size * size].view(self.dtype.numpy)
        values = np.concatenate([every[x] for x in parts])
        if self.finished is None:
            return values, np.ones(len(values), bool)
        return values, np.concatenate([self.finished[x] != 0 for x in parts])

    @property
    def values(self) -> Array:
        values, is_finished = self.within(self.ranges)
        return np.asarray(values[is_finished])


Results = Mapping[int, Written]  # By argument.


@dataclass(frozen=True)
class Witness(Generic[Variant]):
    """A kernel's result on one set of data, which its variants must give too."""

    own: Variant
    run: Callable[[Variant, Data], Results]
    data: Data
    places: Mapping[int, float]  # The last place of each output.
    is_whole: bool = False  # Each run finishes all elements, so they must be the same ones.

    @cached_property
    def _expected(self) -> Results:
        return self.run(self.own, self.data)

    @cached_property
    def _floats(self) -> list[Array]:
        return [widened(x.values) for x in self._expected.values() if x.dtype.kind == "f"]

    @property
    def shows_nothing(self) -> bool:
        return any(len(x) and np.isnan(x).all() for x in self._floats)

    def _error(self, found: Results, number: int) -> Error:
        wanted, other = self._expected[number], found[number]
        ranges = set(wanted.ranges) & set(other.ranges)
        (want, done), (got, also_done) = wanted.within(ranges), other.within(ranges)
        if self.is_whole and (done != also_done).any():
            return _UNLIKE
        if not (both := done & also_done).any():
            return _UNLIKE if len(wanted.values) and len(other.values) else _NO_ERROR
        want, got = (want, got) if both.all() else (want[both], got[both])
        return error_of(want, got, wanted.dtype, self.places[number])

    @cached_property
    def _leeway(self) -> Mapping[int, Error]:
        """Where a kernel magnifies rounding, as exp does, it also magnifies that of its inputs."""
        data = [replace(x, is_nudged=x.dtype in LAST_PLACES and not x.steers) for x in self.data]
        nudged, found = self.run(self.own, tuple(data)), {}
        coarsest = max((LAST_PLACES[x.dtype] for x in data if x.is_nudged), default=1)
        for number in self._expected:
            # Inputs may be coarser than anything that the kernel rounds to.
            error, share = self._error(nudged, number), min(1, self.places[number] / coarsest)
            scaled = Error(share * error.mean, share * error.most)
            found[number] = ROUNDING if error == _UNLIKE else Error(*map(max, scaled, ROUNDING))
        return found

    def is_matched_by(self, other: Variant) -> bool:
        try:
            found = self.run(other, self.data)
            errors = ((n, self._error(found, n)) for n in self._expected)
            return all(
                x.is_within(ROUNDING) or (x != _UNLIKE and x.is_within(self._leeway[n]))
                for n, x in errors
            )
        except SimError:
            return False

    def _scaled(self, numbers: Collection[int], rung: int) -> Witness[Variant]:
        data = (
            replace(x, own=None, power=_FLOAT_POWERS.get(x.dtype, _INTEGER_POWERS)[rung])
            if n in numbers
            else x
            for n, x in enumerate(self.data)
        )
        return replace(self, data=tuple(data))

    def _is_as_finite_as(self, other: Witness[Variant]) -> bool:
        own, others = (sum((~np.isfinite(x)).sum() for x in y._floats) for y in (self, other))
        return bool(own <= others)

    def _largest(self, groups: Sequence[Collection[int]]) -> Witness[Variant]:
        """Each group of arguments is as large as the kernel can take. An index stays as it is."""
        with suppress(SimError):
            every = self._scaled([n for group in groups for n in group], _LARGE)
            if len(groups) > 1 and every._is_as_finite_as(self):
                return every
        found = self
        for group in groups:
            with suppress(SimError):
                tried = (found._scaled(group, rung) for rung in (_LARGE, _LESS_LARGE))
                found = next((x for x in tried if x._is_as_finite_as(self)), found)
        return found

    @cached_property
    def at_other_magnitudes(self) -> list[Witness[Variant]]:
        """Near 1, a series that is cut short is still right, and all groups of flags are alike."""
        free = {n: x.dtype for n, x in enumerate(self.data) if not x.steers}
        floats = [n for n, x in free.items() if x in _FLOAT_POWERS]
        integers = [[n] for n, x in free.items() if x.kind in "iu"]
        found = [self._largest([floats] * bool(floats) + integers)]
        with suppress(SimError):
            if floats and (small := self._scaled(floats, _SMALL))._is_as_finite_as(self):
                found.append(small)
        return [x for x in found if x is not self]


def drawn(given: Iterable[Filling]) -> Data:
    """The caller's floats might be all zero, and so hide a difference. Integers may be indices."""
    return tuple(replace(x, own=None) if x.dtype.kind == "f" and not x.steers else x for x in given)


def agrees_on_random_data(witness: Witness[Variant], other: Variant) -> bool:
    return (
        witness.is_matched_by(other)
        and not witness.shows_nothing
        and all(x.is_matched_by(other) for x in witness.at_other_magnitudes)
    )


class Arithmetic(NamedTuple):
    """What a kernel computes on floats."""

    shapes: Collection[object]
    operations: float

    def is_a_part_of(self, other: Arithmetic) -> bool:
        """A block size changes shapes. What only runs fewer steps on the same ones leaves some out,
        and no data can show that the rest are always enough."""
        return set(self.shapes) <= set(other.shapes) and self.operations < other.operations


def is_lowered(own: object, new: object) -> bool:
    """Only then may a constant that counts steps leave some out."""
    return type(own) is int and type(new) is int and new < own
