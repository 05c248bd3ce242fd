"""How PyPTO's releases cut a loop into chunks, and where they depart from what it seems to say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Chunks(NamedTuple):
    """The part of a loop that one unroll factor takes. The numbers may be Varying."""

    factor: int
    first: Any  # Counted in steps from the loop's start.
    count: Any


class Bounds(NamedTuple):
    start: Any
    stop: Any
    step: Any

    @property
    def trips(self) -> Any:
        return _at_least_zero(-((self.start - self.stop) // self.step))

    def chunks(self, factors: Sequence[int], whole_steps: bool) -> Iterator[Chunks]:
        """Each factor, largest first, takes as many chunks as fit. With `whole_steps`, as in
        9.2's loop_unroll, a last step that is cut short is left to the factor 1."""
        done, full = 0, _at_least_zero((self.stop - self.start) // self.step)
        for factor in factors:
            count = ((full if whole_steps and factor > 1 else self.trips) - done) // factor
            yield Chunks(factor, done, count)
            done = done + count * factor

    def old_chunks_differ(self, factors: Sequence[int]) -> bool:
        """0.2.0's loop_unroll ends each factor at its last multiple from the loop's start. That is
        right only if each factor divides the one before it, and the step divides the range."""
        begin = self.start
        for factor, first, count in self.chunks(factors, whole_steps=True):
            end = self.stop - (self.stop - self.start) % (self.step * factor)
            old_count = Bounds(begin, end, self.step * factor).trips
            if old_count != count or (count and begin != self.start + first * self.step):
                return True
            begin = end
        return False


class Iteration(NamedTuple):
    """Where a loop's index stands. Each pair answers is_loop_begin and is_loop_end."""

    ends: tuple[Any, Any]  # In the whole loop.
    old_ends: tuple[Any, Any]  # For 0.2.0, where each factor of loop_unroll is a loop of its own.


def _at_least_zero(number: Any) -> Any:
    return number * (number > 0)
