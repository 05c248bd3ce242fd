"""How far back the queries of a sparse attention see, and what that makes of their tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, floor
from typing import Any

import numpy as np

from ascendsim.ops.ir.op import MeaninglessCallError
from ascendsim.ops.ir.tiling import Stretch

_SAMPLES = 256


def need(holds: Any, message: str, code: str = "shape") -> None:
    if not holds:
        raise MeaninglessCallError(code, message)


@dataclass(frozen=True)
class Reach:
    """The queries are the last tokens of a sequence, and each key stands for `ratio` tokens."""

    queries: int
    tokens: int
    ratio: int

    @staticmethod
    def of(queries: int, keys: int, ratio: int, context: int | None) -> Reach:
        """Without a `context`, the sequence is the shortest that has these queries and keys."""
        least, most = keys * ratio, keys * ratio + ratio - 1
        need(
            context is None or queries <= context <= most,
            f"context counts the tokens up to the last query. With {queries:,} queries and "
            f"{keys:,} keys at a ratio of {ratio}, keep it from {queries:,} to {most:,}.", "attr",
        )  # fmt: skip
        return Reach(queries, context or min(max(queries, least), most), ratio)

    def seen(self, query: Any) -> Any:
        """How many keys are complete at a query's token."""
        return np.maximum(0, self.tokens - self.queries + query + 1) // self.ratio


def evened(
    tiles: Stretch, steps_at: Callable[[Any], Any], is_one_wave: bool
) -> list[tuple[Stretch, int]]:
    """Tiles whose steps never decrease along an axis, as classes with a whole number of steps.

    One wave lasts as long as its longest tile. Over several, the total counts, and that is kept.
    """
    start, count, extent = tiles
    samples = min(count, _SAMPLES)
    steps = steps_at(start + extent * ((np.arange(samples) + 0.5) * count / samples).astype(int))
    mean = float(np.max(steps) if is_one_wave else np.mean(steps))
    shorter = count - round(mean % 1 * count)
    classes = (
        (Stretch(start + shorter * extent, count - shorter, extent), ceil(mean)),
        (Stretch(start, shorter, extent), floor(mean)),
    )
    return [x for x in classes if x[0].count]
