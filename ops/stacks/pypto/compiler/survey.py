"""PyPTO compiles a loop's body whether or not it runs, and both sides of each run-time branch.

A survey does the same. It runs each body again until every branch has gone both ways, on nominal
shapes and with no data.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

MAX_PATHS = 400  # Past these, each body runs once.

Choice = tuple[Hashable, bool]  # A branch, and the side that is taken.


class AbandonedError(BaseException):
    """This path cannot go on without the result of a call that failed."""


@dataclass
class _Path:
    plan: dict[Hashable, bool]
    taken: dict[Hashable, bool] = field(default_factory=dict)  # By branch.
    facts: dict[int, bool] = field(default_factory=dict)  # By condition.


class Survey:
    def __init__(self) -> None:
        self._open: list[_Path] = []
        self._dead_ends: set[Choice] = set()
        self._latest: Choice | None = None
        self._paths = 0

    def paths(self) -> Iterator[None]:
        """Yields once for each run of a body."""
        plans, covered, depth = [dict[Hashable, bool]()], set[Choice](), len(self._open)
        while plans:
            self._open[depth:] = [path := _Path(plans.pop())]
            self._paths += 1
            yield
            covered |= path.taken.items()
            earlier: dict[Hashable, bool] = {}
            for branch, side in path.taken.items() if self._paths < MAX_PATHS else ():
                if (other := (branch, not side)) not in covered | self._dead_ends:
                    covered.add(other)
                    plans.append(earlier | {branch: not side})
                earlier[branch] = side
        del self._open[depth:]

    def decide(self, branch: Hashable, condition: int) -> bool:
        """One condition keeps its answer along a path."""
        for path in self._open:
            if condition in path.facts:
                return path.facts[condition]
        path = self._open[-1] if self._open else _Path({})  # A with block runs only once.
        side = path.plan.get(branch, (branch, True) not in self._dead_ends)
        side = path.facts[condition] = path.taken.setdefault(branch, side)
        self._latest = branch, side
        return side

    def turn_back(self) -> bool:
        """After a failure, rules out the last choice. False if there is nothing else to try."""
        choice, self._latest, self._open = self._latest, None, []
        if choice is None or choice in self._dead_ends:
            return False
        self._dead_ends.add(choice)
        return True
