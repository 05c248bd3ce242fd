"""Streams, events and captured graphs. Work runs at once, so there is nothing to wait for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ascendsim.api.calling import capturing
from ascendsim.api.profiles import current_profile


class Stream:
    npu_stream = 0

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self, *other: Any) -> None:
        pass

    wait_stream = wait_event = wait = synchronize


class Event(Stream):
    """Its clock is the simulated time of the launches."""

    _at_us = 0.0

    def record(self, *stream: Any) -> None:
        self._at_us = current_profile().time_us

    def elapsed_time(self, end: Event) -> float:
        """In milliseconds."""
        return (end._at_us - self._at_us) / 1e3


class NPUGraph:
    """As on the chip, captured work does not run until the graph is replayed."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def capture_begin(self, *arguments: Any, **keywords: Any) -> None:
        self.reset()
        capturing.set(self._steps)

    def capture_end(self) -> None:
        capturing.set(None)

    def replay(self) -> None:
        for step in self._steps:
            step()

    def reset(self) -> None:
        self._steps = []


@contextmanager
def graph(npu_graph: NPUGraph, *arguments: Any, **keywords: Any) -> Iterator[None]:
    npu_graph.capture_begin()
    try:
        yield
    finally:
        npu_graph.capture_end()


def is_current_stream_capturing() -> bool:
    return capturing.get() is not None
