"""PyPTO compiles a loop's body once for each path through it, and Python runs it each time.

The two agree only if every iteration on one path makes the same calls with the same constants.
Python state that advances in the loop breaks that, whatever holds the state, so the calls are
compared and the state itself is never looked for.
"""

from __future__ import annotations

from collections.abc import Hashable


class CompiledCalls:
    """The calls that the compiler would see, each under its place in the compiled kernel."""

    def __init__(self) -> None:
        self.place = 0  # A hash of the way that led here: loops, sides of branches and calls.
        self.calls: dict[int, Hashable] = {}
        self.is_in_call = False  # What one of PyPTO's functions calls in turn is not compared.

    def agrees(self, call: Hashable) -> bool:
        """Goes past a call. False if another iteration made a different one here."""
        same = self.calls.setdefault(self.place, call) == call
        self.turn("call")
        return same

    def turn(self, *way: Hashable) -> None:
        """Where run-time data chooses the path. Calls on different paths may differ."""
        self.place = hash((self.place, way))
