"""Errors of predictions, by row and summed up."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Score:
    """Absolute errors as shares of the measured time."""

    rows: int
    median: float
    p90: float


def scores(triples: Iterable[tuple[str, float, float]]) -> dict[str, Score]:
    """By group, from (group, predicted, measured)."""
    errors: dict[str, list[float]] = {}
    for group, predicted, measured in triples:
        errors.setdefault(group, []).append(abs(predicted / measured - 1))
    return {
        group: Score(len(found), float(np.median(found)), float(np.quantile(found, 0.9)))
        for group, found in sorted(errors.items())
    }
