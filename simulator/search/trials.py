"""The trials of one search: what each gave, and the work that they have taken."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from ascendsim.ops.ir.sites import Choices
from ascendsim.simulator.progress import Progress

WORTH_A_CHANGE = 0.003
_AMPLE_TRIALS = 120


class Outcome(NamedTuple):
    score: float  # Its time, raised if it is slow to compile. inf if it is refused.
    time_us: float
    work: float  # It follows from the kernel alone. A unit takes about a second of a core.


REFUSED = Outcome(inf, inf, 0)
Timer = Callable[[Sequence[Choices]], Iterator[Outcome]]  # Gives that of each in turn.


class _SpentError(Exception):
    pass


class Trials:
    """Work ends a search, so that it repeats on any machine. The clock is only a cap."""

    def __init__(self, timer: Timer, most_work: float, budget_s: float, progress: Progress) -> None:
        self._timer, self._progress, self.most_work = timer, progress, most_work
        self.outcomes: dict[frozenset[tuple[str, Any]], Outcome] = {}
        self.work, self.ending = 0.0, ""
        self._began, self._budget_s, self._work_limit = monotonic(), budget_s, inf

    def run(self, trials: Sequence[Choices]) -> None:
        fresh = {key: x for x in trials if (key := frozenset(x.items())) not in self.outcomes}
        if fresh:
            self.charge(0)
        for key, outcome in zip(fresh, self._timer(list(fresh.values())), strict=True):
            self.outcomes[key] = outcome
            self.charge(outcome.work)

    def charge(self, work: float) -> None:
        self.work += work
        self._progress(int(1000 * min(1, self.work / self.most_work)), 1000)
        if self._work_limit < inf:
            # Time is kept back for trying each change without the others.
            kept = (2 * len(self.best()) + 3) / max(1, len(self.outcomes))
            if (monotonic() - self._began) * (1 + min(1, kept)) > self._budget_s:
                self.ending = "out of time"
            if self.ending or self.work > self._work_limit:
                raise _SpentError

    @contextmanager
    def within(self, share: float) -> Iterator[None]:
        """What is inside ends when it has taken that share of the work that is left."""
        outer = self._work_limit
        self._work_limit = self.work + share * (min(outer, self.most_work) - self.work)
        try:
            with suppress(_SpentError):
                yield
        finally:
            self._work_limit = outer

    @property
    def are_dear(self) -> bool:
        """Whether the work is too little for trying all that might gain."""
        return self.work * _AMPLE_TRIALS > self.most_work * len(self.outcomes)

    def score(self, choices: Choices) -> float:
        self.run([choices])
        return self.outcomes[frozenset(choices.items())].score

    def best(self, among: Callable[[Choices], bool] = lambda choices: True) -> Choices:
        """Of those that are as good, the one that was tried first."""
        best, least = Choices(), inf
        for key, outcome in self.outcomes.items():
            if outcome.score < least * (1 - WORTH_A_CHANGE) and among(
                own := Choices(sorted(key, key=lambda x: x[0]))
            ):
                best, least = own, outcome.score
        return best
