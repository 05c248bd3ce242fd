"""How long work says how far it has come."""

from __future__ import annotations

from collections.abc import Callable

Progress = Callable[[int, int], None]  # Told how many of how many parts are done.


def unwatched(done: int, total: int) -> None:
    """The progress of work that shows none."""
